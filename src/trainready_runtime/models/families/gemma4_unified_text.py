"""The text model of Gemma 4 12B: Gemma 4's, under another type, without per-layer embeddings or experts."""

from __future__ import annotations

from dataclasses import replace

from trainready_runtime.models.families import gemma4_text

FAMILY = replace(
    gemma4_text.FAMILY, title="Gemma 4 12B, text only", tiny={"gemma4_unified_text": gemma4_text.TINY_DENSE}
)
