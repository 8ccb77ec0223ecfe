"""`Result`: what `finetune` returns."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral, Real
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

        def answer() -> str:
            _check_generation(prompt, max_new_tokens, temperature)
            return self._loaded().generate(prompt, max_new_tokens, float(temperature))

        return process.call(answer)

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


def _check_generation(prompt: object, max_new_tokens: object, temperature: object) -> None:
    is_messages = isinstance(prompt, Sequence) and all(
        isinstance(each, Mapping) and "role" in each for each in prompt
    )
    if not prompt or not (isinstance(prompt, str) or is_messages):
        hint = 'give one text, or one conversation as `[{"role": "user", "content": ...}]`, in each call'
        raise BadInput("`prompt` is neither a text nor a list of messages", hint=hint)
    if not isinstance(max_new_tokens, Integral) or int(max_new_tokens) < 1:
        cause = f"`max_new_tokens` takes a whole number from 1 up, not `{max_new_tokens}`"
        raise BadInput(cause, hint="correct it")
    if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
        raise BadInput(f"`temperature` takes a number from 0 up, not `{temperature}`", hint="0 is greedy")


def read_metrics(file: Path) -> list[dict[str, float]]:
    """Returns the lines of `metrics.jsonl`, without any that a killed run left unfinished."""
    lines = []
    with suppress(OSError):
        for line in file.read_bytes().splitlines():
            with suppress(ValueError):
                lines.append({name: value for name, value in json.loads(line).items() if name != "format"})
    return lines
