"""Qwen 2: Llama with biases on q, k and v, and optionally a sliding window in some layers."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import llama
from trainready_runtime.models.gguf import GgufMapping
from trainready_runtime.models.spec import TINY, Family, ModelSpec


def blocks(layer: Any, config: Any) -> list[Block]:
    module = layer.self_attn
    return llama.blocks(layer, config, llama.attention(module, window=module.sliding_window))


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks)


class Gguf(GgufMapping):
    def ignored_window(self, config: Any) -> int | None:
        return config.sliding_window if "sliding_attention" in config.layer_types else None


_WINDOWS = {
    "use_sliding_window": True,
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FAMILY = Family(
    title="Qwen 2 and 2.5", describe=describe, tiny={"qwen2": TINY | _WINDOWS}, gguf=Gguf("qwen2")
)
