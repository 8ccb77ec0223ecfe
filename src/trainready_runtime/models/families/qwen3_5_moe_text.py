"""Qwen3.5's mixtures of experts: its token mixers, and routed experts beside one that all tokens share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.mixture import MixtureBlock, SharedExpert
from trainready_runtime.models.families import llama, qwen3_5_text, qwen3_vl
from trainready_runtime.models.gguf import Names, Transform, expert_names, squeezed, write_experts
from trainready_runtime.models.spec import Family, ModelSpec

if TYPE_CHECKING:
    from gguf import GGUFWriter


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
    return qwen3_vl.with_multimodal_rope(llama.describe(model, blocks, qwen3_5_text.norm))


class Gguf(qwen3_5_text.Gguf):
    names: ClassVar[Names] = {
        **qwen3_5_text.Gguf.names,
        **expert_names("mlp.experts"),
        "mlp.gate": "ffn_gate_inp",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
    }

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        write_experts(writer, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)
        writer.add_expert_shared_feed_forward_length(config.shared_expert_intermediate_size)

    def mlp_dim(self, config: Any) -> int:
        return int(config.shared_expert_intermediate_size)

    def transforms(self, config: Any, name: str) -> list[Transform]:
        return [squeezed(0)] if name == "mlp.shared_expert_gate.weight" else super().transforms(config, name)


TINY_TEXT = qwen3_5_text.TINY_TEXT | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
}
FAMILY = Family(
    title="Qwen3.5 (mixture of experts, text only)",
    describe=describe,
    tiny={"qwen3_5_moe_text": TINY_TEXT},
    gguf=Gguf("qwen35moe"),
)
