"""Qwen3.5's mixtures of experts with their vision tower. Images enter as in the dense models."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trainready_runtime.models import gguf_qwen_vision
from trainready_runtime.models.families import qwen3_5, qwen3_5_moe_text, qwen3_vl
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.vision import has_tower


def describe(model: Any) -> ModelSpec:
    spec = qwen3_5_moe_text.describe(model)
    return qwen3_vl.with_vision(spec, model) if has_tower(model) else spec


FAMILY = replace(
    qwen3_5_moe_text.FAMILY,
    title="Qwen3.5 (mixture of experts), and later models of its type",
    describe=describe,
    tiny_image=qwen3_vl.tiny_image,
    tiny={"qwen3_5_moe": {"text_config": qwen3_5_moe_text.TINY_TEXT, "vision_config": qwen3_5.TINY_VISION}},
    projector=gguf_qwen_vision.Qwen3Vl(),
)
