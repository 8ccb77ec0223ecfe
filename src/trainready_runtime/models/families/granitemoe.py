"""Granite's mixtures of experts: Llama's attention, routed experts, and constant scales throughout."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.mixture import MixtureBlock
from trainready_runtime.models.families import granite, llama
from trainready_runtime.models.gguf import GgufMapping, Names, expert_names, write_experts
from trainready_runtime.models.spec import TINY, Family, ModelSpec

if TYPE_CHECKING:
    from gguf import GGUFWriter


def blocks(layer: Any, config: Any) -> list[Block]:
    mixture, top_k, scale = layer.block_sparse_moe, config.num_experts_per_tok, config.residual_multiplier
    return [
        MixerBlock(
            llama.norm(layer.input_layernorm, config), llama.attention(layer.self_attn), branch_scale=scale
        ),
        MixtureBlock(
            llama.norm(layer.post_attention_layernorm, config),
            Router(mixture.router, top_k),
            Experts(mixture.experts, top_k, config.hidden_act),
            branch_scale=scale,
        ),
    ]


def describe(model: Any) -> ModelSpec:
    return replace(
        llama.describe(model, blocks),
        embedding_scale=model.config.embedding_multiplier,
        logit_scale=1 / model.config.logits_scaling,
    )


class Gguf(granite.Gguf):
    names: ClassVar[Names] = {
        **GgufMapping.names,
        **expert_names("block_sparse_moe.experts"),
        "block_sparse_moe.router": "ffn_gate_inp",
    }

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        write_experts(writer, config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)


FAMILY = Family(
    title="Granite 3 (mixture of experts)",
    describe=describe,
    gguf=Gguf("granitemoe", interleaved_rope=True),
    tiny={
        "granitemoe": TINY
        | {
            "intermediate_size": 48,
            "num_local_experts": 5,
            "num_experts_per_tok": 3,
            "embedding_multiplier": 3.0,
            "attention_multiplier": 0.2,
            "residual_multiplier": 0.6,
            "logits_scaling": 2.0,
            "tie_word_embeddings": True,
        }
    },
)
