"""Compares the versions of drivers, kernels and GPU runtimes, which do not follow PEP 440."""

from __future__ import annotations

import re
from functools import cache

Range = tuple[str, str]
"""An inclusive range. An empty end is open, and an upper end of `2.14` includes `2.14.1`."""

ANY: Range = ("", "")


@cache
def numbers(version: str) -> tuple[int, ...]:
    """Returns the leading numbers of a version: (6, 17, 0) for `6.17.0-35-generic`."""
    leading = re.match(r"\d{1,9}(\.\d{1,9})*", version.strip(), re.ASCII)
    return tuple(map(int, leading[0].split("."))) if leading else ()


def at_least(version: str, floor: str) -> bool:
    padding = (0,) * len(numbers(floor))  # so that 7 counts as 7.0
    return numbers(version) + padding >= numbers(floor)


def within(version: str, bounds: Range) -> bool:
    low, high = bounds
    return at_least(version, low) and numbers(version)[: len(numbers(high))] <= numbers(high)
