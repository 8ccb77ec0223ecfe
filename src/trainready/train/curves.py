"""The curves in `metrics.jsonl`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean

Curve = Sequence[tuple[float, float]]
"""Steps and their values."""

NAMES = ("loss", "validation_loss", "reward", "tied", "unfinished")


def read_curves(metrics: Path) -> dict[str, Curve]:
    """Only those that have points. A killed run may leave half a line."""
    values: dict[str, dict[int, float]] = {name: {} for name in NAMES}
    with suppress(OSError), metrics.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError, KeyError, OverflowError):
                row = json.loads(line)
                step = int(row["step"])
                for name in NAMES:
                    for at, value in (0, row.get(f"initial_{name}")), (step, row.get(name)):
                        if isinstance(value, int | float) and math.isfinite(value):
                            values[name][at] = value
    return {name: sorted(points.items()) for name, points in values.items() if points}


def thinned(curve: Curve, most: int) -> Curve:
    """Means of neighbours, which also shows the trend of a noisy curve."""
    count = min(len(curve), most)
    parts = (curve[len(curve) * part // count : len(curve) * (part + 1) // count] for part in range(count))
    return [(fmean(step for step, _ in part), fmean(value for _, value in part)) for part in parts]


def share(value: float, low: float, high: float) -> float:
    """How far `value` lies from `low` to `high`; halfway on a flat curve."""
    return (value - low) / (high - low) if high > low else 0.5
