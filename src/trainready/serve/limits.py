"""What llama-server's own fitting does not know: a container's limits, and that memory has other users."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from msgspec import Struct

from trainready_runtime.core import cgroups

MEBIBYTE = 2**20
PROMPT_CACHE_MIB = 8192  # its default, on a machine of any size


class Limits(Struct, frozen=True):
    cores: int
    usable_cores: int
    memory_bytes: int
    usable_bytes: int


def read_limits(cgroup: Path = cgroups.ROOT) -> Limits:
    usable_cores = cores = os.cpu_count() or 1
    memory = _memory_bytes()
    if sys.platform == "linux":
        usable_cores = len(os.sched_getaffinity(0))
    group = cgroups.read_cgroup_limits(cgroup)
    return Limits(
        cores, min(usable_cores, group.cores or cores), memory, min(memory, group.memory_bytes or memory)
    )


def _memory_bytes() -> int:
    if sys.platform == "win32":
        import ctypes

        from trainready.hardware.probe.windows import MemoryStatus

        status = MemoryStatus(dwLength=ctypes.sizeof(MemoryStatus))
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(ctypes.pointer(status))
        return int(status.ullTotalPhys)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def fitting_arguments(limits: Limits, *, on_gpu: bool) -> list[str]:
    arguments = ["--cache-ram", str(min(PROMPT_CACHE_MIB, limits.usable_bytes // 8 // MEBIBYTE))]
    # It takes a thread for each physical core, and threads that wait for a turn stall all the others.
    if limits.usable_cores < limits.cores:
        arguments += ["--threads", str(min(limits.usable_cores, max(limits.cores // 2, 1)))]
    if not on_gpu:  # it would stretch the context over all of the host's memory but 1 GiB
        arguments += ["--fit-target", str((limits.memory_bytes - limits.usable_bytes * 2 // 3) // MEBIBYTE)]
    return arguments
