"""Chooses the engine's micro-batch size, chunk size, gradient checkpointing and offloading."""

from __future__ import annotations

from dataclasses import replace
from itertools import product
from typing import NamedTuple

from trainready_runtime.backends import memory
from trainready_runtime.backends.engine.memory_model import MemoryModel
from trainready_runtime.backends.engine.time_model import TimeModel
from trainready_runtime.backends.memory import DeviceBudget, MemoryPlan, Workload
from trainready_runtime.ops.context import CHUNK_TOKENS

# A larger micro-batch must be this much faster, unless it takes hardly any more memory.
WORTH_MORE_MEMORY, _WORTH_ANYWAY, _HARDLY_MORE = 1.04, 1.01, 1.05
_PACKING_SLACK = 1.02  # rows do not fill a micro-batch to the last token
_FEW_LOGITS_BYTES = 64 * 2**20
_CHUNK_SIZES = (CHUNK_TOKENS, 2 * CHUNK_TOKENS, 4 * CHUNK_TOKENS)  # larger chunks need fewer launches


class _Candidate(NamedTuple):
    plan: MemoryPlan
    step_seconds: float

    @property
    def timed_plan(self) -> MemoryPlan:
        return replace(self.plan, step_seconds=self.step_seconds)


def plan_engine(
    work: Workload, budget: DeviceBudget, most_tokens: int | None, checkpointing: bool | None
) -> MemoryPlan:
    """Returns the fastest plan that fits, or else the leanest. `checkpointing=None` leaves that open."""
    model, stride = MemoryModel(work, budget), max(1, work.layers // 16)
    checkpointed_counts = [*range(0, work.blocks, stride), work.blocks]
    if checkpointing is not None:
        checkpointed_counts = [work.blocks if checkpointing else 0]
    offloaded_counts = [*range(0, work.layers, stride), work.layers] if budget.link or budget.disk else [0]
    if work.resident_weights:
        offloaded_counts = [0]
    checkpointings = model.checkpointings.for_counts(
        checkpointed_counts, with_whole_kinds=checkpointing is None
    )
    streamings = [model.streaming(count) for count in offloaded_counts]
    loss_rows = memory.loss_rows(work), memory.loss_rows(work, _FEW_LOGITS_BYTES)
    times = TimeModel(model)
    best: list[_Candidate] = []  # for each micro-batch size that fits, smallest first
    for tokens in _token_counts(work, budget, most_tokens):
        chunk_sizes = [size for size in _CHUNK_SIZES if size == CHUNK_TOKENS or size // 2 < tokens]
        choices = list(product(checkpointings, streamings, loss_rows, chunk_sizes))
        plans = [model.plan(tokens, *choice) for choice in choices]
        fitting = [
            _Candidate(plan, times.step_seconds(plan, *choice[:2]))
            for plan, choice in zip(plans, choices, strict=True)
            if plan.bytes <= budget.free
        ]
        if fitting:
            best.append(min(fitting, key=lambda each: each.step_seconds))
        elif not best:
            return min(plans, key=lambda plan: plan.bytes)
    if most_tokens:
        return best[-1].timed_plan
    thrifty = _smallest_near_fastest(best, WORTH_MORE_MEMORY)
    as_thrifty = [each for each in best if each.plan.bytes <= thrifty.bytes * _HARDLY_MORE]
    return _smallest_near_fastest(as_thrifty, _WORTH_ANYWAY)


def _smallest_near_fastest(candidates: list[_Candidate], within: float) -> MemoryPlan:
    fast_enough = min(each.step_seconds for each in candidates) * within
    return next(each.timed_plan for each in candidates if each.step_seconds <= fast_enough)


def _token_counts(work: Workload, budget: DeviceBudget, most: int | None) -> list[int]:
    """Adds even shares of a step to the usual sizes, since even a tiny last pass streams all the weights."""
    if budget.disk:  # every micro-batch reads the weights again, so a whole step at once may be worth it
        most = most or work.step_tokens
    counts = memory.token_counts(work, most)
    if not (budget.link or budget.disk) or work.repetitive:
        return counts
    shares = (int(_PACKING_SLACK * work.usual_step_tokens / passes) for passes in (1, 2, 3))
    return sorted({*counts, *(share for share in shares if counts[0] < share < counts[-1])})
