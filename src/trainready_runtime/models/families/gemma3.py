"""Gemma 3 with its vision tower, which stays frozen and unused."""

from __future__ import annotations

from dataclasses import replace

from trainready_runtime.models.families import gemma3_text

_TINY_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
FAMILY = replace(
    gemma3_text.FAMILY,
    title="Gemma 3 (4B, 12B and 27B)",
    tiny={
        "gemma3": {
            "text_config": gemma3_text.TINY_TEXT,
            "vision_config": _TINY_VISION,
            "mm_tokens_per_image": 1,
        }
    },
)
