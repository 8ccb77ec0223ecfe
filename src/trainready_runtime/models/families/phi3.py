"""Phi-3 and Phi-4: Llama with fused projections, and in some models partial RoPE or LongRoPE."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trainready_runtime.models.blocks.attention import SelfAttention
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.mlp import GatedMlp
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.families import llama
from trainready_runtime.models.gguf import GgufMapping, Names
from trainready_runtime.models.spec import TINY, Family, ModelSpec
from trainready_runtime.ops.attention import Heads, HeadShape

if TYPE_CHECKING:
    from gguf import GGUFWriter


def blocks(layer: Any, config: Any) -> list[Block]:
    module = layer.self_attn
    attention = SelfAttention(
        Projection(module.qkv_proj),
        Projection(module.o_proj),
        HeadShape(config.num_attention_heads, config.num_key_value_heads, module.head_dim),
        Heads(module.layer_idx, module.scaling, config.sliding_window),
    )
    mlp = GatedMlp(Projection(layer.mlp.gate_up_proj), Projection(layer.mlp.down_proj), config.hidden_act)
    return [
        MixerBlock(llama.norm(layer.input_layernorm, config), attention),
        MixerBlock(llama.norm(layer.post_attention_layernorm, config), mlp),
    ]


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks)


class Gguf(GgufMapping):
    names: ClassVar[Names] = {
        **GgufMapping.names,
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }
    rope_types = ("default", "longrope")

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        writer.add_sliding_window(config.sliding_window or 0)  # older builds of llama.cpp require the key
        if config.rope_parameters["rope_type"] == "longrope":
            _, attention_factor = ROPE_INIT_FUNCTIONS["longrope"](config)
            writer.add_rope_scaling_attn_factors(attention_factor)

    def extra_tensors(self, config: Any) -> dict[str, Tensor]:
        rope = config.rope_parameters
        if rope["rope_type"] != "longrope":
            return {}
        return {
            "rope_factors_short.weight": torch.tensor(rope["short_factor"]),
            "rope_factors_long.weight": torch.tensor(rope["long_factor"]),
        }

    def rope_dim(self, config: Any) -> int:
        return int(self.head_dim(config) * config.rope_parameters.get("partial_rotary_factor", 1.0))

    def ignored_window(self, config: Any) -> int | None:
        window: int | None = config.sliding_window
        return window


_TINY = TINY | {"head_dim": 16}  # this configuration assumes that the heads fill the hidden size
_LONG_ROPE = {
    "original_max_position_embeddings": 19,  # one of the tests' examples is longer, and the others shorter
    "max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [2.0, 3.0, 4.0, 5.0],
    },
}
FAMILY = Family(
    title="Phi-3, Phi-3.5-mini, Phi-4 and Phi-4-mini",
    describe=describe,
    tiny={"phi3": _TINY | {"sliding_window": 6}, "phi3 with longrope": _TINY | _LONG_ROPE},
    gguf=Gguf("phi3"),
)
