"""Fits llama-server to a container's CPU and RAM limits, and leaves RAM for other programs."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import psutil
from msgspec import Struct

from trainready_runtime.core import cgroups

MEBIBYTE = 2**20
PROMPT_CACHE_MIB = 8192  # llama-server's default, on a machine of any size


class Limits(Struct, frozen=True):
    cores: int
    usable_cores: int
    memory_bytes: int
    usable_bytes: int


def read_limits(cgroup: Path = cgroups.ROOT) -> Limits:
    """Returns the machine's cores and RAM, and how much of each this process may use."""
    usable_cores = cores = psutil.cpu_count() or 1
    memory = psutil.virtual_memory().total
    if sys.platform == "linux":
        usable_cores = len(os.sched_getaffinity(0))
    group = cgroups.read_cgroup_limits(cgroup)
    return Limits(
        cores, min(usable_cores, group.cores or cores), memory, min(memory, group.memory_bytes or memory)
    )


def fitting_arguments(limits: Limits, *, on_gpu: bool) -> list[str]:
    """Returns llama-server's arguments for the prompt cache, the threads and the RAM to leave free."""
    arguments = ["--cache-ram", str(min(PROMPT_CACHE_MIB, limits.usable_bytes // 8 // MEBIBYTE))]
    # By default it starts a thread per physical core, and threads beyond the CPU quota stall the rest.
    if limits.usable_cores < limits.cores:
        arguments += ["--threads", str(min(limits.usable_cores, max(limits.cores // 2, 1)))]
    if not on_gpu:  # by default it grows the context until only 1 GiB of RAM is free
        arguments += ["--fit-target", str((limits.memory_bytes - limits.usable_bytes * 2 // 3) // MEBIBYTE)]
    return arguments
