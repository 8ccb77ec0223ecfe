"""SmolLM 3: Llama with no RoPE in every fourth layer."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.attention import DEFAULT_ROPE
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import llama, qwen2
from trainready_runtime.models.spec import TINY, Family, ModelSpec


def blocks(layer: Any, config: Any) -> list[Block]:
    module = layer.self_attn
    rope = DEFAULT_ROPE if module.use_rope else None
    return llama.blocks(layer, config, llama.attention(module, window=module.sliding_window, rope=rope))


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks)


FAMILY = Family(
    title="SmolLM 3",
    describe=describe,
    tiny={"smollm3": TINY | {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}},
    gguf=qwen2.Gguf("smollm3", interleaved_rope=True),
)
