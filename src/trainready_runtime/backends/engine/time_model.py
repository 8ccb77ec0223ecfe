"""Estimates how long a step of the engine takes with a given plan."""

from __future__ import annotations

import math

from trainready_runtime.backends.engine.checkpointing import Checkpointing
from trainready_runtime.backends.engine.memory_model import MemoryModel, Streaming
from trainready_runtime.backends.memory import MemoryPlan

# Reading a weight takes as long as computing this many tokens with it; so does unpacking it from 4 bits.
_READING_TOKENS, _UNPACKING_TOKENS = 32, 250
_SUSTAINED = 0.72  # of a lone matmul's rate: the power limit and the small kernels take the rest
_LINK_EFFICIENCY = 0.8  # a busy GPU slows the copies, and they cannot fill a pass from end to end
_COPIES_SLOW_COMPUTE = 0.04
# The GPU's idle time between kernels, as a share of the time to queue them.
_GAPS, _GAPS_BESIDE_COPIES = 0.02, 0.05
_PAGE_CACHE_SHARE = 0.8  # of the RAM that the run leaves free


class TimeModel:
    def __init__(self, model: MemoryModel) -> None:
        self.work, self.budget, self.total, self.blocks = (
            model.work,
            model.budget,
            model.total,
            len(model.costs),
        )

    def step_seconds(self, plan: MemoryPlan, checkpointing: Checkpointing, streaming: Streaming) -> float:
        passes, rest = divmod(self.work.usual_step_tokens or self.work.step_tokens, plan.tokens)
        seconds = passes * self._pass_seconds(plan, checkpointing, streaming, plan.tokens)
        if rest:
            seconds += self._pass_seconds(plan, checkpointing, streaming, rest)
        if self.work.generated_rows:  # every sampled token would stream the offloaded weights again
            seconds *= 1 + len(streaming.layers)
        return seconds

    def _pass_seconds(
        self, plan: MemoryPlan, checkpointing: Checkpointing, streaming: Streaming, tokens: int
    ) -> float:
        work, total, rate = self.work, self.total, self.budget.flops * _SUSTAINED
        reading_tokens = _READING_TOKENS + (_UNPACKING_TOKENS if work.four_bit else 0)
        head_tokens = tokens * (1 + _READING_TOKENS / min(tokens, plan.loss_rows or tokens))
        matmuls = total.matmul_flops * tokens + 2 * total.weights * reading_tokens
        matmuls_and_head = matmuls + 2 * work.vocabulary * work.hidden * head_tokens
        recomputed = checkpointing.recompute_flops * (tokens + _READING_TOKENS)
        forward = (matmuls_and_head + total.mixer_flops * tokens) / rate
        backward = (matmuls_and_head + 2.5 * total.mixer_flops * tokens + recomputed) / rate
        if work.vision:
            forward += work.vision.token_flops * tokens / rate

        if self.budget.link:
            link = self.budget.link * _LINK_EFFICIENCY
            weights = streaming.offloaded_bytes / link
            activations = max(plan.saved_token_bytes * tokens - plan.parts["activations"], 0) / link
            # In the forward pass the two go in opposite directions, and so mostly overlap.
            overlapped = max(weights, activations) + 0.4 * min(weights, activations)
            stalls, both = self._stall_seconds(plan, checkpointing, tokens, forward), weights + activations
            forward = max(forward + stalls, overlapped) + _COPIES_SLOW_COMPUTE * overlapped
            backward = max(backward + stalls, both) + _COPIES_SLOW_COMPUTE * both

        if plan.disk_bytes:
            reading = self._reading_seconds(plan)
            if self.budget.cpu_copy:  # the cores that compute also copy: into a page, and then out of it
                copying = plan.disk_bytes * (1 / self.budget.cached_disk + 1 / self.budget.cpu_copy)
                forward, backward = forward + copying, backward + copying
            forward = max(forward, reading) + _COPIES_SLOW_COMPUTE * reading
            backward = max(backward, reading) + _COPIES_SLOW_COMPUTE * reading

        queueing = self._queueing_seconds(plan, checkpointing, streaming, tokens)
        copies = streaming.layers or plan.activation_budget is not None
        on_gpu = forward + backward + (_GAPS_BESIDE_COPIES if copies else _GAPS) * queueing
        return on_gpu if plan.cuda_graphs else max(on_gpu, queueing)

    def _reading_seconds(self, plan: MemoryPlan) -> float:
        """Estimates one direction's reading. Passes alternate in direction, so all that is cached is hit."""
        budget = self.budget
        spare_ram = budget.free_ram - (plan.host_bytes if budget.separate_host else plan.bytes)
        cached = min(plan.disk_bytes, max(0, _PAGE_CACHE_SHARE * spare_ram))
        return (plan.disk_bytes - cached) / budget.disk + cached / (budget.cached_disk or budget.disk)

    def _stall_seconds(
        self, plan: MemoryPlan, checkpointing: Checkpointing, tokens: int, forward_seconds: float
    ) -> float:
        """Estimates one direction's waiting for activations, where the budget has no room for their copy.

        A block's copy can overlap only the work of those later blocks whose activations fit beside its own.
        """
        saved = checkpointing.saved_bytes * tokens
        if plan.activation_budget is None or saved <= plan.activation_budget:
            return 0.0
        seconds = 0.0
        for kind, count in checkpointing.kinds.items():
            own = kind.saved_bytes * tokens
            room = plan.activation_budget - own
            overlap = forward_seconds * (1 / self.blocks + room / saved) if room >= 0 else 0.0
            seconds += count * max(own / (self.budget.link * _LINK_EFFICIENCY) - overlap, 0.0)
        return seconds * (1 - plan.activation_budget / saved)

    def _queueing_seconds(
        self, plan: MemoryPlan, checkpointing: Checkpointing, streaming: Streaming, tokens: int
    ) -> float:
        """Estimates the host's time for a pass. Unpacking, offloading and recomputing each add kernels."""
        launches = 0.7 * streaming.blocks
        if self.work.four_bit:
            launches += 0.8 * self.blocks
        if plan.activation_budget is not None:
            launches += 0.7 * self.blocks
        for kind, count in checkpointing.kinds.items():
            chunks = math.ceil(tokens / kind.chunk_tokens(tokens, plan.chunk_tokens, self.work.longest))
            launches += count * chunks * (1.5 + 0.1 * kind.not_kept if kind.checkpointed else 1.0)
        return launches * self.budget.launch_seconds
