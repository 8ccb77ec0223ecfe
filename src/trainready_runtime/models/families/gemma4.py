"""Gemma 4 with its vision and audio towers, which stay frozen and unused."""

from __future__ import annotations

from dataclasses import replace

from trainready_runtime.models.families import gemma4_text

_TINY_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "position_embedding_size": 8,
}
FAMILY = replace(
    gemma4_text.FAMILY,
    title="Gemma 4 (E2B, E4B, 26B-A4B and 31B)",
    tiny={
        "gemma4": {"text_config": gemma4_text.TINY_PER_LAYER, "vision_config": _TINY_VISION},
        "gemma4 with experts": {"text_config": gemma4_text.TINY_EXPERTS, "vision_config": _TINY_VISION},
    },
)
