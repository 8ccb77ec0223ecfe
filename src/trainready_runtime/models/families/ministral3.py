"""Ministral 3's text model: Mistral with queries that grow at positions beyond the original context."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainready_runtime.models.blocks.attention import SelfAttention
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import llama, mistral
from trainready_runtime.models.spec import TINY, Family, ModelSpec
from trainready_runtime.ops.context import Context

if TYPE_CHECKING:
    from gguf import GGUFWriter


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


class Gguf(mistral.Gguf):
    rope_types = ("yarn",)

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        rope = config.rope_parameters
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or 32.0)
        writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or 1.0)
        if rope.get("mscale") and rope.get("mscale_all_dim"):  # together they cancel YaRN's attention factor
            writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])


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
    title="Ministral 3 without its vision tower",
    describe=describe,
    tiny={"ministral3": TINY_TEXT},
    gguf=Gguf("mistral3", interleaved_rope=True),
)
