"""Direct preference optimization. The reference model is the same model with its adapters disabled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.train.objectives.base import LocalBatch, log_ratios, token_counts

DEFAULT_BETA = 0.1


@dataclass(frozen=True)
class DPO:
    beta: float

    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        return LocalBatch(rows, len(rows), token_counts(rows))

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        ratios = log_ratios(backend, rows)
        chosen, rejected = ratios[0::2], ratios[1::2]
        margins = self.beta * (chosen - rejected)
        return {"loss": -logsigmoid(margins).sum(), "accuracy": (margins > 0).sum(), "margin": margins.sum()}
