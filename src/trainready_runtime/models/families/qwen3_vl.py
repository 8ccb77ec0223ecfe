"""Qwen3-VL on text, where its decoder is Qwen 3's. The vision tower stays frozen and unused."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from trainready_runtime.models.blocks.attention import DEFAULT_ROPE
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import llama
from trainready_runtime.models.spec import TINY, Family, ModelSpec, Rope
from trainready_runtime.ops.context import RopeTables


class TextRope(Rope):
    """The rotary module takes a position in time, height and width. For text, all three are the same."""

    def tables(self, positions: Tensor, like: Tensor) -> dict[str, RopeTables]:
        return {DEFAULT_ROPE: self.module(like, positions.expand(3, 1, -1))}


def blocks(layer: Any, config: Any) -> list[Block]:
    module = layer.self_attn
    q_norm, k_norm = llama.norm(module.q_norm, config), llama.norm(module.k_norm, config)
    return llama.blocks(layer, config, llama.attention(module, q_norm=q_norm, k_norm=k_norm))


def describe(model: Any) -> ModelSpec:
    return replace(llama.describe(model, blocks), rope=TextRope(model.get_decoder().rotary_emb))


_TINY_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_TINY_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
FAMILY = Family(
    title="Qwen3-VL (dense)",
    describe=describe,
    tiny={"qwen3_vl": {"text_config": TINY | {"rope_parameters": _TINY_ROPE}, "vision_config": _TINY_VISION}},
)
