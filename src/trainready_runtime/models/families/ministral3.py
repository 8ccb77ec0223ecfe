"""Ministral 3's text model: Mistral with queries that grow at positions beyond the original context."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from trainready_runtime.models.blocks.attention import SelfAttention
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import llama
from trainready_runtime.models.spec import TINY, Family, ModelSpec
from trainready_runtime.ops.context import Context


class PositionScaledAttention(SelfAttention):
    def __init__(self, module: Any, config: Any) -> None:
        plain = llama.attention(module, window=config.sliding_window)
        super().__init__(plain.in_proj, plain.out_proj, plain.shape, plain.heads)
        self.beta = config.rope_parameters["llama_4_scaling_beta"]
        self.original_length = config.rope_parameters["original_max_position_embeddings"]

    def attend(self, context: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Most batches lie within the original context, where the factor is 1.
        if not context.batch or max(context.batch.lengths) > self.original_length:
            factors = 1 + self.beta * torch.log1p((context.positions // self.original_length).float())
            q = q * factors.to(q.dtype)[:, None, None]
        return super().attend(context, q, k, v)


def blocks(layer: Any, config: Any) -> list[Block]:
    return llama.blocks(layer, config, PositionScaledAttention(layer.self_attn, config))


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks)


TINY_TEXT = TINY | {
    "max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 32.0,
        "original_max_position_embeddings": 8,
        "llama_4_scaling_beta": 0.5,
    },
}
FAMILY = Family(
    title="Ministral 3 without its vision tower", describe=describe, tiny={"ministral3": TINY_TEXT}
)
