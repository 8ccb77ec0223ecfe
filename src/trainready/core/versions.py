"""Dotted numbers as drivers, kernels and runtimes write them, which PEP 440 does not cover."""

from __future__ import annotations

import re
from functools import cache

Range = tuple[str, str]
"""Both ends count, an empty end is open, and an end of `2.14` takes in `2.14.1`."""

ANY: Range = ("", "")


@cache
def numbers(version: str) -> tuple[int, ...]:
    """`6.17.0-35-generic` gives (6, 17, 0), so that 7.14 is newer than 7.2."""
    leading = re.match(r"\d{1,9}(\.\d{1,9})*", version.strip(), re.ASCII)
    return tuple(map(int, leading[0].split("."))) if leading else ()


def at_least(version: str, floor: str) -> bool:
    return numbers(version) + (0,) * len(numbers(floor)) >= numbers(floor)


def within(version: str, bounds: Range) -> bool:
    low, high = bounds
    return at_least(version, low) and numbers(version)[: len(numbers(high))] <= numbers(high)
