"""Small pieces of the messages that users read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence


def download_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def memory_size(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def listed(items: Iterable[str]) -> str:
    *most, last = list(dict.fromkeys(items)) or ["nothing"]
    return f"{', '.join(most)} and {last}" if most else last


def some(items: Sequence[str], most: int = 4) -> str:
    return listed(items if len(items) <= most else [*items[: most - 1], f"{len(items) - most + 1} more"])


def counted(items: Iterable[str]) -> str:
    return listed(f"{count} x {item}" if count > 1 else item for item, count in Counter(items).items())


def command_line(words: Iterable[str]) -> str:
    from trainready.core.process import quote  # slow to import

    return quote(["trainready", *words])
