"""SmolVLM and Idefics3: Llama, with a fixed number of tokens for each tile of an image."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.models import gguf_siglip
from trainready_runtime.models.blocks.parts import Unsupported
from trainready_runtime.models.families import llama
from trainready_runtime.models.spec import TINY, Family, ModelSpec
from trainready_runtime.models.vision import Vision


def describe(model: Any) -> ModelSpec:
    text_type = model.config.text_config.model_type
    if text_type != "llama":
        raise Unsupported(f"its decoder is `{text_type}`, not Llama")
    return replace(llama.describe(model), vision=Vision(model.model))


def tiny_image() -> dict[str, Tensor]:
    """Returns two tiles."""
    return {"pixel_values": torch.randn(1, 2, 3, 16, 16)}


_TINY_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 4,
}
TINY_MODEL = {"text_config": TINY | {"model_type": "llama"}, "vision_config": _TINY_VISION, "pad_token_id": 0}
FAMILY = Family(
    title="SmolVLM and Idefics3",
    describe=describe,
    tiny={"idefics3": TINY_MODEL},
    tiny_image=tiny_image,
    gguf=llama.FAMILY.gguf,
    projector=gguf_siglip.Idefics3(),
)
