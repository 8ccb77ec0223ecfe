"""The projector file of Gemma 4. It holds the vision tower, and not the audio tower."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from trainready_runtime.models.gguf import Fused, Transform
from trainready_runtime.models.gguf_projector import Departure, ProjectorMapping, oblong, write_encoder

if TYPE_CHECKING:
    from gguf import GGUFWriter

_LINEARS = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_out",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")  # scalars, which the smaller models have
_LAYER = {
    "input_layernorm": "ln1",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
    **{f"{own}.linear": theirs for own, theirs in _LINEARS.items()},
    **{f"{own}.{clamp}": f"{theirs}.{clamp}" for own, theirs in _LINEARS.items() for clamp in _CLAMPS},
}
_AS_VECTOR = Transform(lambda scalar: scalar.reshape(1), lambda vector: vector.reshape(()))


def _as_convolution(patch: int) -> Transform:
    """transformers flattens a patch with its colours last. A convolution has them first."""
    return Transform(
        lambda linear: linear.reshape(-1, patch, patch, 3).permute(0, 3, 1, 2),
        lambda kernel: kernel.permute(0, 2, 3, 1).flatten(1),
    )


class _AlwaysBidirectional(Departure):
    description = "lets an image's tokens attend ahead in every layer (newer builds have mended that)"

    def inputs(self, config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        is_image = inputs["input_ids"][0] == config.image_token_id
        positions = torch.arange(len(is_image))
        behind = positions[:, None] - positions
        full = (behind >= 0) | (is_image[:, None] & is_image)
        sliding = full & (behind < config.text_config.sliding_window)
        visible = {"full_attention": full, "sliding_attention": sliding}
        masks = {kind: torch.where(each, 0.0, -torch.inf)[None, None] for kind, each in visible.items()}
        return inputs | {"attention_mask": masks}


class _NormAfterProjection(_AlwaysBidirectional):
    description = (
        "normalises an image's features after their projection, and lets its tokens attend ahead in every "
        "layer (newer builds have mended both)"
    )

    def patch(self, model: Any, inputs: dict[str, Any]) -> AbstractContextManager[object]:
        def normalise(embedder: Any, arguments: tuple[Any, ...], features: Tensor) -> Tensor:
            return rms_norm(features, features.shape[-1:], eps=embedder.eps)

        hook: AbstractContextManager[object] = model.model.embed_vision.register_forward_hook(normalise)
        return hook


class Gemma4(ProjectorMapping):
    kind = "gemma4v"
    names: ClassVar[Mapping[str, str | Fused]] = {
        "patch_embedder.input_proj": "v.patch_embd",
        "patch_embedder.position_embedding_table": "v.position_embd.weight",
        **{f"layers.{{}}.{own}": f"v.blk.{{}}.{theirs}" for own, theirs in _LAYER.items()},
        "std_bias": "v.std_bias",
        "std_scale": "v.std_scale",
        "embed_vision.embedding_projection": "mm.input_projection",
    }
    unused = ("audio_tower.", "embed_audio.")

    def write_settings(self, writer: GGUFWriter, config: Any, images: Any) -> None:
        vision = config.vision_config
        layers, heads = vision.num_hidden_layers, vision.num_attention_heads
        size = math.isqrt(images.max_soft_tokens) * _token_side(config)
        write_encoder(writer, vision, layers=layers, heads=heads, eps=vision.rms_norm_eps, size=size)
        writer.add_vision_projector_scale_factor(vision.pooling_kernel_size)

    def transforms(self, config: Any, name: str) -> list[Transform]:
        if name == "patch_embedder.input_proj.weight":
            return [_as_convolution(config.vision_config.patch_size)]
        return [_AS_VECTOR] if name.endswith(_CLAMPS) else []

    def token_limits(self, config: Any, images: Any) -> tuple[int, int]:
        # The processor scales every image to the budget, and rounds its sides down. llama.cpp scales a small
        # one to the lower limit and rounds up, so that limit is one token less along each side.
        most = images.max_soft_tokens
        return round((math.sqrt(most) - 1) ** 2), most

    def batch_tokens(self, config: Any, images: Any) -> int:
        return int(images.max_soft_tokens)

    def test_size(self, config: Any, images: Any) -> tuple[int, int]:
        return oblong(images.max_soft_tokens, _token_side(config))

    def departures(self, config: Any, images: Any) -> list[Departure]:
        return [_NormAfterProjection(), _AlwaysBidirectional()]


def _token_side(config: Any) -> int:
    """Returns the side, in pixels, of the square that becomes one token."""
    return int(config.vision_config.patch_size * config.vision_config.pooling_kernel_size)
