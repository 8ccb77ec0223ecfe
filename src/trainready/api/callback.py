"""`Callback`: the hooks of `finetune`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path


class Callback:
    """Hooks that `finetune` calls. Override the ones that you need.

    If a hook raises during training, the run saves a checkpoint, and `finetune` raises that exception.
    """

    def on_step(self, metrics: Mapping[str, float]) -> None:
        """Gets each step's line of `metrics.jsonl`, with `step`, `loss` and any `validation_loss`."""

    def on_save(self, step: int, folder: Path) -> None:
        """Gets the folder of each checkpoint, and last the output folder with the result."""

    def on_warning(self, message: str) -> None:
        """Gets each warning, such as that rows were truncated."""

    def should_stop(self) -> bool:
        """Returns whether to save a checkpoint and stop. It is asked after each step."""
        return False
