"""What is minimised. Each loss is a sum; the loop divides by the whole step's count, over all processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import Batch, pack


@dataclass(frozen=True)
class Work:
    """One process's part of a step."""

    rows: Sequence[Row]
    count: int  # what the losses are a sum over
    figures: dict[str, float]  # sums over its rows of the data


def batch_of(rows: Sequence[Row]) -> Batch:
    return pack([example for row in rows for example in row.examples])


def token_figures(rows: Sequence[Row]) -> dict[str, float]:
    examples = [example for row in rows for example in row.examples]
    return {
        "tokens": sum(map(len, examples)),
        "trained_tokens": sum(int(each.trained.sum()) for each in examples),
    }


class SFT:
    def prepare(self, network: Backend, rows: Sequence[Row], plan: MemoryPlan) -> Work:
        figures = token_figures(rows)
        return Work(rows, int(figures["trained_tokens"]), figures)

    def sums(self, network: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        """`loss`, and whatever else is reported as a mean over the same count."""
        return {"loss": network.losses(batch_of(rows))}


@dataclass(frozen=True)
class DPO(SFT):
    """DPO. The reference is the same model with its adapters off."""

    beta: float

    def prepare(self, network: Backend, rows: Sequence[Row], plan: MemoryPlan) -> Work:
        return Work(rows, len(rows), token_figures(rows))

    def sums(self, network: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = batch_of(rows)
        with torch.no_grad():
            reference = network.losses(batch, per_token=True, adapters=False)
        gains = reference - network.losses(batch, per_token=True)
        answers = torch.stack([part.sum() for part in torch.split(gains, list(batch.target_counts))])
        margins = self.beta * (answers[0::2] - answers[1::2])
        return {"loss": -logsigmoid(margins).sum(), "accuracy": (margins > 0).sum(), "margin": margins.sum()}
