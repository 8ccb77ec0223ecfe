"""Reads the curves from `metrics.jsonl`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

Curve = Sequence[tuple[float, float]]
"""Pairs of a step and its value."""

NAMES = ("loss", "validation_loss", "reward", "tied", "unfinished")


def read_curves(metrics: Path) -> dict[str, Curve]:
    """Returns the curves that have points. Skips bad lines, since a killed run may leave half of one."""
    values: dict[str, dict[int, float]] = {name: {} for name in NAMES}
    with suppress(OSError), metrics.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, KeyError, OverflowError):
                row = json.loads(line)
                step = int(row["step"])
                for name in NAMES:
                    points = [(0, row.get(f"initial_{name}")), (step, row.get(name))]
                    for at, value in points:
                        if isinstance(value, int | float) and math.isfinite(value):
                            values[name][at] = value
    return {name: sorted(points.items()) for name, points in values.items() if points}


def thinned(curve: Curve, most: int) -> Curve:
    """Reduces a curve to at most `most` points by averaging neighbours, which also smooths it."""
    count = min(len(curve), most)
    parts = (curve[len(curve) * part // count : len(curve) * (part + 1) // count] for part in range(count))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in parts]


def share(value: float, low: float, high: float) -> float:
    """Returns where `value` lies between `low` (0) and `high` (1). On a flat curve that is 0.5."""
    return (value - low) / (high - low) if high > low else 0.5
