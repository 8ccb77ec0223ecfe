"""Whether an install will fit, asked before anything large is fetched."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from trainready.core.errors import MORE_ROOM, TrainreadyError
from trainready.core.text import download_size

UNPACKED_PER_BYTE = (
    3  # CUDA's libraries unpack to twice their size, CPU torch and Triton to nearly four times
)


def existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())


def same_volume(one: Path, other: Path) -> bool:
    return existing(one).stat().st_dev == existing(other).stat().st_dev


def require_room(needs: Iterable[tuple[Path, int]], hint: str = MORE_ROOM) -> None:
    places: dict[int, Path] = {}
    needed: Counter[Path] = Counter()
    for path, size in needs:
        needed[places.setdefault(existing(path).stat().st_dev, path)] += size
    for path, size in needed.items():
        if (free := shutil.disk_usage(existing(path)).free) < size:
            message = (
                f"not enough disk space for {path}: {download_size(size)} needed, {download_size(free)} free"
            )
            raise TrainreadyError(message, hint=hint)
