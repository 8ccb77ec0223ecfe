"""Odds ratio preference optimization (https://arxiv.org/abs/2403.07691), which needs no reference model.

The loss is SFT's on the chosen example, plus a term that raises the chosen answer's odds over the rejected
one's. As in TRL, the SFT term covers the prompt too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Example, Row
from trainready_runtime.train.objectives.base import LocalBatch, MeanLoss, batch_of, token_counts

_LEAST_LOSS = 1e-7  # an answer with a probability of exactly 1 would have infinite odds


@dataclass(frozen=True)
class ORPO:
    beta: float

    def annotate(self, rows: Sequence[Row], mean_loss: MeanLoss) -> list[Row]:
        """Adds the chosen example's prompt to its loss mask, but for its images.

        The trainer averages over pairs, so `sft_weight` makes the SFT term a mean over the step's tokens.
        """
        whole = [_with_prompt_trained(row.examples[0]) for row in rows]
        sft_weight = len(rows) / sum(int(example.trained.sum()) for example in whole)
        annotated = []
        for row, example in zip(rows, whole, strict=True):
            chosen, rejected = row.examples
            fields = {"answer_tokens": int(chosen.trained.sum()), "sft_weight": sft_weight}
            annotated.append(Row((example, rejected), fields))
        return annotated

    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        return LocalBatch(rows, len(rows), token_counts(rows))

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = batch_of(rows)
        losses = torch.split(backend.losses(batch, per_token=True), list(batch.target_counts))
        chosen, rejected = losses[0::2], losses[1::2]
        sft_loss = rows[0].fields["sft_weight"] * torch.cat(chosen).sum()
        answers = [each[-row.fields["answer_tokens"] :] for each, row in zip(chosen, rows, strict=True)]
        margins = _log_odds(answers) - _log_odds(rejected)
        return {
            "loss": sft_loss - self.beta * logsigmoid(margins).sum(),
            "sft_loss": sft_loss,
            "accuracy": (margins > 0).sum(),
            "margin": margins.sum(),
        }


def _with_prompt_trained(example: Example) -> Example:
    positions = np.arange(len(example))
    last = np.flatnonzero(example.trained)[-1]
    trained = (positions > 0) & (positions <= last)
    for start, end in example.image_spans:
        trained[start:end] = False
    return replace(example, trained=trained)


def _log_odds(answers: Sequence[Tensor]) -> Tensor:
    """Returns log(p / (1 - p)) from each answer's token losses. p is its tokens' geometric mean."""
    log_p = -torch.stack([losses.mean() for losses in answers]).clamp(min=_LEAST_LOSS)
    return log_p - torch.log(-torch.expm1(log_p))
