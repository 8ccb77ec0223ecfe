"""One optimizer step. The smoke test, a real run and the benchmark all use it."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import Compute, peak_memory_bytes, release_memory, synchronize
from trainready_runtime.core.errors import Failure, is_out_of_memory
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import share
from trainready_runtime.train.distributed import World, full_tensor
from trainready_runtime.train.objectives.base import LocalBatch, NeedsWholeStep, Objective
from trainready_runtime.train.objectives.sft import SFT

# fp16 loss scaling.
FP16_FIRST_SCALE = 2.0**10
_FP16_LARGEST_SCALE = 2.0**16
_SCALE_GROWTH_INTERVAL = 200

_TOTALS = ("tokens", "trained_tokens")  # metrics that are summed; the others are averaged

T = TypeVar("T")


class Diverged(Failure):
    """The loss or the gradients are not finite. `Trainer.step` raises this before it updates the weights."""


def make_optimizer(parameters: Sequence[Parameter], settings: Settings) -> torch.optim.Optimizer:
    """Returns AdamW, without weight decay on biases and norms."""
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "adamw-8bit":
        from bitsandbytes.optim import AdamW8bit

        optimizer: torch.optim.Optimizer = AdamW8bit(groups)
        return optimizer
    return torch.optim.AdamW(groups, fused=True if parameters[0].device.type in ("cpu", "cuda") else None)


@dataclass(kw_only=True)
class Trainer:
    """Runs steps with gradient accumulation, loss scaling, clipping, and retries on OOM."""

    backend: Backend
    parameters: Sequence[Parameter]
    compute: Compute
    world: World
    settings: Settings
    plan: MemoryPlan = field(default_factory=MemoryPlan)
    objective: Objective = field(default_factory=SFT)
    after_oom: Callable[[MemoryPlan], MemoryPlan] | None = None  # returns a smaller plan, or raises
    sharded: bool = False

    def __post_init__(self) -> None:
        self.optimizer = make_optimizer(self.parameters, self.settings)
        self.weights_step: int | None = 0  # the last step applied to the weights; None during an update
        self.scale = FP16_FIRST_SCALE if self.compute.dtype == torch.float16 else 1.0
        self._upcoming: Sequence[Row] = ()  # this rank's rows of the next step, if they are known
        if not self.sharded:
            # The all-reduce needs every gradient on every rank, even one that the rank's rows never reach.
            for parameter in self.parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def step(
        self, number: int, rows: Sequence[Row], learning_rate: float, upcoming: Sequence[Row] = ()
    ) -> dict[str, float]:
        """Trains on one global batch, and returns its metrics. The images of `upcoming` load meanwhile."""
        started = time.perf_counter()
        self._upcoming = share(upcoming, self.world.rank, self.world.size)
        batch, count, metrics = self._prepare(number, self.objective, rows)
        losses, grad_norm = self._compute_gradients(number, batch, count)
        self._update(number, learning_rate)
        synchronize(self.compute.device)
        seconds = time.perf_counter() - started
        return {
            "step": number,
            "loss": losses["loss"],
            **metrics,
            **losses,
            "tokens_per_second": metrics["tokens"] / seconds,
            "peak_memory_bytes": peak_memory_bytes(self.compute.device),
            "learning_rate": learning_rate,
            "grad_norm": grad_norm,
            "seconds": seconds,
        }

    @torch.no_grad()
    def evaluate(
        self, rows: Sequence[Row], objective: Objective | None = None
    ) -> tuple[dict[str, float], int]:
        """Returns the mean metrics on `rows`, and the number of terms in the loss."""
        objective = objective or self.objective
        batch, count, metrics = self._prepare(0, objective, rows)
        metrics |= self._sum_over_ranks(
            self._run(0, partial(self._accumulate, objective, batch, count, None))
        )
        return {name: value for name, value in metrics.items() if name not in _TOTALS}, count

    def _mean_loss(self, objective: Objective, rows: Sequence[Row]) -> float:
        metrics, _ = self.evaluate(rows, objective)
        return metrics["loss"]

    def _prepare(
        self, number: int, objective: Objective, rows: Sequence[Row]
    ) -> tuple[LocalBatch, int, dict[str, float]]:
        """Returns this rank's batch, the global number of terms in the loss, and the global metrics."""
        if isinstance(objective, NeedsWholeStep):
            rows = objective.annotate(rows, self._mean_loss)
        local_rows = share(rows, self.world.rank, self.world.size)
        batch = self._run(number, lambda: objective.prepare(self.backend, local_rows, self.plan))
        sums = self.world.sum({"count": batch.count, **batch.metrics})
        count = int(sums.pop("count"))
        if self.sharded and not local_rows:  # under FSDP every rank takes part in every pass
            batch = LocalBatch(rows[:1], 0, {})
        metrics = {name: total if name in _TOTALS else total / len(rows) for name, total in sums.items()}
        return batch, count, metrics

    def _compute_gradients(
        self, number: int, batch: LocalBatch, count: int
    ) -> tuple[dict[str, float], float]:
        """Returns the mean losses and the gradient norm. An fp16 overflow is retried with half the scale."""
        while True:
            local_losses = self._run(
                number, partial(self._accumulate, self.objective, batch, count, self.scale)
            )
            grad_norm = self._reduce_and_clip()  # first, so that it is queued while the GPU is still busy
            losses = self._sum_over_ranks(local_losses)
            if not math.isfinite(losses["loss"]):
                raise Diverged(f"the loss is {losses['loss']} at step {number}")
            if math.isfinite(grad_norm):
                return losses, grad_norm
            if self.scale <= 1:
                raise Diverged(f"the gradient norm is {grad_norm} at step {number}")
            self.scale /= 2

    def _accumulate(
        self, objective: Objective, batch: LocalBatch, count: int, loss_scale: float | None
    ) -> dict[str, Tensor]:
        """Returns this rank's part of the mean losses.

        With a `loss_scale`, also accumulates the gradients.
        """
        if loss_scale:
            self.optimizer.zero_grad(set_to_none=self.sharded)
        micro_batches = self.backend.groups(batch.rows)
        if loss_scale and self._upcoming:
            self.backend.expect_next(self._upcoming)
        weighted = len(micro_batches) if batch.count else 0  # how many of the passes count
        if self.sharded:  # all ranks must make the same number of passes, so pad with passes of weight 0
            missing = max(self.world.gather(len(micro_batches))) - len(micro_batches)
            micro_batches += micro_batches[-1:] * missing
        undo_mean = self.world.size if self.sharded else 1  # FSDP averages gradients over the ranks
        totals: dict[str, Tensor] = {}
        for index, rows in enumerate(micro_batches):
            # Dividing by the global count weighs every token the same, however the step is split.
            weight = 1 / count if index < weighted else 0.0
            sums = objective.sums(self.backend, rows)
            if loss_scale:
                torch.autograd.backward(sums["loss"] * (weight * loss_scale * undo_mean))
            totals |= {name: totals.get(name, 0) + value.detach() * weight for name, value in sums.items()}
            del sums
        return totals

    def _sum_over_ranks(self, local_losses: dict[str, Tensor]) -> dict[str, float]:
        return {"loss": 0.0} | self.world.sum({name: float(value) for name, value in local_losses.items()})

    def _reduce_and_clip(self) -> float:
        """Sums the gradients over the ranks, unscales and clips them. Returns their norm before clipping."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not self.sharded:
            self.world.sum_gradients(gradients)
        norm = float(full_tensor(torch.nn.utils.get_total_norm(gradients))) / self.scale
        max_norm = self.settings.max_grad_norm or math.inf
        factor = min(1.0, max_norm / (norm + 1e-6)) / self.scale
        if factor != 1 and math.isfinite(norm):
            torch._foreach_mul_(gradients, factor)
        return norm

    def _update(self, number: int, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.weights_step = None
        self.optimizer.step()
        self.backend.updated()
        self.weights_step = number
        if self.compute.dtype == torch.float16 and number % _SCALE_GROWTH_INTERVAL == 0:
            self.scale = min(2 * self.scale, _FP16_LARGEST_SCALE)

    def _run(self, number: int, work: Callable[[], T]) -> T:
        """Runs a part of step `number`. Without FSDP, a failure on one rank is raised on all."""
        with_retries = partial(self._retry_on_oom, number, work)
        return with_retries() if self.sharded else self.world.together(with_retries)

    def _retry_on_oom(self, number: int, work: Callable[[], T]) -> T:
        """Runs `work`, and repeats it with a smaller memory plan each time that memory runs out."""
        while True:
            # Seeded by the step, so that a retry and a resumed run get the same dropout and samples.
            torch.manual_seed(hash((self.settings.seed, number, self.world.rank)) % 2**63)
            try:
                return work()
            except Exception as error:
                if not self.after_oom or not is_out_of_memory(error):
                    raise
            synchronize(self.compute.device)  # copies into memory that is now free may still be running
            gc.collect()
            release_memory(self.compute.device)
            self.plan = self.after_oom(self.plan)
            self.backend.arrange(self.plan)
