"""Checks that there is enough disk space, before anything large is downloaded."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from trainready.core.errors import FREE_SPACE_HINT, TrainreadyError
from trainready.core.text import download_size

# CUDA's libraries unpack to twice their size, CPU torch and Triton to nearly four times.
UNPACKED_PER_BYTE = 3


def existing(path: Path) -> Path:
    """Returns the path, or its nearest parent that exists."""
    return next(each for each in (path, *path.parents) if each.exists())


def same_volume(one: Path, other: Path) -> bool:
    return existing(one).stat().st_dev == existing(other).stat().st_dev


def require_space(needs: Iterable[tuple[Path, int]], hint: str = FREE_SPACE_HINT) -> None:
    """Raises unless each volume has space for the sum of the sizes that are needed on it."""
    first_on_volume: dict[int, Path] = {}
    needed: Counter[Path] = Counter()
    for path, size in needs:
        volume = existing(path).stat().st_dev
        needed[first_on_volume.setdefault(volume, path)] += size
    for path, size in needed.items():
        free = shutil.disk_usage(existing(path)).free
        if free < size:
            sizes = f"{download_size(size)} needed, {download_size(free)} free"
            raise TrainreadyError(f"not enough disk space for {path}: {sizes}", hint=hint)
