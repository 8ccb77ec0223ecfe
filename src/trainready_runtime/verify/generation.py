"""Compares generation, as GRPO uses it, with the forward pass that training uses."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trainready_runtime.backends.base import Backend, Sampling
from trainready_runtime.core.errors import Failure
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import continued, pack
from trainready_runtime.verify.grading import Deviation

NEW_TOKENS = 8
PROMPT_LENGTHS = (5, 18)
GREEDY = 1e-3
# At this temperature, a token's loss times the temperature is how far its logit lies below the highest.
SCORING_TEMPERATURE = 0.02
# A tie among a few tokens, or bf16's rounding, gives under 0.1. A token from wrong logits gives about 2.
TOLERANCE = 0.25


@torch.no_grad()
def check_generation(backend: Backend, rows: Sequence[Row]) -> Deviation:
    """Generates greedily with the KV cache. A plain forward pass must agree with each token."""
    prompts = [row.examples[0].tokens[:length].tolist() for row in rows for length in PROMPT_LENGTHS]
    completions = backend.generate(prompts, Sampling(NEW_TOKENS, GREEDY, end_tokens=(0,)))
    if len(completions) != len(prompts) or not all(completions):
        raise Failure(f"{len(prompts)} prompts got {sum(map(bool, completions))} completions")
    batch = pack(
        [continued(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
    )
    losses = backend.losses(batch, per_token=True, temperature=SCORING_TEMPERATURE)
    return Deviation(float(losses.max()) * SCORING_TEMPERATURE, TOLERANCE, "the logit of a generated token")
