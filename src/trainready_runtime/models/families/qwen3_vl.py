"""Qwen3-VL on text, where its decoder is Qwen 3's. The vision tower stays frozen and unused."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from trainready_runtime.models.blocks.attention import DEFAULT_ROPE
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import llama
from trainready_runtime.models.gguf import GgufMapping, write_mrope
from trainready_runtime.models.spec import TINY, Family, ModelSpec, Rope
from trainready_runtime.ops.context import RopeTables

if TYPE_CHECKING:
    from gguf import GGUFWriter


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


class Gguf(GgufMapping):
    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        write_mrope(writer, config.rope_parameters, self.rope_dim(config))

    def write_tower_settings(self, writer: GGUFWriter, whole_config: Any) -> None:
        writer.add_num_deepstack_layers(len(whole_config.vision_config.deepstack_visual_indexes))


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
    gguf=Gguf("qwen3vl"),
)
