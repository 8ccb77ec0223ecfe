"""Gemma 4 12B, which projects an image's patches with no tower. Its projection of audio stays unused.

In every layer, an image's tokens all see each other, whatever the window.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from trainready_runtime.models.families import gemma4, gemma4_text
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.ops.image_attention import ImageAttention


def describe(model: Any) -> ModelSpec:
    return gemma4.describe(model, ImageAttention(in_full_layers=True, beyond_window=True))


def tiny_image() -> dict[str, Tensor]:
    return gemma4.patches(2, 4, 3 * 6**2)


_TINY_TEXT = gemma4_text.TINY_DENSE | gemma4.BIDIRECTIONAL
_TINY_VISION = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8, "patch_size": 2}
FAMILY = replace(
    gemma4_text.FAMILY,
    title="Gemma 4 12B",
    describe=describe,
    tiny={"gemma4_unified": {"text_config": _TINY_TEXT, "vision_config": _TINY_VISION}},
    tiny_image=tiny_image,
)
