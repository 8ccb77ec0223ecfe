"""The cores and RAM that this process may use, within the limits of a container, Slurm or systemd.

The manager imports this module too, so it uses only psutil and the standard library.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainready_runtime.core import cgroups


@dataclass(frozen=True)
class HostLimits:
    cores: int  # the machine's logical cores
    usable_cores: int
    memory_bytes: int  # the machine's RAM
    usable_bytes: int


def read_host_limits(cgroup_root: Path = cgroups.ROOT) -> HostLimits:
    cores = psutil.cpu_count() or 1
    allowed_cores = cores
    if sys.platform == "linux":
        allowed_cores = len(os.sched_getaffinity(0))
    memory = int(psutil.virtual_memory().total)
    group = cgroups.read_cgroup_limits(cgroup_root)
    return HostLimits(
        cores=cores,
        usable_cores=min(allowed_cores, group.cores or cores),
        memory_bytes=memory,
        usable_bytes=min(memory, group.memory_bytes or memory),
    )
