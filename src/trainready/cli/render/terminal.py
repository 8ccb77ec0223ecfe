"""Prints colour and tables with rich, which decides whether a stream supports colour."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import TextIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

UNLIMITED_WIDTH = 100_000


class StreamConsole(Console):
    """A console that leaves a closed pipe to its caller, where rich's own would exit the process."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(file=stream, markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")


def print_styled(start: str, style: str, rest: str, stream: TextIO) -> None:
    StreamConsole(stream).print(Text.assemble((start, style), rest), soft_wrap=True)


def print_table(rows: Sequence[Sequence[str]], stream: TextIO) -> None:
    """Prints aligned columns. Cells are never wrapped or cut, because users copy paths and commands."""
    if not rows:
        return
    table = Table.grid(padding=(0, 2))
    for first, *rest in rows:
        table.add_row(Text.assemble((first, "bold")), *map(Text, rest))
    console = StreamConsole(stream)
    for segments in console.render_lines(table, console.options.update_width(UNLIMITED_WIDTH), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)
