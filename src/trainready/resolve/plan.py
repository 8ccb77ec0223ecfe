"""The plan for a machine: the builds to try, best first, and why the others were rejected."""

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
    "delta_net": "Triton for Gated DeltaNet",
    "experts": "Triton for routed experts",
}
FEATURE_COSTS: dict[Feature, str] = {
    "triton": "PyTorch's own operations train, more slowly and in more memory",
    "fused_attention": "attention takes memory that grows with the square of the length",
    "bf16": "a GPU trains in fp16 with loss scaling, a CPU in fp32",
    "four_bit": "QLoRA is not available, so models take four times the memory",
    "delta_net": "Qwen3.5 trains more slowly, and other models are unaffected",
    "experts": "mixtures of experts train more slowly, and other models are unaffected",
}


class SourceBuild(Struct, frozen=True, kw_only=True):
    """A recipe, filled in for this machine's GPUs."""

    package: str
    requested: bool  # if not, it replaces a missing wheel, and the install goes on if it fails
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
    """One build of torch, with its packages and variables. A generation stores the one that it installed."""

    build: str
    backend: Backend
    torch: str
    label: str
    runtime: str | None
    index: str
    on_default_index: bool
    status: str
    targets: tuple[str, ...]
    devices: tuple[str, ...] = ()  # the `device-` extras, for a build with a package per GPU target
    device_packages: tuple[str, ...] = ()  # the packages that those extras must install
    own_packages: tuple[str, ...] = ()  # patterns of packages that must come from torch's own index
    triton: str | None
    torchvision: tuple[str, ...] = ()  # the releases that load beside this torch, best first
    requirements: tuple[str, ...]  # the supported ranges
    optional_triton: str | None = None  # one of the requirements, left out if no source has it
    tested: dict[str, dict[str, str]] = {}  # by Python, the exact versions to take within those ranges
    pythons: tuple[str, ...]
    bad_pythons: tuple[str, ...] = ()
    env: dict[str, str] = {}
    unset_env: tuple[str, ...] = ()
    env_reasons: dict[str, str] = {}  # why each of those variables is set or removed
    seen_env: dict[str, str] = {}  # the user's values that `env` and `unset_env` replace
    links: dict[str, str] = {}  # symlinks to make in site-packages, and their relative targets
    disabled: dict[Feature, str] = {}
    source_builds: tuple[SourceBuild, ...] = ()
    cautions: tuple[str, ...] = ()
    download_bytes: int
    profiles: tuple[ProfileBuild, ...] = ()  # their packages, variables and source builds are among the above
    bare: bool = False  # it has only profiles, without the training stack

    def profile(self, name: str) -> ProfileBuild | None:
        return next((each for each in self.profiles if each.name == name), None)

    @property
    def left_out(self) -> list[str]:
        """The packages to exclude although a profile's packages require them."""
        names = {name for each in self.profiles for name in each.leave_out}
        return sorted(name for name in names if not self.profile(name))

    @property
    def device_extras(self) -> str:
        """The extras of torch and torchvision that bring the code for these GPUs."""
        return ",".join(f"device-{device}" for device in self.devices)

    @property
    def needs_own_siblings(self) -> bool:
        """Whether torchvision and torchaudio must come from the vendor, and not the default index."""
        return bool(self.label) and not self.on_default_index

    @property
    def version(self) -> str:
        return f"{self.torch}+{self.label}" if self.label else self.torch

    @property
    def title(self) -> str:
        return f"torch {self.version}"

    def untested(self, python: str, versions: Mapping[str, str]) -> list[str]:
        """Returns a description of each version that differs from the tested one."""
        return [
            f"{name} {versions[name]} (tested: {tested})"
            for name, tested in self.tested.get(python, {}).items()
            if versions.get(name, tested) != tested
        ]

    def document(self) -> dict[str, object]:
        fields = (
            "build",
            "backend",
            "index",
            "status",
            "targets",
            "requirements",
            "pythons",
            "env",
            "unset_env",
            "env_reasons",
            "disabled",
            "download_bytes",
        )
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
    """Where a profile goes: the main environment, a named one, a container, or nowhere."""

    name: str
    place: Literal["shared", "named", "container", "unavailable"]
    environment: str | None = None
    reason: str = ""  # why it is not shared
    candidate: Candidate | None = None
    image: str | None = None
    commands: dict[str, str] = {}  # by container engine: docker or podman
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
    apart: dict[str, str] = {}  # by profile, why it was excluded although the manifests allow it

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
