"""Reads the limits that a container, Slurm or systemd sets on this process, through cgroup v1 or v2.

The manager imports this module too, so it uses only the standard library.
"""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# In each of these, the names of v2 come before those of v1.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
_MEMORY_FILES = ("memory.max", "memory.limit_in_bytes")
_UNRECLAIMABLE = ("anon", "shmem", "total_rss", "total_shmem")  # the file cache can be evicted


@dataclass(frozen=True)
class CgroupLimits:
    """The tightest limits among this process's group and its ancestors. None means no limit."""

    cores: int | None
    memory_bytes: int | None
    free_memory_bytes: int | None


def read_cgroup_limits(root: Path = ROOT, membership: Path = MEMBERSHIP) -> CgroupLimits:
    cores, memory, free = [], [], []
    for group in _groups(root, membership, "cpu"):
        for names in _CPU_FILES:
            with suppress(OSError, ValueError):  # no limit reads `max` or -1
                quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                if quota > 0:
                    cores.append(math.ceil(quota / period))
    for group in _groups(root, membership, "memory"):
        for name in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit = int((group / name).read_text())
                memory.append(limit)
                free.append(max(limit - _used_bytes(group), 0))
    return CgroupLimits(min(cores, default=None), min(memory, default=None), min(free, default=None))


def _groups(root: Path, membership: Path, controller: str) -> set[Path]:
    """Returns the folders that may hold a limit. A container can have its own group mounted as the root."""
    groups = {root, root / controller}
    with suppress(OSError, ValueError):
        for line in os.fsdecode(membership.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            own = PurePosixPath(path.lstrip("/"))
            groups |= {root / controllers / each for each in (own, *own.parents)}  # v2 names no controller
    return groups


def _used_bytes(group: Path) -> int:
    try:
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    except OSError:
        return 0
    return sum(int(statistics.get(name, 0)) for name in _UNRECLAIMABLE)
