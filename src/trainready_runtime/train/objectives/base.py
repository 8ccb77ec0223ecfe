"""What the trainer needs from a training objective."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import Batch, pack


@dataclass(frozen=True)
class LocalBatch:
    """One rank's part of a step."""

    rows: Sequence[Row]
    count: int  # how many terms the loss sums: trained tokens, or pairs
    metrics: dict[str, float]  # summed over this rank's rows of the data


class Objective(Protocol):
    """Losses are sums. The trainer divides them by the count over all micro-batches and ranks."""

    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        """Turns this rank's rows of the data into the rows to train on."""

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        """Returns a micro-batch's summed `loss`, and other sums that are averaged over the same count."""


def batch_of(rows: Sequence[Row]) -> Batch:
    """Packs the rows' examples into one sequence."""
    return pack([example for row in rows for example in row.examples])


def token_counts(rows: Sequence[Row]) -> dict[str, float]:
    examples = [example for row in rows for example in row.examples]
    return {
        "tokens": sum(len(example) for example in examples),
        "trained_tokens": sum(int(example.trained.sum()) for example in examples),
    }
