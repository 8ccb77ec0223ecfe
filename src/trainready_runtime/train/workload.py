"""Describes a run's data and settings for the memory planner."""

from __future__ import annotations

from typing import Any

import numpy as np

from trainready_runtime.backends.memory import Workload
from trainready_runtime.core.settings import PAIR_METHODS, Settings
from trainready_runtime.train import reference
from trainready_runtime.train.distributed import World
from trainready_runtime.train.rows import Data, share_of_longest


def row_tokens(settings: Settings, max_length: int) -> int:
    """Returns a row's token limit. A pair has two examples, and a prompt leaves space for its completion."""
    if settings.method in PAIR_METHODS:
        return 2 * max_length
    if settings.method == "grpo":
        return max(max_length - settings.max_new_tokens, 0)
    return max_length


def describe_workload(
    settings: Settings, world: World, data: Data, sizes: dict[str, Any], max_length: int
) -> Workload:
    """Computes the sizes that the memory plan needs, as if the rows were cut at `max_length`."""
    most = row_tokens(settings, max_length)
    lengths = np.minimum(data.training.lengths, most)
    longest = min(most, int(max(lengths.max(), data.validation.lengths.max(initial=0))))
    rows = -(-settings.batch_size // world.size)
    step_tokens = int(np.sort(lengths)[-rows:].sum())
    if data.mix:  # a small source may fill a step by itself, with repeats
        lengths = lengths[data.mix.order(0)]
        step_tokens = max(step_tokens, int(np.sort(lengths)[-rows:].sum()))
    usual = min(step_tokens, int(rows * lengths.mean() + rows**0.5 * lengths.std()))
    if settings.method == "grpo":
        completions = rows * settings.max_new_tokens
        longest += settings.max_new_tokens
        step_tokens = settings.generations * (step_tokens + completions)
        usual = settings.generations * (usual + completions)
        sizes = sizes | {"generated_length": longest, "generated_rows": rows * settings.generations}
    optimizer_bytes = 2 if settings.optimizer == "adamw-8bit" else 8
    if reference.needs_reference_adapter(settings):
        optimizer_bytes += reference.BYTES_PER_PARAMETER
    return Workload(
        **sizes,
        longest=longest,
        step_tokens=step_tokens,
        usual_step_tokens=usual,
        repetitive=share_of_longest(data.training, settings) > 0.99,
        rank=settings.rank,
        optimizer_bytes=optimizer_bytes,
    )
