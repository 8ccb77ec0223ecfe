"""Lets the engine serve `generate` where that is plain sampling, as GRPO's is."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, GenerationConfig, MaxLengthCriteria, TemperatureLogitsWarper

from trainready_runtime.accelerate.inputs import NeedsTransformers
from trainready_runtime.backends.base import Sampling

Sampler = Callable[[list[list[int]], Sampling], list[list[int]]]


def may_be_plain(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Returns whether `generate` gets only tokens and options, and no images, cache or streamer."""
    allowed = {"inputs", "input_ids", "attention_mask", "generation_config", *vars(GenerationConfig())}
    return len(args) <= 1 and allowed.issuperset(kwargs)


def decoding_loop(sample: Sampler) -> Callable[..., Tensor]:
    """Returns a `custom_generate` function, which transformers calls once it has resolved all the options."""

    def decode(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        sampling = _sampling(input_ids.shape[1], logits_processor, stopping_criteria, generation_config)
        mask = model_kwargs.get("attention_mask")
        mask = torch.ones_like(input_ids) if mask is None else mask
        if mask.shape != input_ids.shape or (mask.int().diff() < 0).any() or not mask[:, -1].all():
            raise NeedsTransformers("the prompts are not padded on the left")
        prompts = [row[keep].tolist() for row, keep in zip(input_ids.cpu(), mask.bool().cpu(), strict=True)]
        completions = sample(prompts, sampling)
        longest, padding = max(map(len, completions)), int(generation_config._pad_token_tensor)
        padded = [tokens + [padding] * (longest - len(tokens)) for tokens in completions]
        return torch.cat([input_ids, input_ids.new_tensor(padded)], 1)

    return decode


def _sampling(prompt_length: int, processors: Any, criteria: Any, config: Any) -> Sampling:
    by_type = {type(each): each for each in criteria}
    is_plain = (
        config.get_generation_mode() == "sample"
        and not config.return_dict_in_generate
        and all(type(each) is TemperatureLogitsWarper for each in processors)
        and by_type.keys() == {MaxLengthCriteria, EosTokenCriteria}
    )
    if not is_plain:
        raise NeedsTransformers("it does more than sample at a temperature")
    return Sampling(
        max_new_tokens=by_type[MaxLengthCriteria].max_length - prompt_length,
        temperature=math.prod(each.temperature for each in processors),
        end_tokens=tuple(by_type[EosTokenCriteria].eos_token_id.flatten().tolist()),
    )
