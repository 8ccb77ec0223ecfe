"""Means over rows, and a paired bootstrap for the difference between two models."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.evaluation import CONFIDENCE, Difference

_RESAMPLES = 2000
_LARGEST_EXPONENT = 700  # keeps the perplexity of a diverged model finite


@dataclass(frozen=True)
class Measure:
    """A metric's sum and its number of terms, for each row. The loss has a term for each token."""

    sums: NDArray[np.float64]
    counts: NDArray[np.float64]
    exponential: bool = False  # the metric is e to the mean, as perplexity is

    def value(self, rows: NDArray[np.int64] | slice = slice(None)) -> float:
        mean = self.sums[rows].sum() / self.counts[rows].sum()
        return float(np.exp(min(mean, _LARGEST_EXPONENT)) if self.exponential else mean)


def difference(base: Measure, tuned: Measure, seed: int) -> Difference:
    """Returns tuned minus base, with a percentile interval.

    Both models get the same resampled rows, so a row that is hard for both does not widen the interval.
    """
    value, count = tuned.value() - base.value(), len(base.sums)
    if count < 2:
        return Difference(value=value, low=None, high=None)
    generator = np.random.default_rng(seed)
    differences = []
    for _ in range(_RESAMPLES):
        rows = generator.integers(count, size=count)
        differences.append(tuned.value(rows) - base.value(rows))
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(differences, [tail, 1 - tail])
    return Difference(value=value, low=float(low), high=float(high))
