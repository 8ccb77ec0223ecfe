"""Makes streamed weights come from the drive, on a Linux machine whose RAM could cache them all."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import Tensor

from trainready_runtime.backends.disk import THREADS
from trainready_runtime.backends.offload import PAGE_BYTES
from trainready_runtime.models.file_ranges import FileRange, checkpoint_ranges

MEASURED_PAGES = 512


class Uncached:
    """From now on, whatever this process reads of the model is dropped from the page cache again."""

    def __init__(self, model: Path) -> None:
        self.model = model
        os.sync()  # pages that are not yet written cannot be dropped
        for path in model.iterdir():
            drop(path)
        read_into = FileRange.read_into

        def read_and_drop(source: FileRange, buffer: Tensor) -> None:
            read_into(source, buffer)
            drop(source.path, source.offset, source.bytes)

        FileRange.read_into = read_and_drop  # type: ignore[method-assign,assignment]
        self.read_before = bytes_from_drive()

    def metrics(self, steps: int) -> dict[str, float]:
        """Returns what each of the steps since then has read, and the time that only reading it takes."""
        step_bytes = (bytes_from_drive() - self.read_before) / steps
        return {"drive_bytes": step_bytes, "reading_seconds": step_bytes / self._drive_rate()}

    def _drive_rate(self) -> float:
        ranges = checkpoint_ranges(self.model).values()
        pieces = [piece for each in ranges for piece in each.split(PAGE_BYTES)][:MEASURED_PAGES]
        for path in {piece.path for piece in pieces}:
            drop(path)

        def read_share(thread: int) -> None:
            page = torch.empty(PAGE_BYTES, dtype=torch.uint8)
            for piece in pieces[thread::THREADS]:
                piece.read_into(page)

        start, before = time.perf_counter(), bytes_from_drive()
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(read_share, range(THREADS)))
        return (bytes_from_drive() - before) / (time.perf_counter() - start)


def drop(path: Path, offset: int = 0, count: int = 0) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), offset, count, os.POSIX_FADV_DONTNEED)


def bytes_from_drive() -> int:
    return int(psutil.Process().io_counters().read_bytes)
