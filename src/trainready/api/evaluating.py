"""`evaluate`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from trainready.api import libraries
from trainready.core.errors import BadInput
from trainready.core.text import listed

if TYPE_CHECKING:
    from trainready.api.data import Data
    from trainready.api.finetuning import Option
    from trainready.api.rewards import Reward
    from trainready_runtime.core.evaluation import EvalReport


def evaluate(
    run: str | os.PathLike[str],
    data: Data,
    *,
    reward: Reward | Sequence[Reward] | None = None,
    against: str | os.PathLike[str] | None = None,
    base: str | os.PathLike[str] | None = None,
    samples: int = 3,
    progress: bool = True,
    **options: Option,
) -> EvalReport:
    """Compares a tuned model with its base on held-out rows. Returns what `eval --json` prints.

    Args:
        run: A run's folder or `Result`, one of its checkpoints, or a PEFT LoRA adapter's folder.
        data: The held-out rows, in any form that `finetune` takes.
        reward: Scores generated answers: functions, names of built-in rewards, or Python files.
        against: Another run or model to compare with, in place of the base model.
        base: Where the base model is, if it has moved.
        samples: How many pairs of answers the report includes.
        progress: Whether to show what it is doing. Warnings are always shown.
        **options: Any other option of `trainready eval`, such as `max_new_tokens=64`.

    Raises:
        TrainreadyError: The models cannot be compared on these rows. The message says why, and what to do.
    """
    libraries.require(libraries.TRAINING | libraries.MANAGER, "`trainready.evaluate`")
    libraries.require_supported_versions()
    from trainready.api import process
    from trainready.api.arguments import checked_options
    from trainready.api.data import StagedData
    from trainready.api.progress import Progress, ProgressCallbacks
    from trainready.api.rewards import name_rewards
    from trainready.evaluation.request import OPTIONS, make_request
    from trainready_runtime.evaluation import run as runtime

    def compare() -> EvalReport:
        if not isinstance(samples, int) or samples < 0:
            raise BadInput(f"`samples` takes a whole number from 0 up, not `{samples}`", hint="correct it")
        rewards, functions = name_rewards(reward)
        given = checked_options({"reward": rewards, **options})
        if unused := [f"`{name}`" for name in given if name not in OPTIONS]:
            raise BadInput(f"`evaluate` does not use {listed(unused)}", hint="leave that out")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            staged = StagedData(Path(folder), given.get("columns", ()))
            given |= checked_options({"data": staged.sources(data, "data")})
            request = make_request(
                _path(run, "run") or "",
                given,
                against=_path(against, "against"),
                base=_path(base, "base"),
                samples=samples,
            )
            callbacks = ProgressCallbacks(Progress(enabled=progress))
            return runtime.evaluate(
                request, callbacks, hardware=process.this_hardware(), reward_functions=functions
            )

    return process.call(compare)


def _path(value: object, argument: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise BadInput(
            f"`{argument}` cannot be a `{type(value).__name__}`", hint="give a folder or a `Result`"
        )
    return os.fsdecode(value)
