"""Qwen 3's mixtures of experts: Qwen 3's attention, and routed experts in place of all or some MLPs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.mixture import MixtureBlock
from trainready_runtime.models.families import llama, qwen3
from trainready_runtime.models.gguf import GgufMapping, Names, expert_names, write_experts
from trainready_runtime.models.spec import TINY, Family, ModelSpec

if TYPE_CHECKING:
    from gguf import GGUFWriter


def blocks(layer: Any, config: Any) -> list[Block]:
    if not hasattr(layer.mlp, "experts"):
        return qwen3.blocks(layer, config)
    top_k = config.num_experts_per_tok
    return [
        MixerBlock(llama.norm(layer.input_layernorm, config), qwen3.attention(layer.self_attn, config)),
        MixtureBlock(
            llama.norm(layer.post_attention_layernorm, config),
            Router(layer.mlp.gate, top_k, normalize=config.norm_topk_prob),
            Experts(layer.mlp.experts, top_k, config.hidden_act),
        ),
    ]


def describe(model: Any) -> ModelSpec:
    return llama.describe(model, blocks)


class Gguf(GgufMapping):
    names: ClassVar[Names] = {**GgufMapping.names, **expert_names("mlp.experts"), "mlp.gate": "ffn_gate_inp"}

    def why_unsupported(self, config: Any) -> str | None:
        if config.mlp_only_layers or config.decoder_sparse_step != 1:
            return "some of its layers have no experts"
        if not config.norm_topk_prob:
            return "its router does not normalise the scores of the chosen experts"
        return super().why_unsupported(config)

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        write_experts(writer, config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size)

    def ignored_window(self, config: Any) -> int | None:
        window: int | None = config.sliding_window
        return window


_TINY = TINY | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}

FAMILY = Family(
    title="Qwen 3 (mixture of experts)",
    describe=describe,
    gguf=Gguf("qwen3moe"),
    tiny={
        "qwen3_moe": _TINY | {"norm_topk_prob": True},
        "qwen3_moe with a dense layer and idle experts": _TINY | {"mlp_only_layers": [1], "num_experts": 40},
    },
)
