"""Qwen3.5's mixtures of experts: its token mixers, and routed experts beside one that all tokens share."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.mixture import MixtureBlock, SharedExpert
from trainready_runtime.models.families import llama, qwen3_5_text
from trainready_runtime.models.spec import Family, ModelSpec


def blocks(layer: Any, config: Any) -> list[Block]:
    mlp, top_k = layer.mlp, config.num_experts_per_tok
    mixture = MixtureBlock(
        qwen3_5_text.norm(layer.post_attention_layernorm, config),
        Router(mlp.gate, top_k),
        Experts(mlp.experts, top_k, config.hidden_act),
        shared=SharedExpert(llama.mlp(mlp.shared_expert, config.hidden_act), mlp.shared_expert_gate),
    )
    return [qwen3_5_text.token_mixing_block(layer, config), mixture]


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks, qwen3_5_text.norm)


TINY_TEXT = qwen3_5_text.TINY_TEXT | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
}
FAMILY = Family(
    title="Qwen3.5 (mixture of experts, text only)", describe=describe, tiny={"qwen3_5_moe_text": TINY_TEXT}
)
