"""SmolVLM2: SmolVLM under a type of its own."""

from __future__ import annotations

from dataclasses import replace

from trainready_runtime.models.families import idefics3

FAMILY = replace(idefics3.FAMILY, title="SmolVLM2", tiny={"smolvlm": idefics3.TINY_MODEL})
