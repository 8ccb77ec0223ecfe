"""Reads and validates the records in `ci/evidence/`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeVar

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.env.store.evidence import Check, Evidence, ProfileCheck
from trainready.hardware.detect.system import ARCH_SPELLINGS

Level = Literal["unsupported", "planned", "resolved", "compiled", "emulated", "verified"]
LEVELS: tuple[Level, ...] = ("unsupported", "planned", "resolved", "compiled", "emulated", "verified")
MEASURED_CHECKS = ("device", "adapter_gradients", "training", "adapter_reload")
LOSS_RATIO = 0.8
BASE = "base"  # the profile of the rows that are about the training stack itself
HINT = "make the record again, and add it with `python ci/add_evidence.py FILE`"

T = TypeVar("T")


class Key(Struct, frozen=True, kw_only=True):
    """Identifies a row of the matrix."""

    os: str
    host_arch: str
    arch: str
    profile: str

    @property
    def preset(self) -> str:
        """The row's machine, as a value for `plan --for`."""
        return f"{self.arch}-{self.os}-{self.host_arch}"

    @property
    def name(self) -> str:
        return f"{self.preset} {self.profile}"


class Compilation(Struct, frozen=True):
    """A record that the kernels compiled. It counts only for the same kernel source and Triton version."""

    triton: str
    kernels: str
    created: str
    targets: tuple[str, ...]


class GpuEmulation(Struct, frozen=True):
    """The kernels' tests passed on this Triton's machine code for the target, executed by an emulator."""

    triton: str
    kernels: str
    created: str
    target: str


class SystemEmulation(Struct, frozen=True):
    """A smoke fine-tune that passed on a stand-in for its operating system, such as Wine."""

    emulator: str
    kernels: str
    verification: Evidence


class Resolutions(Struct, frozen=True):
    created: str
    builds: dict[str, str]  # a row's name, and what was locked for it, as `stamp` writes that


class Baseline(Struct, frozen=True):
    levels: dict[str, Level]


class Records(Struct, frozen=True):
    """Everything in the evidence folder."""

    verified: dict[str, Evidence] = {}  # by a row's name
    compiled: tuple[Compilation, ...] = ()
    resolved: tuple[Resolutions, ...] = ()
    profile_checks: dict[str, ProfileCheck] = {}  # by a row's name
    emulated_gpus: tuple[GpuEmulation, ...] = ()
    emulated_systems: dict[str, SystemEmulation] = {}  # by a row's name

    def has_stale_records(self, kernels: str) -> bool:
        """Returns whether any record was made for kernels with another hash."""
        hashes = {each.kernels for each in self.compiled}
        hashes |= {each.kernels for each in self.emulated_gpus}
        hashes |= {each.kernels for each in self.emulated_systems.values()}
        return bool(hashes - {kernels})


def stamp(torch: str, requirements: Sequence[str]) -> str:
    """Identifies what was locked, so that a record expires when torch or a profile's packages change."""
    return " ".join([torch, *requirements])


def packaged_folder() -> Path:
    package = Path(__file__).parents[1]
    return package / "_ci/evidence" if (package / "_ci").is_dir() else package.parents[1] / "ci/evidence"


def default_folder() -> Path:
    """Returns the checkout's evidence folder when run inside one, and otherwise the packaged one."""
    in_checkout = Path("ci/matrix.json").is_file() and Path("src/trainready").is_dir()
    return Path("ci/evidence") if in_checkout else packaged_folder()


def key_of(evidence: Evidence | ProfileCheck) -> Key:
    host = evidence.host_arch.lower()
    arch = {"cpu": "cpu", "mps": "apple"}.get(evidence.device, evidence.arch or "")
    profile = evidence.name if isinstance(evidence, ProfileCheck) else BASE
    return Key(os=evidence.os, host_arch=ARCH_SPELLINGS.get(host, host), arch=arch, profile=profile)


def _is_within_tolerance(check: Check) -> bool:
    if check.error is None or check.tolerance is None:
        return check.error is None and check.name not in MEASURED_CHECKS
    return check.error <= check.tolerance


def objection(evidence: Evidence) -> str | None:
    """Says why a record does not count as a verification, or returns None."""
    passed = [check for check in evidence.checks if check.status == "passed"]
    losses = [loss for loss in evidence.losses if loss is not None and 0 < loss < math.inf]
    if not evidence.passed or any(check.status == "failed" for check in evidence.checks):
        return "it did not pass"
    passed_names = {check.name for check in passed}
    if lacking := [name for name in (*MEASURED_CHECKS, "placement") if name not in passed_names]:
        return f"it has no passed check `{lacking[0]}`"
    if beyond := [check.name for check in passed if not _is_within_tolerance(check)]:
        return f"its check `{beyond[0]}` is not within a tolerance"
    if len(losses) < max(2, len(evidence.losses)) or losses[-1] > LOSS_RATIO * losses[0]:
        return "its loss did not fall by a fifth"
    return _why_unidentified(evidence)


def require_passed(check: ProfileCheck, path: Path) -> ProfileCheck:
    reason = _why_unidentified(check) if check.passed and check.detail else "it did not pass"
    if reason:
        raise BadInput(f"{path} does not count as evidence for {check.name}: {reason}", hint=HINT)
    return check


def _why_unidentified(evidence: Evidence | ProfileCheck) -> str | None:
    """Says what a record lacks to identify its date and hardware, or returns None."""
    prefix = {"rocm": "gfx", "cuda": "sm_", "xpu": "xe"}.get(evidence.device, "")
    named = "torch" in evidence.versions and evidence.host_arch and (evidence.arch or "").startswith(prefix)
    if not re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}Z", evidence.created):
        return "it has no date"
    if not named:
        return f"it does not name its torch, its processor and an architecture of {evidence.device}"
    return None


def read_evidence(path: Path) -> Evidence:
    evidence = documents.read(path, Evidence, BadInput, HINT)
    if reason := objection(evidence):
        raise BadInput(f"{path} does not count as evidence: {reason}", hint=HINT)
    return evidence


def read_system_emulation(path: Path) -> SystemEmulation:
    emulation = documents.read(path, SystemEmulation, BadInput, HINT)
    if reason := objection(emulation.verification):
        raise BadInput(f"{path} does not count as evidence: {reason}", hint=HINT)
    return emulation


def read_records(folder: Path) -> Records:
    def read_all(name: str, kind: type[T]) -> tuple[T, ...]:
        return tuple(
            documents.read(path, kind, BadInput, HINT) for path in sorted(folder.glob(f"{name}/*.json"))
        )

    if not folder.is_dir():
        raise BadInput(
            f"{folder} is not a folder", hint="name the folder of evidence records, such as ci/evidence"
        )
    runs = sorted(map(read_evidence, folder.glob("*.json")), key=lambda evidence: evidence.created)
    verified = {key_of(evidence).name: evidence for evidence in runs}
    checked = (require_passed(check, folder / "profiles") for check in read_all("profiles", ProfileCheck))
    profile_checks = {key_of(check).name: check for check in checked}
    systems = map(read_system_emulation, sorted(folder.glob("emulated/systems/*.json")))
    return Records(
        verified=verified,
        compiled=read_all("compiled", Compilation),
        resolved=read_all("resolved", Resolutions),
        profile_checks=profile_checks,
        emulated_gpus=read_all("emulated/gpus", GpuEmulation),
        emulated_systems={key_of(each.verification).name: each for each in systems},
    )


def read_baseline() -> Baseline:
    path = default_folder().parent / "matrix.json"
    return documents.read(path, Baseline, BadInput, "ci/support_table.py writes it")
