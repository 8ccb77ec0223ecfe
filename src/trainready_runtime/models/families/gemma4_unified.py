"""Gemma 4 12B with its projections of images and audio, which stay frozen and unused."""

from __future__ import annotations

from dataclasses import replace

from trainready_runtime.models.families import gemma4_text

_TINY_VISION = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8, "patch_size": 2}
FAMILY = replace(
    gemma4_text.FAMILY,
    title="Gemma 4 12B",
    tiny={"gemma4_unified": {"text_config": gemma4_text.TINY_DENSE, "vision_config": _TINY_VISION}},
)
