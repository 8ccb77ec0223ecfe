"""Qwen 3: Qwen 2 with a norm on each head of q and k."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.mixer import Mixer
from trainready_runtime.models.families import llama, qwen2
from trainready_runtime.models.spec import TINY, Family, ModelSpec


def attention(module: Any, config: Any) -> Mixer:
    q_norm, k_norm = llama.norm(module.q_norm, config), llama.norm(module.k_norm, config)
    return llama.attention(module, window=module.sliding_window, q_norm=q_norm, k_norm=k_norm)


def blocks(layer: Any, config: Any) -> list[Block]:
    return llama.blocks(layer, config, attention(layer.self_attn, config))


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks)


FAMILY = Family(title="Qwen 3 (dense)", describe=describe, tiny={"qwen3": TINY}, gguf=qwen2.Gguf("qwen3"))
