"""Qwen3.5: three layers of Gated DeltaNet to each of gated attention. Its norms scale by `1 + weight`."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.delta_net import DeltaShape, GatedDeltaNet
from trainready_runtime.models.blocks.gated_attention import GatedAttention
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.parts import Norm, Unsupported, Weight
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.families import llama
from trainready_runtime.models.spec import TINY, Family, ModelSpec
from trainready_runtime.ops.attention import Heads, HeadShape


def norm(module: Any, config: Any) -> Norm:
    return Norm(module, config.rms_norm_eps, offset=1)


def delta_net(module: Any, config: Any) -> GatedDeltaNet:
    if config.hidden_act != "silu":
        raise Unsupported(f"we have no kernel for a convolution followed by `{config.hidden_act}`")
    shape = DeltaShape(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        taps=config.linear_conv_kernel_dim,
    )
    return GatedDeltaNet(
        Projection(module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a),
        Projection(module.out_proj),
        shape,
        conv=Weight(module.conv1d),
        log_decay_rate=Weight(module, "A_log"),
        decay_bias=Weight(module, "dt_bias"),
        norm=llama.norm(module.norm, config),  # the one norm that scales by its weight alone
    )


def attention(module: Any, config: Any) -> GatedAttention:
    return GatedAttention(
        Projection(module.q_proj, module.k_proj, module.v_proj),
        Projection(module.o_proj),
        HeadShape(config.num_attention_heads, config.num_key_value_heads, module.head_dim),
        Heads(module.layer_idx, module.scaling),
        q_norm=norm(module.q_norm, config),
        k_norm=norm(module.k_norm, config),
    )


def token_mixing_block(layer: Any, config: Any) -> Block:
    """Describes the first half of a layer, which the mixtures of experts share."""
    if hasattr(layer, "linear_attn"):
        return MixerBlock(norm(layer.input_layernorm, config), delta_net(layer.linear_attn, config))
    return MixerBlock(norm(layer.input_layernorm, config), attention(layer.self_attn, config))


def blocks(layer: Any, config: Any) -> list[Block]:
    return [
        token_mixing_block(layer, config),
        MixerBlock(norm(layer.post_attention_layernorm, config), llama.mlp(layer.mlp, config.hidden_act)),
    ]


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks, norm)


TINY_TEXT = TINY | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
FAMILY = Family(title="Qwen3.5 (dense, text only)", describe=describe, tiny={"qwen3_5_text": TINY_TEXT})
