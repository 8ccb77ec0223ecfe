"""Computes the matrix's rows and their levels from the manifests and the evidence. It does no I/O."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from trainready.core.versions import numbers
from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.machine import Vendor, gfx_numbers
from trainready.hardware.manifests import Manifests
from trainready.matrix.evidence_files import (
    BASE,
    LEVELS,
    Baseline,
    Compilation,
    GpuEmulation,
    Key,
    Level,
    Records,
    stamp,
)
from trainready.resolve import profile_placement
from trainready.resolve.plan import FEATURE_NAMES, Candidate, Placement, Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

Resolution = Literal["resolved", "failed", "not checked", "nothing to lock"]

# The systems that a GPU can be installed in. The resolver decides whether it trains there.
X86 = (("linux", "x86_64"), ("wsl", "x86_64"), ("windows", "x86_64"))
ARM = (("linux", "aarch64"), ("windows", "aarch64"))
MAC = (("macos", "aarch64"),)


class Row(Struct, frozen=True, kw_only=True):
    key: Key
    plan: Plan
    placed: Placement | None = None  # in a profile's row
    level: Level
    note: str = ""
    resolution: Resolution = "not checked"  # against the indexes, in this run
    resolution_detail: str = ""

    @property
    def build(self) -> Candidate | None:
        if self.placed:
            return self.placed.candidate
        return self.plan.candidates[0] if self.is_supported else None

    @property
    def is_supported(self) -> bool:
        return self.level != "unsupported"

    @property
    def requirements(self) -> tuple[str, ...]:
        return self.placed.build.packages if self.placed and self.placed.build else ()

    @property
    def is_lockable(self) -> bool:
        """Whether locking says anything about the row. It does not for an image or a source build."""
        own = self.placed and self.placed.build
        return bool(self.build) and not (own and own.compiled)

    def document(self) -> dict[str, object]:
        return {
            **asdict(self.key),
            "level": self.level,
            "backend": self.build and self.build.backend,
            "torch_version": self.build and self.build.version,
            "without": list(self.build.disabled) if self.build else [],
            "place": self.placed and self.placed.place,
            "requirements": self.requirements,
            "image": self.placed and self.placed.image,
            "preset": self.key.preset,
            "note": self.note,
            "resolution": self.resolution,
            "resolution_detail": self.resolution_detail,
        }


def _architectures(manifests: Manifests, vendor: Vendor, prefix: str) -> list[str]:
    archs = {chip.arch for chip in manifests.chip if chip.vendor == vendor and chip.arch}
    if vendor != "nvidia":  # a CUDA build's targets are not all GPUs that were ever sold
        archs |= {
            target for build in manifests.build for target in build.targets if target.startswith(prefix)
        }
    return sorted(archs, key=lambda arch: (gfx_numbers(arch) if vendor == "amd" else numbers(arch[3:]), arch))


def keys(manifests: Manifests) -> Iterator[Key]:
    """Yields a key for each architecture on each system that it can be installed in."""
    systems: dict[str, Sequence[tuple[str, str]]] = dict.fromkeys(
        _architectures(manifests, "amd", "gfx"), X86
    )
    for arch in _architectures(manifests, "nvidia", "sm_"):
        on_a_board = all(chip.integrated for chip in manifests.chip if chip.arch == arch)
        systems[arch] = ARM[:1] if on_a_board else (*X86, ARM[0])
    systems |= dict.fromkeys(_architectures(manifests, "intel", "xe"), X86)
    systems |= {"apple": MAC, "cpu": (*X86, *ARM, *MAC)}
    for arch, places in systems.items():
        yield from (Key(os=os, host_arch=host, arch=arch, profile=BASE) for os, host in places)


def _row(key: Key, manifests: Manifests, records: Records, kernels: str) -> Row:
    request = Request(backend="cpu" if key.arch == "cpu" else None)
    plan = resolve(preset_machine(key.preset, manifests), request, manifests)
    if not plan.candidates or (key.arch != "cpu" and not plan.gpus):
        return Row(key=key, plan=plan, level="unsupported", note=plan.findings[0].message)
    build = plan.candidates[0]
    if evidence := records.verified.get(key.name):
        note = f"{evidence.device_name}, torch {evidence.versions['torch']}, {evidence.created[:10]}"
        return Row(key=key, plan=plan, level="verified", note=note)
    system = records.emulated_systems.get(key.name)
    if system and system.kernels == kernels:
        torch = system.verification.versions["torch"]
        note = f"under {system.emulator} with torch {torch}, never run on the real system"
        return Row(key=key, plan=plan, level="emulated", note=note)
    row = Row(key=key, plan=plan, level="planned")
    return _compiled_or_emulated(row, build, records, kernels) or _planned_or_resolved(row, records)


def _compiled_or_emulated(row: Row, build: Candidate, records: Records, kernels: str) -> Row | None:
    # Windows has a Triton distribution of its own, which these records did not use.
    if "triton" in build.disabled or row.key.os == "windows":
        return None

    def is_current(record: Compilation | GpuEmulation) -> bool:
        return record.kernels == kernels and numbers(record.triton)[:2] == numbers(build.triton or "")

    compiled = [each for each in records.compiled if row.key.arch in each.targets and is_current(each)]
    emulated = [each for each in records.emulated_gpus if row.key.arch == each.target and is_current(each)]
    if not compiled:  # required too, since an emulation does not check for register spills
        return None
    if emulated:
        note = f"kernels from Triton {emulated[0].triton} passed in an emulator, never run on the GPU"
        return replace(row, level="emulated", note=note)
    return replace(row, level="compiled", note=f"by Triton {compiled[0].triton}, never run")


def _planned_or_resolved(row: Row, records: Records) -> Row:
    if not row.is_lockable:
        return row
    for record in records.resolved:
        if row.build and record.builds.get(row.key.name) == stamp(row.build.version, row.requirements):
            return replace(row, level="resolved", note=f"locked on {record.created[:10]}, never run")
    return row


def _profile_row(base: Row, name: str, manifests: Manifests, records: Records) -> Row:
    """Returns a profile's row, placed as `plan --with NAME` would, reusing the base row's candidates."""
    key, plan = replace(base.key, profile=name), base.plan
    if not base.build:
        return replace(base, key=key)
    site = profile_placement.Site(plan.machine, plan.gpus, plan.candidates, manifests)
    request = Request(extras=(name,))
    placed = site.placement(name, site.with_profiles(base.build, request), request)
    row = Row(key=key, plan=plan, placed=placed, level="planned")
    if placed.place == "unavailable":
        return replace(row, level="unsupported", note=placed.reason)
    if placed.image:
        return replace(row, note=f"the image {placed.image}, never pulled")
    if check := records.profile_checks.get(key.name):
        versions = (f"{package} {version}" for package, version in check.versions.items())
        note = ", ".join([str(check.device_name), *versions, check.created[:10]])
        return replace(row, level="verified", note=note)
    return _planned_or_resolved(row, records) if row.is_lockable else replace(row, note="from source")


def profile_names(manifests: Manifests) -> list[str]:
    return [BASE, *dict.fromkeys(row.name for row in manifests.profile)]


def offline_rows(
    manifests: Manifests, records: Records, kernels: str, only: Collection[str] = ()
) -> list[Row]:
    """Returns all rows, or those of the profiles in `only`. `kernels` is the hash of the kernels' source."""
    bases = [_row(key, manifests, records, kernels) for key in keys(manifests)]
    return [
        base if name == BASE else _profile_row(base, name, manifests, records)
        for name in profile_names(manifests)
        if name in only or not only
        for base in bases
    ]


def with_resolution(row: Row, resolution: Resolution, detail: str) -> Row:
    """Updates a row's level after locking. An index that did not answer leaves the level unchanged."""
    if resolution == "resolved" and row.level == "planned":
        row = replace(row, level="resolved", note="locked in this run, never run")
    elif resolution == "failed" and row.level == "resolved":
        row = replace(row, level="planned", note="")
    return replace(row, resolution=resolution, resolution_detail=detail)


def baseline_of(rows: Sequence[Row]) -> Baseline:
    return Baseline({row.key.name: row.level for row in rows if row.is_supported})


def losses(rows: Sequence[Row], baseline: Baseline) -> dict[str, str]:
    """Returns the regressions against the baseline, by row name."""
    now = {row.key.name: row.level for row in rows}
    lost = {
        name: f"it was {level}, and is {now.get(name, 'gone')} now"
        for name, level in baseline.levels.items()
        if LEVELS.index(now.get(name, "unsupported")) < LEVELS.index(level)
    }
    return lost | {
        row.key.name: f"it does not resolve: {row.resolution_detail}"
        for row in rows
        if row.resolution == "failed"
    }


def limits(row: Row) -> str:
    """Describes what the row's build lacks, or the notes on its profile."""
    if row.placed:
        own = "in its own environment" if row.placed.place == "named" else ""
        return "; ".join(filter(None, [own, *row.placed.notes]))
    return ", ".join(f"no {FEATURE_NAMES[part]}" for part in row.build.disabled) if row.build else ""
