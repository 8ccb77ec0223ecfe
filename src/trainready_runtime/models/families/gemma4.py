"""Gemma 4 with its towers, of which the one for audio stays frozen and unused.

In the larger models an image's tokens also see its later ones, but only in the layers with a window.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.models import gguf_gemma4_vision
from trainready_runtime.models.families import gemma4_text
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.vision import Vision, has_tower
from trainready_runtime.ops.image_attention import ImageAttention

_IN_SLIDING_LAYERS = ImageAttention(in_full_layers=False)


def describe(model: Any, attention: ImageAttention = _IN_SLIDING_LAYERS) -> ModelSpec:
    spec = gemma4_text.describe(model)
    if not has_tower(model):
        return spec
    is_bidirectional = model.config.text_config.use_bidirectional_attention == "vision"
    return replace(spec, vision=Vision(model.model, attention if is_bidirectional else None))


def patches(rows: int, columns: int, values: int) -> dict[str, Tensor]:
    """Returns a random image as the processor gives it: patches and their places, and nine of padding."""
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
    places = torch.nn.functional.pad(places, (0, 0, 0, 9), value=-1)
    return {"pixel_values": torch.rand(1, len(places), values), "image_position_ids": places[None]}


def tiny_image() -> dict[str, Tensor]:
    return patches(6, 12, 3 * 16**2)  # eight tokens, which is more than the window


BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}
_TINY_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "position_embedding_size": 12,
}
FAMILY = replace(
    gemma4_text.FAMILY,
    title="Gemma 4 (E2B, E4B, 26B-A4B and 31B)",
    describe=describe,
    tiny={
        "gemma4": {"text_config": gemma4_text.TINY_PER_LAYER, "vision_config": _TINY_VISION},
        "gemma4 with experts": {
            "text_config": gemma4_text.TINY_EXPERTS | BIDIRECTIONAL,
            "vision_config": _TINY_VISION,
        },
    },
    tiny_image=tiny_image,
    projector=gguf_gemma4_vision.Gemma4(),
)
