"""Formats sizes, lists and commands for the messages that users read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence


def download_size(size: float) -> str:
    """Formats bytes in decimal units, as file sizes are given."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def memory_size(size: float) -> str:
    """Formats bytes in binary units, as RAM and VRAM are given."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def plural(count: float, noun: str) -> str:
    """Returns "1 step", "1,200 steps" or "2.5 epochs"."""
    number = f"{int(count):,}" if count == int(count) else f"{count:,}"
    return f"{number} {noun}" if count == 1 else f"{number} {noun}s"


def joined(*parts: str | None) -> str:
    """Joins the parts that are not empty with commas."""
    return ", ".join(part for part in parts if part)


def listed(items: Iterable[str]) -> str:
    """Returns "a, b and c", without repeats."""
    *others, last = list(dict.fromkeys(items)) or ["nothing"]
    return f"{', '.join(others)} and {last}" if others else last


def some(items: Sequence[str], most: int = 4) -> str:
    """Lists up to `most` items, ending a longer list with "and 5 more"."""
    if len(items) <= most:
        return listed(items)
    return listed([*items[: most - 1], f"{len(items) - most + 1} more"])


def counted(items: Iterable[str]) -> str:
    """Lists the items, with repeats written as "2 x item"."""
    return listed(f"{count} x {item}" if count > 1 else item for item, count in Counter(items).items())


def command_line(argv: Iterable[str]) -> str:
    """Returns a `trainready` command, quoted as the user would type it on this system."""
    from trainready.core.process import quote  # slow to import

    return quote(["trainready", *argv])
