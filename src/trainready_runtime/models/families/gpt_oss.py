"""gpt-oss: attention with sinks and alternating windows, and routed experts with biases and a clamped GLU."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from trainready_kernels.experts import ClampedGlu
from trainready_runtime.models import gguf
from trainready_runtime.models.blocks.attention import SelfAttention
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.mixture import MixtureBlock
from trainready_runtime.models.blocks.parts import Weight
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.families import llama
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.spec import TINY, Family, ModelSpec, Rope
from trainready_runtime.ops.attention import Heads, HeadShape
from trainready_runtime.ops.context import RopeTables

if TYPE_CHECKING:
    from gguf import GGUFWriter


class HalfRope(Rope):
    """gpt-oss's rotary module gives each angle once, where others repeat it for both halves of a head."""

    def tables(self, positions: Tensor, like: Tensor) -> dict[str, RopeTables]:
        halves = super().tables(positions, like)
        return {kind: (cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)) for kind, (cos, sin) in halves.items()}


def attention(module: Any, config: Any) -> SelfAttention:
    return SelfAttention(
        Projection(module.q_proj, module.k_proj, module.v_proj),
        Projection(module.o_proj),
        HeadShape(config.num_attention_heads, config.num_key_value_heads, module.head_dim),
        Heads(module.layer_idx, module.scaling, module.sliding_window),
        sinks=Weight(module, "sinks"),
    )


def blocks(layer: Any, config: Any) -> list[Block]:
    top_k, experts = config.num_experts_per_tok, layer.mlp.experts
    inner = experts.get_base_layer() if hasattr(experts, "get_base_layer") else experts
    glu, mxfp4 = ClampedGlu(inner.alpha, inner.limit), stored_quantization(config) == "mxfp4"
    return [
        MixerBlock(llama.norm(layer.input_layernorm, config), attention(layer.self_attn, config)),
        MixtureBlock(
            llama.norm(layer.post_attention_layernorm, config),
            Router(layer.mlp.router, top_k),
            Experts(experts, top_k, glu, mxfp4=mxfp4),
        ),
    ]


def describe(model: Any) -> ModelSpec:
    return replace(llama.describe(model, blocks), rope=HalfRope(model.get_decoder().rotary_emb))


class Gguf(gguf.GgufMapping):
    names: ClassVar[gguf.Names] = {
        **gguf.GgufMapping.names,
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": gguf.GateAndUp("weight", interleaved=True),
        "mlp.experts.gate_up_proj_bias": gguf.GateAndUp("bias", interleaved=True),
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }
    rope_types = ("default", "yarn")
    glu_limit = 7.0  # llama.cpp has no setting for it

    def why_unsupported(self, config: Any) -> str | None:
        if not gguf.layer_period(config.layer_types):
            return "its sliding windows are not evenly spaced"
        if getattr(config, "swiglu_limit", self.glu_limit) != self.glu_limit:
            return f"its experts clamp at {config.swiglu_limit}"
        return super().why_unsupported(config)

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        gguf.write_experts(
            writer, config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        )
        period = gguf.layer_period(config.layer_types)
        assert period
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(period)

    def transforms(self, config: Any, name: str) -> list[gguf.Transform]:
        return [gguf.TRANSPOSED] if name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj") else []


FAMILY = Family(
    title="gpt-oss",
    describe=describe,
    gguf=Gguf("gpt-oss"),
    tiny={
        "gpt_oss": TINY
        | {
            "intermediate_size": 32,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "sliding_window": 4,
            "swiglu_limit": 1.5,
        }
    },
)
