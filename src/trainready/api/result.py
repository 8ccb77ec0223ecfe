"""`Result`: what `finetune` returns."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from trainready.core.errors import BadInput
from trainready_runtime.core import run_files
from trainready_runtime.core.settings import Settings

if TYPE_CHECKING:
    from trainready_runtime.train.inference import TrainedModel


@dataclass(eq=False)
class Result:
    """A run's outcome. It can be passed wherever the path of its output folder can."""

    status: Literal["finished", "stopped", "planned"]  # `stopped` by a callback; `planned` by a dry run
    output: Path
    steps: int  # the step that was reached
    metrics: list[dict[str, float]] = field(repr=False)  # of each step, including those before a resume
    plan: Mapping[str, Any] = field(repr=False)
    warnings: list[str] = field(repr=False)
    _settings: Settings = field(repr=False)
    _model: TrainedModel | None = field(default=None, repr=False)

    def __fspath__(self) -> str:
        return str(self.output)

    @property
    def loss(self) -> float | None:
        """The last step's loss."""
        return self.metrics[-1]["loss"] if self.metrics else None

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
    ) -> str:
        """Returns the trained model's answer to a text or a list of messages. A temperature of 0 is greedy.

        The first call loads the model, which stays in memory until `unload`.
        """
        from trainready.api import process

        return process.call(lambda: self._loaded().generate(prompt, max_new_tokens, temperature))

    def unload(self) -> None:
        """Frees the memory that `generate` took."""
        from trainready.api import process

        self._model = None
        process.release_memory()

    def _loaded(self) -> TrainedModel:
        from trainready.api import process
        from trainready_runtime.train.inference import TrainedModel

        if self.status == "planned":
            raise BadInput("a dry run has trained no model", hint="leave out `--dry-run`")
        if not self._model:
            folder = self.output
            if self.status == "stopped":
                folder = run_files.checkpoint_folder(self.output, self.steps)
            self._model = TrainedModel(folder, self._settings, self.plan, process.this_hardware())
        return self._model


def read_metrics(file: Path) -> list[dict[str, float]]:
    """Returns the lines of `metrics.jsonl`, without any that a killed run left unfinished."""
    lines = []
    with suppress(OSError):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):
                lines.append({name: value for name, value in json.loads(line).items() if name != "format"})
    return lines
