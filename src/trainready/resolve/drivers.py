"""The driver that a runtime needs on a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainready.core.versions import at_least, numbers, within
from trainready.hardware.machine import BACKEND_OF, Gpu, Machine, System
from trainready.hardware.manifests import Driver, Manifests, matches


def unmet_floors(
    gpus: Sequence[Gpu], runtime: str | None, system: System, manifests: Manifests
) -> Iterator[tuple[Driver, str]]:
    for row in manifests.driver:
        # WSL runs on the Windows driver.
        floor = row.jetson if system.l4t else row.linux if system.os == "linux" else row.windows
        if not within(runtime or "", row.runtime) or (row.systems and system.os not in row.systems):
            continue
        for gpu in gpus:
            applies = BACKEND_OF[gpu.vendor] == row.backend and matches(gpu.arch, row.archs)
            if applies and numbers(gpu.driver or "") and not at_least(gpu.driver or "", floor):
                yield row, floor


def needed_driver(
    gpus: Sequence[Gpu], runtime: str | None, system: System, manifests: Manifests
) -> str | None:
    """The version to update to, where the installed driver cannot run this runtime at all."""
    floors = [floor for row, floor in unmet_floors(gpus, runtime, system, manifests) if not row.advisory]
    return max(floors, key=numbers, default=None)


def last_branch(gpu: Gpu, manifests: Manifests) -> str | None:
    """The newest driver that still drives the GPU, where its vendor has dropped it since."""
    rows = (row for row in manifests.driver if row.backend == BACKEND_OF[gpu.vendor])
    return next((row.last for row in rows if row.last and matches(gpu.arch, row.archs)), None)


def beyond_cuda(runtime: str | None, machine: Machine) -> bool:
    """Whether the driver's own word rules out a CUDA runtime, for which no row need exist."""
    return () < numbers(machine.cuda_version or "")[:1] < numbers(runtime or "")[:1]


def jetpack_for(gpu: Gpu, runtime: str | None, system: System, manifests: Manifests) -> str | None:
    """The JetPack that brings this runtime, where the GPU is a Jetson's. A container may not say so."""
    keys = (key for chip in manifests.chip if gpu.arch and chip.arch == gpu.arch for key in chip.devices)
    if not system.jetson and not any(key.startswith("tegra") for key in keys):
        return None
    rows = (row for row in manifests.driver if matches(gpu.arch, row.archs) and row.jetpack)
    return max((row.jetpack for row in rows if within(runtime or "", row.runtime)), key=numbers, default=None)
