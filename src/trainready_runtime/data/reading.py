"""What the readers are given, and the unit that they return."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainready_runtime.data.records import Record

Recognise = Callable[[list[str]], int]
"""How many of these column names would be used; raises `BadRow` where they do not suffice."""


@dataclass(frozen=True)
class Reading:
    recognise: Recognise
    notice: Callable[[str], None]
    encoding: str | None = None
    legacy: bool = False  # by the first release's rules, to resume a run that it began


@dataclass(frozen=True, eq=False)
class Part:
    """Rows that share one set of columns: a file, a sheet, or a split in Arrow's format."""

    name: str
    read: Callable[[], Iterator[Record]]
