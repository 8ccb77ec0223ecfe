"""Qwen3.5 with its vision tower. Images enter as in Qwen3-VL, but only ahead of the first layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trainready_runtime.models import gguf_qwen_vision
from trainready_runtime.models.families import qwen3_5_text, qwen3_vl
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.vision import has_tower


def describe(model: Any) -> ModelSpec:
    spec = qwen3_5_text.describe(model)
    return qwen3_vl.with_vision(spec, model) if has_tower(model) else spec


TINY_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 64,
    "num_position_embeddings": 4,
}
FAMILY = replace(
    qwen3_5_text.FAMILY,
    title="Qwen3.5 (dense), and later models of its type",
    describe=describe,
    tiny_image=qwen3_vl.tiny_image,
    tiny={"qwen3_5": {"text_config": qwen3_5_text.TINY_TEXT, "vision_config": TINY_VISION}},
    projector=gguf_qwen_vision.Qwen3Vl(),
)
