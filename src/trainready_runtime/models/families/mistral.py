"""Mistral: Llama with one sliding window for all layers."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import llama
from trainready_runtime.models.gguf import GgufMapping
from trainready_runtime.models.spec import TINY, Family, ModelSpec


def blocks(layer: Any, config: Any) -> list[Block]:
    return llama.blocks(layer, config, llama.attention(layer.self_attn, window=config.sliding_window))


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks)


class Gguf(GgufMapping):
    def ignored_window(self, config: Any) -> int | None:
        window: int | None = config.sliding_window
        return window


FAMILY = Family(
    title="Mistral 7B, Mistral Nemo",
    describe=describe,
    tiny={"mistral": TINY | {"sliding_window": 6}},
    gguf=Gguf("llama", interleaved_rope=True),
)
