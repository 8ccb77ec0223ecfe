"""Gemma 3 with its vision tower. In every layer, an image's tokens also see its later ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.models import gguf_siglip
from trainready_runtime.models.families import gemma3_text
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.vision import Vision, has_tower
from trainready_runtime.ops.image_attention import ImageAttention


def describe(model: Any) -> ModelSpec:
    spec = gemma3_text.describe(model)
    if not has_tower(model):
        return spec
    return replace(spec, vision=Vision(model.model, ImageAttention(in_full_layers=True)))


def tiny_image() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(1, 3, 48, 48)}


_TINY_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 48,
}
FAMILY = replace(
    gemma3_text.FAMILY,
    title="Gemma 3 (4B, 12B and 27B)",
    describe=describe,
    tiny={
        "gemma3": {
            "text_config": gemma3_text.TINY_TEXT,
            "vision_config": _TINY_VISION,
            "mm_tokens_per_image": 9,  # more than the window
        }
    },
    tiny_image=tiny_image,
    projector=gguf_siglip.Gemma3(),
)
