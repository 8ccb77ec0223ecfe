"""Decides whether a build has code that a GPU can run."""

from __future__ import annotations

from trainready.core.versions import within
from trainready.hardware.machine import Gpu, System, gfx_numbers
from trainready.hardware.manifests import Build, Manifests, matches


def is_unknown(gpu: Gpu, manifests: Manifests) -> bool:
    """Returns whether the GPU is newer than the manifests, rather than known and unsupported."""
    if gpu.arch is None:
        return not gpu.legacy
    if gpu.vendor == "nvidia":
        known = (int(t[3:]) for build in manifests.build for t in build.targets if t.startswith("sm_"))
        return int(gpu.arch[3:]) // 10 > max(known) // 10
    if gpu.vendor != "amd" or any(gpu.arch in build.targets for build in manifests.build):
        return False
    listed = any(chip.arch == gpu.arch for chip in manifests.chip)
    has_sibling = any(matches(gpu.arch, sibling.archs) for sibling in manifests.sibling)
    oldest = min(gfx_numbers(t) for build in manifests.build if build.per_device for t in build.targets)
    return not listed and not has_sibling and gfx_numbers(gpu.arch)[:2] > oldest[:2]


def code_for(gpu: Gpu, build: Build, system: System, manifests: Manifests) -> str | None:
    """Returns the build's target that the GPU would run, `*` if its architecture is unknown, or None."""
    if gpu.arch is None:
        return "*" if not gpu.legacy and (gpu.vendor != "amd" or build.per_device) else None
    if gpu.arch in build.targets:
        return gpu.arch
    if gpu.vendor == "nvidia":
        return _cuda_code(gpu, int(gpu.arch[3:]), build, manifests)
    if build.per_device and is_unknown(gpu, manifests):
        return gpu.arch  # the index may well have its device package by now
    if gpu.vendor == "amd" and system.os != "windows":  # Windows ignores the override
        siblings = (sibling.id for sibling in manifests.sibling if matches(gpu.arch, sibling.archs))
        return next((sibling for sibling in siblings if sibling in build.targets), None)
    return None


def _cuda_code(gpu: Gpu, capability: int, build: Build, manifests: Manifests) -> str | None:
    """Returns the nearest older target of the same major version, or PTX for an unknown GPU."""
    runtime = build.runtime or ""
    if any(matches(gpu.arch, row.archs) and within(runtime, row.runtime) for row in manifests.exact_arch):
        return None
    for older in range(capability, capability - capability % 10 - 1, -1):
        if f"sm_{older}" in build.targets and not _needs_exact_match(f"sm_{older}", manifests):
            return f"sm_{older}"
    ptx = next((target for target in build.targets if target.startswith("compute_")), None)
    return ptx if ptx and is_unknown(gpu, manifests) else None


def _needs_exact_match(target: str, manifests: Manifests) -> bool:
    return any(matches(target, row.archs) for row in manifests.exact_arch)
