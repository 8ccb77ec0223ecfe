"""Finds the Triton and the bitsandbytes that go with a build of torch."""

from __future__ import annotations

from collections.abc import Sequence

from trainready.core.versions import at_least, numbers, within
from trainready.hardware.machine import System
from trainready.hardware.manifests import Bitsandbytes, Build, Manifests, Triton, matches


def triton_for(build: Build, version: str, system: System, manifests: Manifests) -> Triton | None:
    for row in manifests.triton:
        if (
            system.platform in row.platforms
            and build.backend in row.backends
            and within(version, row.versions)
        ):
            return row
    return None


def triton_requirement(package: str, version: str) -> str:
    # A range, since torch may pin a patch release and triton-windows has only `.postN` versions.
    major, minor = numbers(version)
    return f"{package}>={major}.{minor},<{major}.{minor + 1}"


def bitsandbytes_for(
    build: Build, archs: Sequence[str], system: System, manifests: Manifests
) -> Bitsandbytes | None:
    for row in manifests.bitsandbytes:
        if (
            system.platform in row.platforms
            and build.backend in row.backends
            and within(build.hip or build.runtime or "", row.runtime)
            and all(matches(arch, row.archs) for arch in archs)
            and at_least(system.abi_version or row.system, row.system)
        ):
            return row
    return None
