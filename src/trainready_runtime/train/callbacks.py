"""How a training run talks to its caller."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from trainready_runtime.core.protocol import RunPlan, Sample

if TYPE_CHECKING:
    import torch


class Callbacks:
    """Hooks that `train` calls. Each does nothing until a subclass overrides it."""

    def on_progress(self, message: str) -> None:
        """Reports slow work before the first step, such as a download."""

    def on_notice(self, message: str) -> None:
        """Reports a warning, such as truncated rows or a retry after running out of memory."""

    def on_memory_budget(self, device: torch.device, budget_bytes: int) -> None:
        """Reports how much memory the run plans with. A caller that owns the process can cap torch to it."""

    def on_plan(self, plan: RunPlan, samples: list[Sample]) -> None:
        """Reports the plan and a few tokenized examples, before the weights are loaded."""

    def on_train_begin(self, after_step: int) -> None:
        """Reports that the model is loaded. `after_step` is 0, or the resumed checkpoint's step."""

    def on_step(self, metrics: Mapping[str, float]) -> None:
        """Reports a finished step, with its line of `metrics.jsonl`."""

    def on_save(self, step: int, folder: Path, *, final: bool) -> None:
        """Reports a saved checkpoint, or with `final` the saved result."""

    def on_divergence(self, saved_step: int, retry_flags: list[str]) -> None:
        """Reports a loss that is not finite, with the last good checkpoint's step or 0. A failure follows."""

    def claim_output(self) -> None:
        """Makes the output folder ready for this run, before anything is written there.

        A new run calls this after its first step has succeeded, so a run that cannot start replaces nothing.
        """

    def should_stop(self) -> bool:
        """Returns whether to save a checkpoint and stop. It is asked after each step."""
        return False

    def run_id(self) -> str | None:
        """Returns an ID for W&B that stays the same when the run is resumed. None lets W&B choose."""
        return None
