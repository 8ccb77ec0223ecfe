"""What to install on a machine: a ladder of builds, best first, and why the others were rejected."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, to_builtins

from trainready.core.findings import Finding
from trainready.hardware.machine import Backend, Gpu, Machine
from trainready.resolve.request import Request
from trainready_runtime.core.protocol import Feature

TORCH_SIBLINGS = ("torchvision", "torchaudio")  # compiled for one build of torch, and served beside it
FEATURE_NAMES: dict[Feature, str] = {
    "triton": "Triton",
    "fused_attention": "fused attention",
    "bf16": "bf16",
    "four_bit": "4-bit",
}
FEATURE_COSTS: dict[Feature, str] = {
    "triton": "PyTorch's own operations train, more slowly and in more memory",
    "fused_attention": "attention takes memory that grows with the square of the length",
    "bf16": "a GPU trains in fp16 with loss scaling, a CPU in fp32",
    "four_bit": "QLoRA is not available, so models take four times the memory",
}


class SourceBuild(Struct, frozen=True, kw_only=True):
    """A recipe, filled in for this machine's GPUs."""

    package: str
    requested: bool  # else it stands in for a missing wheel, and the environment can do without it
    origin: str
    sha256: str | None
    tools: tuple[str, ...]
    build_packages: tuple[str, ...]
    env: dict[str, str]
    job_mb: int
    tried: bool
    rocm_sdk: bool = False  # it compiles with `rocm[devel]` of torch's own ROCm


class ProfileBuild(Struct, frozen=True, kw_only=True):
    """A profile's row, filled in for one build of torch."""

    name: str
    row: str
    packages: tuple[str, ...]
    pythons: tuple[str, ...]
    glibc: str = ""
    compiled: bool = False
    wheel: str | None = None
    index: str | None = None
    own_packages: tuple[str, ...] = ()
    own_torch: bool = False
    leave_out: tuple[str, ...] = ()
    sdists: tuple[str, ...] = ()
    env: dict[str, str] = {}
    check: str


class Candidate(Struct, frozen=True, kw_only=True):
    """One build of torch with all that goes with it. A generation stores the one that it holds."""

    build: str
    backend: Backend
    torch: str
    label: str
    runtime: str | None
    index: str
    on_default_index: bool
    status: str
    targets: tuple[str, ...]
    devices: tuple[str, ...] = ()  # the `device-` extras to take, where the build is cut by device
    device_packages: tuple[str, ...] = ()  # what those must bring
    own_packages: tuple[str, ...] = ()  # patterns of names that must come from where torch comes from
    triton: str | None
    torchvision: tuple[str, ...] = ()  # the releases that load beside this torch, best first
    requirements: tuple[str, ...]  # the supported ranges
    optional_triton: str | None = None  # one of those, left out where no source has it
    tested: dict[str, dict[str, str]] = {}  # by Python, the exact versions to take within those ranges
    pythons: tuple[str, ...]
    bad_pythons: tuple[str, ...] = ()
    env: dict[str, str] = {}
    unset_env: tuple[str, ...] = ()
    env_reasons: dict[str, str] = {}  # why each of those variables is set or removed
    seen_env: dict[str, str] = {}  # the user's values that these replace: a wider mask, a harmful override
    links: dict[str, str] = {}  # inside site-packages: a link to make, and the file beside it to name
    disabled: dict[Feature, str] = {}
    source_builds: tuple[SourceBuild, ...] = ()
    cautions: tuple[str, ...] = ()
    download_bytes: int
    profiles: tuple[ProfileBuild, ...] = ()  # their packages, variables and source builds are among the above
    bare: bool = False  # it holds profiles in place of the training stack

    def profile(self, name: str) -> ProfileBuild | None:
        return next((each for each in self.profiles if each.name == name), None)

    @property
    def left_out(self) -> list[str]:
        """Asked for by a profile's packages, and of no use or of harm here."""
        names = {name for each in self.profiles for name in each.leave_out}
        return sorted(name for name in names if not self.profile(name))

    @property
    def version(self) -> str:
        return f"{self.torch}+{self.label}" if self.label else self.torch

    @property
    def title(self) -> str:
        return f"torch {self.version}"

    def untested(self, python: str, versions: Mapping[str, str]) -> list[str]:
        """Describes each of these versions that is not the tested one."""
        return [
            f"{name} {versions[name]} (tested: {tested})"
            for name, tested in self.tested.get(python, {}).items()
            if versions.get(name, tested) != tested
        ]

    def document(self) -> dict[str, object]:
        fields: tuple[str, ...]
        fields = ("build", "backend", "index", "status", "targets", "requirements", "pythons", "env")
        fields += ("unset_env", "env_reasons", "disabled", "download_bytes")
        return {
            "torch_version": self.version,
            "runtime_version": self.runtime,
            "triton_version": self.triton,
            "source_builds": to_builtins(self.source_builds),
            **{name: getattr(self, name) for name in fields},
        }


class Rejection(Struct, frozen=True):
    build: str
    torch_version: str
    reason: str


class Placement(Struct, frozen=True, kw_only=True):
    name: str
    place: Literal["shared", "named", "container", "unavailable"]
    environment: str | None = None
    reason: str = ""  # why it is not shared
    candidate: Candidate | None = None
    image: str | None = None
    commands: dict[str, str] = {}  # by engine
    notes: tuple[str, ...] = ()
    status: str | None = None
    packages: dict[str, str] | None = None  # of its own environment, once that is locked

    @property
    def build(self) -> ProfileBuild | None:
        return self.candidate.profile(self.name) if self.candidate else None

    def document(self) -> dict[str, object]:
        fields = (
            "name",
            "place",
            "environment",
            "reason",
            "image",
            "commands",
            "notes",
            "status",
            "packages",
        )
        return {name: getattr(self, name) for name in fields} | {
            "torch_version": self.candidate and self.candidate.version,
            "requirements": self.build.packages if self.build else (),
        }


class Plan(Struct, frozen=True):
    machine: Machine
    request: Request
    selected: tuple[int, ...]  # positions in `machine.gpus`
    candidates: tuple[Candidate, ...]  # empty where no plan exists
    rejected: tuple[Rejection, ...]
    findings: tuple[Finding, ...]
    reason: str
    profiles: tuple[Placement, ...] = ()
    apart: dict[str, str] = {}  # why these profiles are in no candidate, though the manifests allow it

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(self.machine.gpus[number] for number in self.selected)

    def document(self) -> dict[str, object]:
        best = self.candidates[0].document() if self.candidates else {}
        return {
            "machine": self.machine.document(self.selected),
            "request": to_builtins(self.request),
            **{
                key: best.get(key)
                for key in ("backend", "runtime_version", "torch_version", "download_bytes")
            },
            "targets": best.get("targets", []),
            "env": best.get("env", {}),
            "unset_env": best.get("unset_env", []),
            "env_reasons": best.get("env_reasons", {}),
            "reason": self.reason,
            "findings": [finding.document() for finding in self.findings],
            "candidates": [candidate.document() for candidate in self.candidates],
            "rejected": to_builtins(self.rejected),
            "profiles": [each.document() for each in self.profiles],
        }
