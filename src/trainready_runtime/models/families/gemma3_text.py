"""Gemma 3's text model: Gemma 2 with norms on q and k, and separate RoPE for the sliding layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.families import gemma, gemma2, llama
from trainready_runtime.models.spec import TINY, Family, ModelSpec, Rope

if TYPE_CHECKING:
    from gguf import GGUFWriter


def blocks(layer: Any, config: Any) -> list[Block]:
    module = layer.self_attn
    attention = llama.attention(
        module,
        window=module.sliding_window,
        rope=module.layer_type,
        q_norm=gemma.norm(module.q_norm, config),
        k_norm=gemma.norm(module.k_norm, config),
    )
    return gemma2.blocks_around(attention, layer, config)


def describe(model: Any) -> ModelSpec:
    decoder = model.get_decoder()
    return replace(
        llama.describe(model, blocks, gemma.norm),
        rope=Rope(decoder.rotary_emb, kinds=sorted(set(decoder.config.layer_types))),
        logit_softcap=decoder.config.final_logit_softcapping,
    )


class Gguf(gemma2.Gguf):
    needs_tied_head = False
    layers_of_27b = 62
    last_query_weight = "self_attn.q_norm.weight"
    caps_scores = False

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        if sliding := config.rope_parameters.get("sliding_attention"):
            writer.add_rope_freq_base_swa(sliding["rope_theta"])

    def rope_parameters(self, config: Any) -> Mapping[str, Any]:
        return dict(config.rope_parameters["full_attention"])


TINY_TEXT = TINY | {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FAMILY = Family(
    title="Gemma 3 (270M and 1B)",
    describe=describe,
    tiny={"gemma3_text": TINY_TEXT | {"query_pre_attn_scalar": 5}},
    gguf=Gguf("gemma3"),
)
