"""Qwen3.5: three layers of Gated DeltaNet to each of gated attention. Its norms scale by `1 + weight`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch

from trainready_runtime.models import gguf
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.delta_net import DeltaShape, GatedDeltaNet
from trainready_runtime.models.blocks.gated_attention import GatedAttention
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.parts import Norm, Unsupported, Weight
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.families import llama, qwen3_vl
from trainready_runtime.models.spec import TINY, Family, ModelSpec
from trainready_runtime.ops.attention import Heads, HeadShape

if TYPE_CHECKING:
    from gguf import GGUFWriter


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
    return qwen3_vl.with_multimodal_rope(llama.describe(model, blocks, norm))


class Gguf(gguf.GgufMapping):
    names: ClassVar[gguf.Names] = {
        **gguf.GgufMapping.names,
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    rope_types = ("default", "yarn")

    def why_unsupported(self, config: Any) -> str | None:
        if not gguf.layer_period(config.layer_types):
            return "its attention layers are not evenly spaced"
        if config.linear_key_head_dim != config.linear_value_head_dim:
            return "its Gated DeltaNet has keys and values of different sizes"
        return super().why_unsupported(config)

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        gguf.write_mrope(writer, config.rope_parameters, self.rope_dim(config))
        period = gguf.layer_period(config.layer_types)
        assert period
        writer.add_full_attention_interval(period)
        # llama.cpp keeps these sizes under the names of Mamba's.
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)

    def rope_dim(self, config: Any) -> int:
        return int(config.head_dim * config.rope_parameters["partial_rotary_factor"])

    def transforms(self, config: Any, name: str) -> list[gguf.Transform]:
        if name.startswith("linear_attn."):
            return self.delta_net_transforms(config).get(name.split(".")[1], [])
        return [gguf.shifted(1)] if name.endswith("norm.weight") else []

    def delta_net_transforms(self, config: Any) -> dict[str, list[gguf.Transform]]:
        """Reorders the value heads, in every weight that has them.

        With n key heads, llama.cpp gives value head i the key head i % n. In transformers, the value heads
        that share a key head are neighbours.
        """
        key_heads, dim = config.linear_num_key_heads, config.linear_value_head_dim
        heads = torch.arange(config.linear_num_value_heads).view(key_heads, -1).T.flatten()
        values = (heads[:, None] * dim + torch.arange(dim)).flatten()
        before_values = 2 * key_heads * config.linear_key_head_dim  # the queries and the keys
        qkv = torch.cat([torch.arange(before_values), before_values + values])
        decay_rate = gguf.Transform(lambda log: -log.exp(), lambda rate: (-rate).log())
        return {
            "in_proj_qkv": [gguf.reordered_rows(qkv)],
            "conv1d": [gguf.squeezed(1), gguf.reordered_rows(qkv)],
            "in_proj_z": [gguf.reordered_rows(values)],
            "in_proj_a": [gguf.reordered_rows(heads)],
            "in_proj_b": [gguf.reordered_rows(heads)],
            "dt_bias": [gguf.reordered_rows(heads)],
            "A_log": [gguf.reordered_rows(heads), decay_rate],
            "out_proj": [gguf.reordered_columns(values)],
        }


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
FAMILY = Family(
    title="Qwen3.5 (dense, text only)",
    describe=describe,
    tiny={"qwen3_5_text": TINY_TEXT},
    gguf=Gguf("qwen35"),
)
