"""`accelerate` and `restore`."""

from __future__ import annotations

from typing import TypeVar

from trainready.api import libraries
from trainready.core.errors import BadInput
from trainready_runtime.core.errors import Failure

Model = TypeVar("Model")


def accelerate(model: Model, *, max_memory: int | str | None = None, recompute: bool | None = None) -> Model:
    """Makes trainready's engine compute a PEFT LoRA model, in place, and returns the same model.

    Args:
        model: A `peft.PeftModel` around a causal language model.
        max_memory: The VRAM to plan with, in bytes or as text such as "12GiB". Default: all that is free.
        recompute: Forces gradient checkpointing on or off. Default: only as much as is needed to fit.

    Raises:
        TrainreadyError: The engine would not compute this model, or one of its PEFT options, exactly.
    """
    libraries.require(libraries.TRAINING | libraries.MANAGER, "`trainready.accelerate`")
    libraries.require_supported_versions()
    from trainready.api.arguments import checked_options
    from trainready.api.environment import disabled_features
    from trainready_runtime.accelerate import patch
    from trainready_runtime.accelerate.runner import Options

    try:
        given = checked_options({"max_memory": max_memory, "recompute": recompute})
        patch.accelerate(model, Options(**given, disabled=disabled_features()))
    except BadInput as error:
        raise error.with_hint_in_text() from None
    except Failure as failure:
        raise BadInput(failure.cause, hint=failure.hint).with_hint_in_text() from None
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, in place, and returns the same model. The adapters keep what they have learnt."""
    libraries.require(libraries.TRAINING, "`trainready.restore`")
    from trainready_runtime.accelerate import patch

    patch.restore(model)
    return model
