"""`finetune`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainready.api import libraries
from trainready.api.callback import Callback
from trainready.core.errors import BadInput

if TYPE_CHECKING:
    from trainready.api.data import Data
    from trainready.api.result import Result
    from trainready.api.rewards import Reward
    from trainready_runtime.core.settings import Method

Option = str | float | bool | os.PathLike[str] | Sequence[Any] | Mapping[str, Any] | None


def finetune(
    model: str | os.PathLike[str] | None = None,
    data: Data | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    method: Method | None = None,
    validation_data: Data | None = None,
    reward: Reward | Sequence[Reward] | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
    progress: bool = True,
    **options: Option,
) -> Result:
    """Trains in this process, on one device, with the checks and the output folder of `trainready train`.

    Args:
        model: A Hub name, a model's folder, or an earlier run. With `resume=True`, only `output` is needed.
        data: A path, a Hub name, a `datasets.Dataset`, a list of dicts, or a list of several of those.
            An image in a row may be a Pillow image, or a path relative to the current folder.
        output: The folder for the result, the checkpoints and the metrics.
        method: The training method. Default: "lora".
        validation_data: A separate validation set, in any form that `data` takes.
        reward: For GRPO: functions, names of built-in rewards, or Python files.
        callbacks: An instance of `Callback`, or a list of them.
        progress: Whether to show the plan and a progress bar. Warnings are always shown.
        **options: Any other option of `trainready train`, such as `learning_rate=1e-4` or `resume=True`.

    Raises:
        TrainreadyError: The run cannot start or go on. The message says why, and what to do.
        KeyboardInterrupt: The run was interrupted. A checkpoint has been saved, if training had begun.
    """
    libraries.require(libraries.TRAINING | libraries.MANAGER, "`trainready.finetune`")
    libraries.require_supported_versions()
    from trainready.api import process, training
    from trainready.api.arguments import checked_options
    from trainready.api.data import StagedData
    from trainready.api.rewards import name_rewards

    def run() -> Result:
        if hasattr(model, "named_parameters"):
            hint = "give its name or folder; for a loaded model, use `trainready.accelerate` with a trainer"
            raise BadInput("`model` cannot be a loaded model", hint=hint)
        hooks = _checked_callbacks(callbacks)
        rewards, functions = name_rewards(reward)
        given = checked_options(
            {"model": model, "output": output, "method": method, "reward": rewards, **options}
        )
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            staged = StagedData(Path(folder), given.get("columns", ()))
            sources = {"data": data, "validation_data": validation_data}
            given |= checked_options({name: staged.sources(each, name) for name, each in sources.items()})
            return training.train(given, staged, functions, hooks, show_progress=progress)

    return process.call(run)


def _checked_callbacks(given: Callback | Sequence[Callback] | None) -> list[Callback]:
    if given is None:
        return []
    callbacks = list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(each, Callback) for each in callbacks):
        hint = "subclass that class, and pass an instance, as in `callbacks=[Mine()]`"
        raise BadInput("`callbacks` takes instances of `trainready.Callback`", hint=hint)
    return callbacks
