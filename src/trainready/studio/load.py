"""Reads the current utilization and memory use of the CPU and the GPUs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
from msgspec import Struct

from trainready.hardware.detect.bus import gpu_from_id
from trainready.hardware.manifests import Manifests


class Reading(Struct, frozen=True):
    vendor: str
    name: str
    busy_percent: float | None
    used_bytes: int | None
    total_bytes: int | None


def _number(file: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int(file.read_text(), 0)
    return None


def amd_readings(manifests: Manifests, devices: Path = Path("/sys/bus/pci/devices")) -> Iterator[Reading]:
    """Reads amdgpu's files in sysfs: https://docs.kernel.org/gpu/amdgpu/driver-misc.html"""
    for device in sorted(file.parent for file in devices.glob("*/mem_info_vram_total")):
        gpu = gpu_from_id(manifests, "amd", _number(device / "device") or 0)
        # An integrated GPU's VRAM may be only the firmware's carve-out.
        pools = ("vram", "gtt") if gpu.unified_memory else ("vram",)
        totals = {pool: _number(device / f"mem_info_{pool}_total") for pool in pools}
        pool = max(totals, key=lambda each: totals[each] or 0)
        busy, used = (_number(device / file) for file in ("gpu_busy_percent", f"mem_info_{pool}_used"))
        yield Reading("amd", gpu.name, busy, used, totals[pool])


@cache
def _nvml() -> Any:
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None


def nvidia_readings(nvml: Any) -> Iterator[Reading]:
    def ask(question: Callable[..., Any], *arguments: object) -> Any:
        with suppress(nvml.NVMLError):  # shared memory, MIG and WSL each lack some of these
            return question(*arguments)
        return None

    for number in range(ask(nvml.nvmlDeviceGetCount) or 0):
        if (handle := ask(nvml.nvmlDeviceGetHandleByIndex, number)) is not None:
            name = ask(nvml.nvmlDeviceGetName, handle) or f"NVIDIA GPU {number}"
            load = ask(nvml.nvmlDeviceGetUtilizationRates, handle)
            memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle)
            used, total = (memory.used, memory.total) if memory else (None, None)
            yield Reading("nvidia", name, load.gpu if load else None, used, total)


class Load:
    def __init__(self, manifests: Manifests) -> None:
        self._manifests, self._reading = manifests, threading.Lock()
        self._gpus: list[Reading] = []
        self._times = psutil.cpu_times()

    def read(self) -> dict[str, Any]:
        if self._reading.acquire(blocking=False):  # a hung driver then blocks only one thread
            try:
                nvidia = nvidia_readings(_nvml()) if _nvml() else ()
                self._gpus = [*nvidia, *amd_readings(self._manifests)]
            finally:
                self._reading.release()
        # cpu_percent keeps its last reading by thread, and each request may come on another.
        before, now = self._times, psutil.cpu_times()
        self._times = now
        elapsed = sum(now) - sum(before)
        busy = 100 * (1 - (now.idle - before.idle) / elapsed) if elapsed > 0 else None
        memory = psutil.virtual_memory()
        cpu = Reading("cpu", "CPU", busy, memory.total - memory.available, memory.total)
        return {"cpu": cpu, "gpus": self._gpus}
