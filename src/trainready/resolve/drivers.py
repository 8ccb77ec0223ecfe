"""Finds the driver version that a CUDA or ROCm runtime needs on a GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from trainready.core.versions import at_least, numbers, within
from trainready.hardware.machine import BACKEND_OF, Gpu, Machine, System
from trainready.hardware.manifests import Driver, Manifests, matches


def _minimum_driver(row: Driver, system: System) -> str:
    if system.l4t:
        return row.jetson
    return row.linux if system.os == "linux" else row.windows  # WSL uses the Windows driver


def unmet_floors(
    gpus: Sequence[Gpu], runtime: str | None, system: System, manifests: Manifests
) -> Iterator[tuple[Driver, str]]:
    """Yields each manifest row whose minimum driver is newer than the installed one, with that minimum."""
    for row in manifests.driver:
        floor = _minimum_driver(row, system)
        if not within(runtime or "", row.runtime) or (row.systems and system.os not in row.systems):
            continue
        for gpu in gpus:
            applies = BACKEND_OF[gpu.vendor] == row.backend and matches(gpu.arch, row.archs)
            if applies and numbers(gpu.driver or "") and not at_least(gpu.driver or "", floor):
                yield row, floor


def needed_driver(
    gpus: Sequence[Gpu], runtime: str | None, system: System, manifests: Manifests
) -> str | None:
    """Returns the driver version to update to, if the installed one cannot run this runtime at all."""
    floors = [floor for row, floor in unmet_floors(gpus, runtime, system, manifests) if not row.advisory]
    return max(floors, key=numbers, default=None)


def last_branch(gpu: Gpu, manifests: Manifests) -> str | None:
    """Returns the last driver series that supports the GPU, if its vendor has dropped it."""
    rows = (row for row in manifests.driver if row.backend == BACKEND_OF[gpu.vendor])
    return next((row.last for row in rows if row.last and matches(gpu.arch, row.archs)), None)


def beyond_cuda(runtime: str | None, machine: Machine) -> bool:
    """Returns whether the runtime's major version is above the newest that the driver reports."""
    supported, needed = numbers(machine.cuda_version or ""), numbers(runtime or "")
    return bool(supported and needed) and supported[0] < needed[0]


def jetpack_for(gpu: Gpu, runtime: str | None, system: System, manifests: Manifests) -> str | None:
    """Returns the JetPack release that has this runtime, or None if the GPU is not a Jetson.

    The chip is checked too, since a container may not reveal that it runs on a Jetson.
    """
    keys = (key for chip in manifests.chip if gpu.arch and chip.arch == gpu.arch for key in chip.devices)
    if not system.jetson and not any(key.startswith("tegra") for key in keys):
        return None
    rows = (row for row in manifests.driver if matches(gpu.arch, row.archs) and row.jetpack)
    return max((row.jetpack for row in rows if within(runtime or "", row.runtime)), key=numbers, default=None)
