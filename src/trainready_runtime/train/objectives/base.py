"""What the trainer needs from a training objective."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import Batch, pack


@dataclass(frozen=True)
class LocalBatch:
    """One rank's part of a step."""

    rows: Sequence[Row]
    count: int  # how many terms the loss sums: trained tokens, pairs or labelled rows
    metrics: dict[str, float]  # summed over this rank's rows of the data


class Objective(Protocol):
    """Losses are sums. The trainer divides them by the count over all micro-batches and ranks."""

    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        """Turns this rank's rows of the data into the rows to train on."""

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        """Returns a micro-batch's summed `loss`, and other sums that are averaged over the same count."""


MeanLoss = Callable[[Objective, Sequence[Row]], float]
"""Evaluates an objective on rows, which all ranks share among them."""


@runtime_checkable
class NeedsWholeStep(Protocol):
    """An objective in which a row's loss depends on the step's other rows."""

    def annotate(self, rows: Sequence[Row], mean_loss: MeanLoss) -> list[Row]:
        """Adds what `sums` needs to each row, before the step is split into ranks and micro-batches."""


def batch_of(rows: Sequence[Row]) -> Batch:
    """Packs the rows' examples into one sequence."""
    return pack([example for row in rows for example in row.examples])


def log_ratios(backend: Backend, rows: Sequence[Row]) -> Tensor:
    """Returns the log-probability of each example's answer, minus that under the reference model."""
    batch = batch_of(rows)
    with torch.no_grad():
        reference_losses = backend.losses(batch, per_token=True, adapters=False)
    by_token = reference_losses - backend.losses(batch, per_token=True)
    return torch.stack([example.sum() for example in torch.split(by_token, list(batch.target_counts))])


def token_counts(rows: Sequence[Row]) -> dict[str, float]:
    examples = [example for row in rows for example in row.examples]
    return {
        "tokens": sum(len(example) for example in examples),
        "trained_tokens": sum(int(example.trained.sum()) for example in examples),
    }
