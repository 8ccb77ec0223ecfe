"""Qwen3.5 with its vision tower, which stays frozen and unused."""

from __future__ import annotations

from dataclasses import replace

from trainready_runtime.models.families import qwen3_5_text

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
    tiny={"qwen3_5": {"text_config": qwen3_5_text.TINY_TEXT, "vision_config": TINY_VISION}},
)
