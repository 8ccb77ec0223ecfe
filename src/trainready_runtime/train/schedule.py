"""Which rows each step trains on, and how fast. All follows from the settings and the step's number."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings

Indexes = NDArray[np.int64]

_ENOUGH_STEPS, _MOST_EPOCHS, _LARGE_DATA = 60, 10, 10_000
_RATES = {"lora": 2e-4, "qlora": 2e-4, "full": 2e-5, "dpo": 2e-5, "grpo": 2e-5}
_USUAL_WIDTH = 2048


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> Indexes:
    # NumPy promises that this older generator never changes, so a run resumes on any release.
    return np.random.RandomState([seed, epoch]).permutation(count)


def hold_out(settings: Settings, count: int) -> tuple[Indexes, Indexes]:
    """The rows to train on, and those to validate on."""
    share = settings.validation
    held = int(share) if share >= 1 else math.ceil(share * count)
    if held >= count:
        cause = f"`--validation {share:g}` would hold out all {count} rows"
        raise Failure(cause, blame="input", hint="give a share, such as `--validation 0.1`, or more rows")
    order = _shuffled(settings.seed, 0, count)
    return np.sort(order[held:]), np.sort(order[:held])


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    rows: int
    width: int  # the model's

    @property
    def epoch_steps(self) -> int:
        return -(-self.rows // self.settings.batch_size)

    @property
    def steps(self) -> int:
        usual = 3 if self.rows < _LARGE_DATA and self.settings.method not in ("dpo", "grpo") else 1
        epochs = self.settings.epochs or min(max(usual, -(-_ENOUGH_STEPS // self.epoch_steps)), _MOST_EPOCHS)
        return self.settings.max_steps or math.ceil(epochs * self.epoch_steps)

    @property
    def peak_rate(self) -> float:
        if self.settings.learning_rate is not None:
            return self.settings.learning_rate
        # Narrow models need larger steps.
        return float(f"{_RATES[self.settings.method] * max(1, _USUAL_WIDTH / self.width) ** 0.5:.1e}")

    def rate(self, step: int) -> float:
        """Never zero: the first and the last step count too."""
        warmup = self.settings.warmup
        warmup = int(warmup) if warmup >= 1 else math.ceil(warmup * self.steps)
        if step <= warmup:
            return self.peak_rate * step / warmup
        done = (step - 1 - warmup) / (self.steps - warmup)
        shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
        return self.peak_rate * shapes[self.settings.schedule]

    def indexes(self, step: int) -> Indexes:
        epoch, place = divmod(step - 1, self.epoch_steps)
        size = self.settings.batch_size
        return _shuffled(self.settings.seed, epoch + 1, self.rows)[place * size : (place + 1) * size]
