"""Granite: Llama with multipliers on the embeddings, attention scores, residual branches and logits."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.families import llama
from trainready_runtime.models.gguf import GgufMapping
from trainready_runtime.models.spec import TINY, Family, ModelSpec

if TYPE_CHECKING:
    from gguf import GGUFWriter


def blocks(layer: Any, config: Any) -> list[Block]:
    attention = llama.attention(layer.self_attn)  # its `scaling` is `config.attention_multiplier`
    mlp = llama.mlp(layer.mlp, config.hidden_act)
    scale = config.residual_multiplier
    return [
        MixerBlock(llama.norm(layer.input_layernorm, config), attention, branch_scale=scale),
        MixerBlock(llama.norm(layer.post_attention_layernorm, config), mlp, branch_scale=scale),
    ]


def describe(model: Any) -> ModelSpec:
    return replace(
        llama.describe(model, blocks),
        embedding_scale=model.config.embedding_multiplier,
        logit_scale=1 / model.config.logits_scaling,
    )


class Gguf(GgufMapping):
    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 2.0,
}

FAMILY = Family(
    title="Granite 3 (dense)",
    describe=describe,
    gguf=Gguf("granite", interleaved_rope=True),
    tiny={"granite": TINY | _MULTIPLIERS | {"tie_word_embeddings": True}},
)
