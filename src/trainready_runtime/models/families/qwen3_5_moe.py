"""Qwen3.5's mixtures of experts with their vision tower, which stays frozen and unused."""

from __future__ import annotations

from dataclasses import replace

from trainready_runtime.models.families import qwen3_5, qwen3_5_moe_text

FAMILY = replace(
    qwen3_5_moe_text.FAMILY,
    title="Qwen3.5 (mixture of experts), and later models of its type",
    tiny={"qwen3_5_moe": {"text_config": qwen3_5_moe_text.TINY_TEXT, "vision_config": qwen3_5.TINY_VISION}},
)
