"""Gemma 2: Gemma with a norm after each mixer, alternating sliding windows, and capped scores and logits."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.mixer import Mixer, MixerBlock
from trainready_runtime.models.families import gemma, llama
from trainready_runtime.models.gguf import Names, Transform, scaled
from trainready_runtime.models.spec import TINY, Family, ModelSpec

if TYPE_CHECKING:
    from gguf import GGUFWriter


def blocks_around(attention: Mixer, layer: Any, config: Any) -> list[Block]:
    """Describes a decoder layer with four norms, given its attention."""
    return [
        MixerBlock(
            gemma.norm(layer.input_layernorm, config),
            attention,
            post_norm=gemma.norm(layer.post_attention_layernorm, config),
        ),
        MixerBlock(
            gemma.norm(layer.pre_feedforward_layernorm, config),
            llama.mlp(layer.mlp, config.hidden_activation),
            post_norm=gemma.norm(layer.post_feedforward_layernorm, config),
        ),
    ]


def blocks(layer: Any, config: Any) -> list[Block]:
    module = layer.self_attn
    attention = llama.attention(module, window=module.sliding_window, softcap=module.attn_logit_softcapping)
    return blocks_around(attention, layer, config)


def describe(model: Any) -> ModelSpec:
    spec = llama.describe(model, blocks, gemma.norm)
    return replace(spec, logit_softcap=model.config.final_logit_softcapping)


class Gguf(gemma.Gguf):
    names: ClassVar[Names] = {
        **gemma.Gguf.names,
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    layers_of_27b = 46
    last_query_weight = "self_attn.q_proj.weight"  # the last weight that the queries pass through
    caps_scores = True

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        first_full = [*config.layer_types, "full_attention"].index("full_attention")
        if first_full:
            writer.add_sliding_window(config.sliding_window)
            writer.add_sliding_window_pattern(first_full + 1)
        if self.caps_scores and config.attn_logit_softcapping:
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
        if config.final_logit_softcapping:
            writer.add_final_logit_softcapping(config.final_logit_softcapping)

    def transforms(self, config: Any, name: str) -> list[Transform]:
        transforms = super().transforms(config, name)
        if name == self.last_query_weight:
            transforms.append(scaled(self.query_factor(config)))
        return transforms

    def query_factor(self, config: Any) -> float:
        """Corrects the attention scale, which llama.cpp infers from the depth. It is 1 in Google's models."""
        inferred = self.head_dim(config)
        if config.num_hidden_layers == self.layers_of_27b:
            inferred = config.hidden_size // config.num_attention_heads
        return math.sqrt(inferred / config.query_pre_attn_scalar)


_CAPS = {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0}
FAMILY = Family(
    title="Gemma 2",
    describe=describe,
    tiny={"gemma2": TINY | _CAPS | {"sliding_window": 6}},
    gguf=Gguf("gemma2"),
)
