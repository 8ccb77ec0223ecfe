"""One step of training: the same for the smoke test, a real run and the benchmark."""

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
from trainready_runtime.train.distributed import World, whole
from trainready_runtime.train.objectives.base import SFT, Work

FP16_FIRST_SCALE, _FP16_LARGEST_SCALE, _STEPS_TO_GROW = 2.0**10, 2.0**16, 200
_TOTALS = ("tokens", "trained_tokens")

T = TypeVar("T")


class Diverged(Failure):
    """Raised before the update, so the parameters are those that the step began with."""


def make_optimizer(parameters: Sequence[Parameter], settings: Settings) -> torch.optim.Optimizer:
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer == "adamw-8bit":
        from bitsandbytes.optim import AdamW8bit

        small: torch.optim.Optimizer = AdamW8bit(groups)
        return small
    return torch.optim.AdamW(groups, fused=True if parameters[0].device.type in ("cpu", "cuda") else None)


@dataclass
class Trainer:
    network: Backend
    parameters: Sequence[Parameter]
    compute: Compute
    world: World
    settings: Settings
    plan: MemoryPlan = field(default_factory=MemoryPlan)
    objective: SFT = field(default_factory=SFT)
    after_oom: Callable[[MemoryPlan], MemoryPlan] | None = None  # after running out of memory; it may give up
    sharded: bool = False

    def __post_init__(self) -> None:
        self.optimizer = make_optimizer(self.parameters, self.settings)
        self.reached: int | None = 0  # the step that the weights are of; None while they are half updated
        self.scale = FP16_FIRST_SCALE if self.compute.dtype == torch.float16 else 1.0
        for parameter in () if self.sharded else self.parameters:
            if parameter.grad is None:  # every process must have all to add up, whatever its rows reach
                parameter.grad = torch.zeros_like(parameter)

    def step(self, number: int, rows: Sequence[Row], learning_rate: float) -> dict[str, float]:
        started = time.perf_counter()
        work, count, figures = self._prepare(number, rows)
        while True:
            shares = self._shares(work, count, number, self.scale)
            norm = self._finish_gradients()  # first, so that it is queued while the GPU is still busy
            figures |= self._means(shares)
            if not math.isfinite(figures["loss"]):
                raise Diverged(f"the loss is {figures['loss']} at step {number}")
            if math.isfinite(norm):
                break
            if self.scale <= 1:
                raise Diverged(f"the gradients' norm is {norm} at step {number}")
            self.scale /= 2  # the overflow may be the scale's doing, and no step is skipped for it

        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.reached = None
        self.optimizer.step()
        self.network.updated()
        self.reached = number
        if self.compute.dtype == torch.float16 and number % _STEPS_TO_GROW == 0:
            self.scale = min(2 * self.scale, _FP16_LARGEST_SCALE)

        synchronize(self.compute.device)
        seconds = time.perf_counter() - started
        speed = {
            "tokens_per_second": figures["tokens"] / seconds,
            "peak_memory_bytes": peak_memory_bytes(self.compute.device),
        }
        return {
            "step": number,
            "loss": 0.0,
            **figures,
            **speed,
            "learning_rate": learning_rate,
            "grad_norm": norm,
            "seconds": seconds,
        }

    @torch.no_grad()
    def evaluate(self, rows: Sequence[Row]) -> tuple[dict[str, float], int]:
        """The means, and what the loss is a mean over."""
        work, count, figures = self._prepare(0, rows)
        figures |= self._means(self._shares(work, count, 0, None))
        return {name: value for name, value in figures.items() if name not in _TOTALS}, count

    def _prepare(self, number: int, rows: Sequence[Row]) -> tuple[Work, int, dict[str, float]]:
        own = share(rows, self.world.rank, self.world.size)
        work = self._fitting(number, lambda: self.objective.prepare(self.network, own, self.plan))
        sums = self.world.sum({"count": work.count, **work.figures})
        count = int(sums.pop("count"))
        if self.sharded and not own:  # it must still take part in the others' passes
            work = Work(rows[:1], 0, {})
        return work, count, {name: x if name in _TOTALS else x / len(rows) for name, x in sums.items()}

    def _means(self, shares: dict[str, Tensor]) -> dict[str, float]:
        return {"loss": 0.0} | self.world.sum({name: float(x) for name, x in shares.items()})

    def _shares(self, work: Work, count: int, number: int, scale: float | None) -> dict[str, Tensor]:
        """This process's part of the means. With a scale, it also leaves its part of the gradients."""

        def compute() -> dict[str, Tensor]:
            if scale:
                self.optimizer.zero_grad(set_to_none=self.sharded)
            groups = self.network.groups(work.rows)
            real = len(groups) if work.count else 0
            if self.sharded:  # all make as many passes
                groups += groups[-1:] * (max(self.world.gather(len(groups))) - len(groups))
            totals: dict[str, Tensor] = {}
            for place, group in enumerate(groups):
                # Every token weighs the same, however the step is divided. FSDP takes the processes' mean.
                weight = (place < real) / count
                sums = self.objective.sums(self.network, group)
                if scale:
                    torch.autograd.backward(
                        sums["loss"] * (weight * scale * (self.world.size if self.sharded else 1))
                    )
                totals |= {name: totals.get(name, 0) + x.detach() * weight for name, x in sums.items()}
                del sums
            return totals

        return self._fitting(number, compute)

    def _finish_gradients(self) -> float:
        """Adds them up over the processes, takes the scale out and clips them. Returns their norm."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if not self.sharded:
            self.world.sum_gradients(gradients)
        norm = float(whole(torch.nn.utils.get_total_norm(gradients))) / self.scale
        factor = min(1.0, (self.settings.max_grad_norm or math.inf) / (norm + 1e-6)) / self.scale
        if factor != 1 and math.isfinite(norm):
            torch._foreach_mul_(gradients, factor)
        return norm

    def _fitting(self, number: int, work: Callable[[], T]) -> T:
        retrying = partial(self._retrying, number, work)
        return retrying() if self.sharded else self.world.together(retrying)

    def _retrying(self, number: int, work: Callable[[], T]) -> T:
        while True:
            # Seeded by the step, so that a retry and a resumed run draw the same.
            torch.manual_seed(hash((self.settings.seed, number, self.world.rank)) % 2**63)
            try:
                return work()
            except Exception as error:
                if not self.after_oom or not is_out_of_memory(error):
                    raise
            synchronize(self.compute.device)  # copies may be under way to memory that is now free
            gc.collect()
            release_memory(self.compute.device)
            self.plan = self.after_oom(self.plan)
            self.network.arrange(self.plan)
