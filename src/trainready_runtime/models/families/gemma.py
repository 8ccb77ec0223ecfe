"""Gemma 1: Llama with norms that scale by `1 + weight`. Its embedding module scales its own output."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.parts import Norm
from trainready_runtime.models.families import llama
from trainready_runtime.models.gguf import GgufMapping, Transform, shifted
from trainready_runtime.models.spec import TINY, Family, ModelSpec


def norm(module: Any, config: Any) -> Norm:
    return Norm(module, config.rms_norm_eps, offset=1)


def blocks(layer: Any, config: Any) -> list[Block]:
    return [
        MixerBlock(norm(layer.input_layernorm, config), llama.attention(layer.self_attn)),
        MixerBlock(norm(layer.post_attention_layernorm, config), llama.mlp(layer.mlp, config.hidden_act)),
    ]


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks, norm)


class Gguf(GgufMapping):
    needs_tied_head = True

    def transforms(self, config: Any, name: str) -> list[Transform]:
        return [shifted(1)] if name.endswith("norm.weight") else []  # llama.cpp stores `1 + weight`


FAMILY = Family(
    title="Gemma 1",
    describe=describe,
    tiny={"gemma": TINY | {"hidden_act": "gelu"}},
    gguf=Gguf("gemma"),
)
