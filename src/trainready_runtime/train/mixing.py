"""Draws the examples of each epoch from several sources, in the proportions of `--data-weights`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import MixedSource
from trainready_runtime.core.settings import Settings, each_source
from trainready_runtime.data.sources import short_names


@dataclass(frozen=True, eq=False)
class Mix:
    """An epoch has as many examples as all sources together, and each source fills its quota of them.

    A source is read in shuffled passes that run on from one epoch to the next. So none of its examples
    is drawn twice before an epoch has drawn them all.
    """

    names: list[str]
    sources: NDArray[np.int64]  # each training example's source
    quotas: list[int]
    seed: int

    @classmethod
    def of(cls, settings: Settings, sources: NDArray[np.int64]) -> Mix:
        names = short_names(each_source(settings.data))
        for name, count in zip(names, np.bincount(sources, minlength=len(names)), strict=True):
            if not count:
                cause = f"`{name}` has a weight, but no example to train on"
                hint = "leave it out, or check that `--validation` and `--max-length` leave it some rows"
                raise Failure(cause, blame="input", hint=hint)
        return cls(names, sources, quotas(settings.data_weights, len(sources)), settings.seed)

    def order(self, epoch: int) -> NDArray[np.int64]:
        """Returns the indexes of an epoch's examples, in training order. Epochs count from 0."""
        return _order(self, epoch)

    def describe(self, epochs: float) -> list[MixedSource]:
        counts = np.bincount(self.sources).tolist()
        return [
            MixedSource(
                name=name,
                examples=count,
                share=round(quota / len(self.sources), 6),
                passes=round(epochs * quota / count, 3),
            )
            for name, count, quota in zip(self.names, counts, self.quotas, strict=True)
        ]


def quotas(weights: Sequence[float], total: int) -> list[int]:
    """Divides `total` in proportion to the weights, and gives each at least 1."""
    exact = total * np.array(weights) / sum(weights)
    counts = np.maximum(exact.astype(np.int64), 1)
    while counts.sum() < total:
        counts[np.argmax(exact - counts)] += 1
    while counts.sum() > total:
        counts[np.argmax(counts)] -= 1
    return [int(count) for count in counts]


@lru_cache(maxsize=2)
def _order(mix: Mix, epoch: int) -> NDArray[np.int64]:
    # NumPy promises that `RandomState` never changes, so a run resumes on any release.
    drawn = []
    for source, quota in enumerate(mix.quotas):
        members = np.flatnonzero(mix.sources == source)
        first_pass, skipped = divmod(epoch * quota, len(members))
        passes = [
            np.random.RandomState([mix.seed, source, number]).permutation(members)
            for number in range(first_pass, first_pass + (skipped + quota - 1) // len(members) + 1)
        ]
        drawn.append(np.concatenate(passes)[skipped : skipped + quota])
    return np.random.RandomState([mix.seed, epoch + 1]).permutation(np.concatenate(drawn))
