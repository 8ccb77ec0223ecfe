"""Kahneman-Tversky optimization (https://arxiv.org/abs/2402.01306), for answers labelled good or bad.

An answer's reward is its log-probability ratio against the reference model. The loss pushes a desirable
answer's reward above the KL divergence between the two models, and an undesirable one's below it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.train.objectives.base import LocalBatch, MeanLoss, log_ratios, token_counts


@dataclass(frozen=True)
class KTO:
    beta: float
    max_length: int  # of the mismatched examples from which the KL divergence is estimated
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def annotate(self, rows: Sequence[Row], mean_loss: MeanLoss) -> list[Row]:
        """Gives each row the step's estimate of the KL divergence. A single row allows none, and gets 0."""
        kl = 0.0
        if len(rows) > 1:
            kl = max(0.0, mean_loss(_LogRatio(), mismatched(rows, self.max_length)))
        return [Row(row.examples, row.fields | {"kl": kl}) for row in rows]

    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        kl = sum(row.fields["kl"] for row in rows)
        return LocalBatch(rows, len(rows), token_counts(rows) | {"kl": kl})

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        ratios = log_ratios(backend, rows)
        desirable = torch.tensor([row.fields["label"] for row in rows], device=ratios.device)
        signs = torch.where(desirable, 1.0, -1.0)
        margins = signs * self.beta * ratios
        values = torch.sigmoid(margins - signs * self.beta * rows[0].fields["kl"])
        weights = torch.where(desirable, self.desirable_weight, self.undesirable_weight)
        # Weighting around 0.5 leaves the gradients and an epoch's mean as they are, and keeps the curve from
        # jumping with each step's share of the two labels.
        loss = (0.5 + weights * (0.5 - values)).sum()
        return {"loss": loss, "accuracy": (margins > 0).sum(), "margin": margins.sum()}


class _LogRatio:
    """An objective whose mean loss is the mean log-probability ratio. It is only evaluated."""

    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        return LocalBatch(rows, len(rows), {})

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        return {"loss": log_ratios(backend, rows).sum()}


def mismatched(rows: Sequence[Row], max_length: int) -> list[Row]:
    """Returns each row's prompt with the answer of the row before it."""
    examples = [row.examples[0] for row in rows]
    result = []
    for index, example in enumerate(examples):
        prompt = example.tokens[: example.trained.argmax()]
        other = examples[index - 1]
        tokens = np.concatenate([prompt, other.tokens[other.trained]])[:max_length]
        trained = np.arange(len(tokens)) >= len(prompt)
        result.append(Row((replace(example.cut(len(prompt)), tokens=tokens, trained=trained),), {}))
    return result


def label_weights(labels: NDArray[np.bool_], ratio: float | None) -> tuple[float, float]:
    """Returns the weights of a desirable and of an undesirable row, whose mean over `labels` is 1.

    The second is `ratio` times the first. By default the two labels weigh the same in total.
    """
    desirable = int(labels.sum())
    undesirable = len(labels) - desirable
    if ratio is None:
        ratio = desirable / undesirable if desirable and undesirable else 1.0
    weight = len(labels) / (desirable + ratio * undesirable)
    return weight, ratio * weight
