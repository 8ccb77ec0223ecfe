"""Supervised fine-tuning: cross-entropy on the trained tokens."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.train.objectives.base import LocalBatch, batch_of, token_counts


class SFT:
    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        counts = token_counts(rows)
        return LocalBatch(rows, int(counts["trained_tokens"]), counts)

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        return {"loss": backend.losses(batch_of(rows))}
