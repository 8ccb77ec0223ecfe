"""What it takes to run the runtime in the user's process: its device, its state and its errors."""

from __future__ import annotations

import csv
import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from trainready.api.arguments import with_keywords
from trainready.api.environment import disabled_features
from trainready.core.errors import BadInput, TrainreadyError, runtime_failure
from trainready_runtime.core import devices
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.imports import without_transformers_bars
from trainready_runtime.train.distributed import World
from trainready_runtime.train.setup import Hardware

ONE_DEVICE_HINT = "`trainready train` starts a process for each GPU"

T = TypeVar("T")


def this_hardware() -> Hardware:
    """Returns torch's current GPU, or else the CPU."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise BadInput("this function uses one device, and cannot run under torchrun", hint=ONE_DEVICE_HINT)
    device = _current_device()
    return Hardware(World(device), devices.has_unified_memory(device), disabled_features())


def _current_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if torch.xpu.is_available():
        return torch.device("xpu", torch.xpu.current_device())
    return torch.device("mps", 0) if torch.backends.mps.is_available() else torch.device("cpu")


def release_memory() -> None:
    gc.collect()
    devices.release_memory(_current_device())


def call(work: Callable[[], T]) -> T:
    """Runs a function of the API. Its errors name keyword arguments, and it leaves the process as it was."""
    try:
        with (
            _restoring_globals(),
            without_transformers_bars(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            return work()
    except Failure as failure:
        error = _respelled(runtime_failure(failure.cause, failure.blame, failure.hint))
    except TrainreadyError as original:
        error = _respelled(original)
    finally:
        release_memory()
    # Raised apart from its cause, whose frames hold the model: a notebook keeps the last traceback alive.
    raise error


def _respelled(original: TrainreadyError) -> TrainreadyError:
    error_class = BadInput if isinstance(original, BadInput) else TrainreadyError
    message, hint, details = map(with_keywords, (original.message, original.hint, original.details))
    return error_class(message, hint=hint, details=details).with_hint_in_text()


@contextmanager
def _restoring_globals() -> Iterator[None]:
    """Undoes what reading data and reward files changes. The runtime itself restores torch's state."""
    path, csv_limit, had_progress_bars = list(sys.path), csv.field_size_limit(), _datasets_shows_progress()
    if datasets := sys.modules.get("datasets"):
        datasets.disable_progress_bars()  # the API has its own progress display
    try:
        yield
    finally:
        sys.path[:] = path
        csv.field_size_limit(csv_limit)
        if had_progress_bars and not _datasets_shows_progress():
            sys.modules["datasets"].enable_progress_bars()


def _datasets_shows_progress() -> bool:
    if datasets := sys.modules.get("datasets"):
        return bool(datasets.is_progress_bar_enabled())
    return os.environ.get("HF_DATASETS_DISABLE_PROGRESS_BARS", "").upper() not in ("1", "ON", "YES", "TRUE")
