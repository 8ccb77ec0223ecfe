"""Gemma 4's text model.

Every size has a norm on v, a scalar on each layer's output, and larger heads in the layers without a window.
E2B and E4B add per-layer embeddings, and their last layers reuse earlier keys and values. The larger models
derive k and v from one projection, and 26B-A4B has routed experts beside each MLP.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from trainready_kernels import HeadNorm
from trainready_runtime.models.blocks.attention import SelfAttention
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.head_norms import HeadSource, normalized_heads
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.mixture import SharedExpert
from trainready_runtime.models.blocks.parts import Unsupported, Weight
from trainready_runtime.models.blocks.per_layer import HostEmbedding, PerLayerGate, PerLayerInputs
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.families import gemma2, llama
from trainready_runtime.models.gguf import GgufMapping, Names, expert_names, write_experts
from trainready_runtime.models.spec import TINY, Family, ModelSpec, Rope
from trainready_runtime.ops.attention import Heads, HeadShape
from trainready_runtime.ops.context import Context

if TYPE_CHECKING:
    from gguf import GGUFWriter


def kv_owners(config: Any) -> list[int]:
    """Returns, for each layer, the layer whose keys and values it attends to."""
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    last_of_kind = {kind: layer for layer, kind in enumerate(config.layer_types[:first_sharing])}
    if last_of_kind.keys() != set(config.layer_types):
        raise Unsupported("it reads the keys and values of another model")
    return [
        layer if layer < first_sharing else last_of_kind[kind]
        for layer, kind in enumerate(config.layer_types)
    ]


class Attention(SelfAttention):
    """`in_proj` gives q, k and v, or q and one source of both k and v, or q alone where they are shared."""

    def __init__(self, module: Any, config: Any) -> None:
        if not module.is_causal:
            raise Unsupported("its attention is not causal")
        owners = kv_owners(config)
        owner, query_heads = owners[module.layer_idx], config.num_attention_heads
        linears = [getattr(module, name, None) for name in ("q_proj", "k_proj", "v_proj")]
        super().__init__(
            Projection(*(linear for linear in linears if linear is not None)),
            Projection(module.o_proj),
            HeadShape(query_heads, query_heads // module.num_key_value_groups, module.head_dim),
            Heads(owner, module.scaling, module.sliding_window),
            rope=module.layer_type,
            q_norm=llama.norm(module.q_norm, config),
            k_norm=llama.norm(module.k_norm, config) if owner == module.layer_idx else None,
        )
        self.dims, self.eps = self.in_proj.dims, config.rms_norm_eps
        names = [f"keys of layer {owner}", f"values of layer {owner}"]
        if owner != module.layer_idx:
            self.consumes = names
        elif owners.count(owner) > 1:
            self.produces = names

    def cost(self, sizing: Sizing) -> Cost:
        cost, queries = super().cost(sizing), sizing.itemsize * self.dims[0]
        kv = sizing.itemsize * 2 * self.shape.kv_heads * self.shape.dim
        normalized = queries if self.consumes else queries + kv
        return replace(
            cost,
            saved_bytes=cost.saved_bytes - sizing.itemsize * self.in_proj.outputs + normalized,
            resident_bytes=2 * kv if self.produces else 0,  # with their gradients
            cache_bytes=0 if self.consumes else cost.cache_bytes,
        )

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        assert self.q_norm
        q, *sources = map(self.split_heads, projected)
        q = self.q_norm(q, context)
        if not self.k_norm:
            q, _ = self.rotate(context, q, q[:, :1])
            return self._attend_shared(context, q)
        q, k = self.rotate(context, q, self.k_norm(sources[0], context))
        v = context.operations.rms_norm(sources[-1], q.new_ones(self.shape.dim), self.eps)
        return self._attend_shared(context, q, k, v)

    def mix_projected(self, context: Context, anchor: Tensor, projected: Tensor) -> Tensor:
        assert self.q_norm and self.rope
        dim, tables, columns = self.shape.dim, context.rope[self.rope], self.columns
        sources = [HeadSource(columns[0], HeadNorm(dim, self.eps, self.q_norm.weight, tables))]
        if self.k_norm:
            sources.append(HeadSource(columns[1], HeadNorm(dim, self.eps, self.k_norm.weight, tables)))
            sources.append(HeadSource(columns[-1], HeadNorm(dim, self.eps)))
        heads = normalized_heads(anchor, projected, sources, context.operations.passes)
        return self._attend_shared(context, *map(self.split_heads, heads))

    def _attend_shared(self, context: Context, q: Tensor, *kv: Tensor) -> Tensor:
        """Attends to the given k and v, or else to those of the layer that shares its own."""
        if self.produces:
            context.side.update(zip(self.produces, kv, strict=True))
        k, v = kv or (context.side[name] for name in self.consumes)
        return self.attend(context, q, k, v)


class MlpWithExperts(Block):
    """The MLP and the routed experts, side by side. Each has its own norms, and their sum has one more."""

    def __init__(self, layer: Any, config: Any, output_scale: float | Tensor) -> None:
        self.mlp = SharedExpert(llama.mlp(layer.mlp, config.hidden_activation))
        self.router = Router(layer.router.proj, config.top_k_experts)
        self.experts = Experts(layer.experts, config.top_k_experts, config.hidden_activation)
        self.router_scale = Weight(layer.router, "scale")
        self.expert_scales = Weight(layer.router, "per_expert_scale")
        self.before_mlp = llama.norm(layer.pre_feedforward_layernorm, config)
        self.after_mlp = llama.norm(layer.post_feedforward_layernorm_1, config)
        self.before_experts = llama.norm(layer.pre_feedforward_layernorm_2, config)
        self.after_experts = llama.norm(layer.post_feedforward_layernorm_2, config)
        self.after_sum = llama.norm(layer.post_feedforward_layernorm, config)
        norms = self.before_mlp, self.after_mlp, self.before_experts, self.after_experts, self.after_sum
        self.parts = [
            *self.mlp.parts,
            self.router,
            self.experts,
            self.router_scale,
            self.expert_scales,
            *norms,
        ]
        self.dim, self.eps, self._output_scale = config.hidden_size, config.rms_norm_eps, output_scale

    @cached_property
    def output_scale(self) -> float:
        """Reads the scale only when it is needed, since a buffer has no value on the meta device."""
        return float(self._output_scale)

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        return self.experts.capturable

    def cost(self, sizing: Sizing) -> Cost:
        hidden = sizing.itemsize * self.dim
        # It saves the inputs of the MLP and of the last three norms.
        own = Cost(input_bytes=hidden, saved_bytes=4 * hidden, working_bytes=3 * hidden)
        return own + self.mlp.cost(sizing) + self.router.cost(sizing) + self.experts.cost(sizing)

    def compute(self, hidden: Tensor, context: Context) -> Tensor:
        router_weight = self.router_scale.tensor.float() * self.dim**-0.5
        chosen, scores = self.router(context.operations.rms_norm(hidden, router_weight, self.eps))
        scores = scores * self.expert_scales.tensor[chosen]
        routed = self.experts(self.before_experts(hidden, context), chosen, scores, context)
        dense = self.mlp(self.before_mlp(hidden, context), context)
        branch = self.after_mlp(dense, context) + self.after_experts(routed, context)
        return torch.add(hidden, self.after_sum(branch, context)).mul_(self.output_scale)


def blocks(layer: Any, config: Any) -> list[Block]:
    attention = MixerBlock(
        llama.norm(layer.input_layernorm, config),
        Attention(layer.self_attn, config),
        post_norm=llama.norm(layer.post_attention_layernorm, config),
    )
    if not _has_per_layer_inputs(config):
        return [attention, _feed_forward(layer, config, layer.layer_scalar)]
    projections = Projection(layer.per_layer_input_gate), Projection(layer.per_layer_projection)
    per_layer = MixerBlock(
        None,
        PerLayerGate(*projections, config.hidden_activation, layer.layer_idx),
        post_norm=llama.norm(layer.post_per_layer_input_norm, config),
        output_scale=layer.layer_scalar,
    )
    return [attention, _feed_forward(layer, config, 1.0), per_layer]


def _feed_forward(layer: Any, config: Any, output_scale: float | Tensor) -> Block:
    if getattr(config, "enable_moe_block", False):
        return MlpWithExperts(layer, config, output_scale)
    return MixerBlock(
        llama.norm(layer.pre_feedforward_layernorm, config),
        llama.mlp(layer.mlp, config.hidden_activation),
        post_norm=llama.norm(layer.post_feedforward_layernorm, config),
        output_scale=output_scale,
    )


def _has_per_layer_inputs(config: Any) -> bool:
    return bool(getattr(config, "hidden_size_per_layer_input", 0))


def _per_layer_inputs(decoder: Any) -> PerLayerInputs:
    config = decoder.config
    norm = llama.norm(decoder.per_layer_projection_norm, config)
    norm.eps /= decoder.per_layer_model_projection_scale**2  # the same as scaling the norm's input
    return PerLayerInputs(
        HostEmbedding(decoder.embed_tokens_per_layer),
        Projection(decoder.per_layer_model_projection),
        norm,
        layers=config.num_hidden_layers,
        table_scale=decoder.embed_tokens_per_layer.scalar_embed_scale,
        scale=decoder.per_layer_input_scale,
    )


def describe(model: Any) -> ModelSpec:
    decoder = model.get_decoder()
    config = decoder.config
    return replace(
        llama.describe(model, blocks),
        rope=Rope(decoder.rotary_emb, kinds=sorted(set(config.layer_types))),
        side_inputs=_per_layer_inputs(decoder) if _has_per_layer_inputs(config) else None,
        logit_softcap=config.final_logit_softcapping,
    )


class Gguf(GgufMapping):
    """The base class's settings describe the layers without a window. The sliding ones have their own."""

    names: ClassVar[Names] = {
        **gemma2.Gguf.names,
        "layer_scalar": "layer_output_scale.weight",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        **expert_names("experts"),
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    }
    rope_types = ("proportional",)
    ignores_adapter_on = ("per_layer_model_projection.weight", "embed_tokens_per_layer.weight")
    sentencepiece_kind = "gemma4"
    visible_tokens = (
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    )

    def write_settings(self, writer: GGUFWriter, config: Any) -> None:
        super().write_settings(writer, config)
        sliding_dim = self.head_dim(config, "sliding_attention")
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
        writer.add_key_length_swa(sliding_dim)
        writer.add_value_length_swa(sliding_dim)
        writer.add_rope_dimension_count_swa(sliding_dim)
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        writer.add_shared_kv_layers(config.num_kv_shared_layers)
        writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0) or 0)
        writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)
        if getattr(config, "enable_moe_block", False):
            write_experts(writer, config.num_experts, config.top_k_experts, config.moe_intermediate_size)

    def extra_tensors(self, config: Any) -> dict[str, Tensor]:
        """Stops the dimensions that RoPE leaves alone: llama.cpp divides each frequency by a factor."""
        factors = torch.ones(self.head_dim(config) // 2)
        factors[int(len(factors) * self.rope_parameters(config)["partial_rotary_factor"]) :] = 1e30
        return {"rope_freqs.weight": factors}

    def rope_parameters(self, config: Any) -> Mapping[str, Any]:
        return dict(config.rope_parameters["full_attention"])

    def head_dim(self, config: Any, layer_type: str = "full_attention") -> int:
        return int(config.per_layer_config[config.layer_types.index(layer_type)].head_dim)

    def kv_heads(self, config: Any) -> list[int]:
        return [layer.num_key_value_heads for layer in config.per_layer_config]

    def mlp_dim(self, config: Any) -> list[int]:
        """The layers that reuse keys and values may have an MLP of twice the size."""
        sharing, dim = config.num_kv_shared_layers, config.intermediate_size
        sharing_dim = 2 * dim if config.use_double_wide_mlp else dim
        return [dim] * (config.num_hidden_layers - sharing) + [sharing_dim] * sharing


_TINY = TINY | {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "global_head_dim": 16,
    "final_logit_softcapping": 2.0,
}
TINY_DENSE = _TINY | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
TINY_PER_LAYER = _TINY | {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", *["full_attention"] * 2],
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 1024,
}
_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
TINY_EXPERTS = TINY_DENSE | _EXPERTS | {"hidden_size_per_layer_input": 0}
FAMILY = Family(
    title="Gemma 4, text only",
    describe=describe,
    gguf=Gguf("gemma4"),
    tiny={"gemma4_text": TINY_PER_LAYER, "gemma4_text with experts": TINY_EXPERTS},
)
