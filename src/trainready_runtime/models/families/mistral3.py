"""Mistral's multimodal models. The decoder has a family of its own, and images take the generic path."""

from __future__ import annotations

from typing import Any

from trainready_runtime.models.blocks.parts import Unsupported
from trainready_runtime.models.families import family_of, ministral3
from trainready_runtime.models.spec import TINY, Family, ModelSpec


def describe(model: Any) -> ModelSpec:
    text_type = model.config.text_config.model_type
    family = family_of(text_type)
    if not family:
        raise Unsupported(f"we have no kernels for `{text_type}`")
    return family.describe(model)


_TINY_VISION = {
    "model_type": "pixtral",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "head_dim": 8,
    "image_size": 32,
}
FAMILY = Family(
    title="Ministral 3, Mistral Small 3.1 and 3.2",
    describe=describe,
    tiny={
        "mistral3": {
            "text_config": TINY | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TINY_VISION,
        },
        "mistral3 around ministral3": {
            "text_config": ministral3.TINY_TEXT | {"model_type": "ministral3"},
            "vision_config": _TINY_VISION,
        },
    },
    gguf=ministral3.FAMILY.gguf,  # export takes the mapping of whichever decoder the model has
)
