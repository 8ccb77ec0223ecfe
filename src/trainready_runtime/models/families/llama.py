"""Llama. The many families that are laid out like it reuse these functions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from trainready_runtime.models.blocks.attention import DEFAULT_ROPE, SelfAttention
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.mixer import Mixer, MixerBlock
from trainready_runtime.models.blocks.mlp import GatedMlp
from trainready_runtime.models.blocks.parts import Norm, Unsupported
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.gguf import GgufMapping
from trainready_runtime.models.long_rope import LongRope
from trainready_runtime.models.spec import TINY, Family, Layer, ModelSpec, Rope
from trainready_runtime.ops.attention import Heads, HeadShape


def norm(module: Any, config: Any) -> Norm:
    return Norm(module, config.rms_norm_eps)


def attention(
    module: Any,
    *,
    window: int | None = None,
    softcap: float | None = None,
    rope: str | None = DEFAULT_ROPE,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> SelfAttention:
    """Describes a `self_attn` module. The scale of the scores is the module's own `scaling`."""
    if not module.is_causal:
        raise Unsupported("its attention is not causal")
    return SelfAttention(
        Projection(module.q_proj, module.k_proj, module.v_proj),
        Projection(module.o_proj),
        HeadShape(module.config.num_attention_heads, module.config.num_key_value_heads, module.head_dim),
        Heads(module.layer_idx, module.scaling, window, softcap),
        rope=rope,
        q_norm=q_norm,
        k_norm=k_norm,
    )


def mlp(module: Any, activation: str) -> GatedMlp:
    return GatedMlp(Projection(module.gate_proj, module.up_proj), Projection(module.down_proj), activation)


def blocks(layer: Any, config: Any, mixer: Mixer | None = None) -> list[Block]:
    """Describes a decoder layer. `mixer` stands in for Llama's attention."""
    return [
        MixerBlock(norm(layer.input_layernorm, config), mixer or attention(layer.self_attn)),
        MixerBlock(norm(layer.post_attention_layernorm, config), mlp(layer.mlp, config.hidden_act)),
    ]


def describe(
    model: Any,
    blocks_of: Callable[[Any, Any], Sequence[Block]] = blocks,
    norm_of: Callable[[Any, Any], Norm] = norm,
) -> ModelSpec:
    """Describes the text decoder and the head. `blocks_of(layer, config)` describes each layer."""
    decoder = model.get_decoder()
    return ModelSpec(
        embedding=decoder.embed_tokens,
        layers=[Layer(layer, blocks_of(layer, decoder.config)) for layer in decoder.layers],
        norm=norm_of(decoder.norm, decoder.config),
        head=model.lm_head,
        rope=_rope(decoder.rotary_emb, decoder.config),
    )


def _rope(module: Any, config: Any) -> Rope:
    if config.rope_parameters.get("rope_type") == "longrope":
        return LongRope(module, original_length=config.rope_parameters["original_max_position_embeddings"])
    return Rope(module)


FAMILY = Family(
    title="Llama 2 and 3, SmolLM 1 and 2",
    describe=describe,
    tiny={
        "llama": TINY,
        "llama with biases": TINY | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    },
    gguf=GgufMapping("llama", interleaved_rope=True),
)
