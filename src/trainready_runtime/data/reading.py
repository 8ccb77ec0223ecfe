"""The options that all readers take, and the unit in which they return rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trainready_runtime.data.records import Record

ColumnCounter = Callable[[list[str]], int]
"""Counts the column names that would be used. Raises `BadRow` if they are not enough to train on."""


@dataclass(frozen=True)
class ReadOptions:
    count_columns: ColumnCounter
    notice: Callable[[str], None]
    encoding: str | None = None
    legacy: bool = False  # read as the first release did, to resume one of its runs


@dataclass(frozen=True, eq=False)
class Part:
    """Rows that share one set of columns: a file, a sheet, or a split in Arrow's format."""

    name: str
    read: Callable[[], Iterator[Record]]
    folder: Path = Path()  # the paths of images are relative to it
    download: Callable[[str], Path] | None = None  # fetches such a path, where the rows are on the Hub
    caches: tuple[str, ...] = ()  # the folders in which `datasets` has put this dataset's own files
