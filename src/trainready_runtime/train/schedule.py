"""Each step's rows and learning rate, which depend only on the settings and the step's number."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import SFT_METHODS, Settings
from trainready_runtime.train.mixing import Mix

Indexes = NDArray[np.int64]

# By default a run has 3 epochs of SFT on small data and otherwise 1, or more where that makes too few steps.
_MIN_STEPS = 60
_MAX_EPOCHS = 10
_LARGE_DATA_ROWS = 10_000
_LEARNING_RATES = {
    "lora": 2e-4,
    "qlora": 2e-4,
    "full": 2e-5,
    "dpo": 2e-5,
    "kto": 2e-5,
    "orpo": 8e-5,
    "grpo": 2e-5,
}
_REFERENCE_HIDDEN_SIZE = 2048


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> Indexes:
    # NumPy promises that this older generator never changes, so a run resumes on any release.
    return np.random.RandomState([seed, epoch]).permutation(count)


def hold_out(settings: Settings, count: int, unit: str = "rows") -> tuple[Indexes, Indexes]:
    """Returns the indexes to train on and those to validate on. `unit` says what they count."""
    share = settings.validation
    held_out = int(share) if share >= 1 else math.ceil(share * count)
    if held_out >= count:
        cause = f"`--validation {share:g}` would hold out all {count} {unit}"
        raise Failure(cause, blame="input", hint=f"give a share, such as `--validation 0.1`, or more {unit}")
    order = _shuffled(settings.seed, 0, count)
    return np.sort(order[held_out:]), np.sort(order[:held_out])


@dataclass(frozen=True)
class Schedule:
    settings: Settings
    rows: int
    hidden_size: int
    mix: Mix | None = None

    @property
    def epoch_steps(self) -> int:
        return math.ceil(self.rows / self.settings.batch_size)

    @property
    def steps(self) -> int:
        if self.settings.max_steps:
            return self.settings.max_steps
        return math.ceil((self.settings.epochs or self._default_epochs()) * self.epoch_steps)

    def _default_epochs(self) -> int:
        is_small_sft = self.rows < _LARGE_DATA_ROWS and self.settings.method in SFT_METHODS
        epochs = max(3 if is_small_sft else 1, math.ceil(_MIN_STEPS / self.epoch_steps))
        return min(epochs, _MAX_EPOCHS)

    @property
    def peak_rate(self) -> float:
        if self.settings.learning_rate is not None:
            return self.settings.learning_rate
        # Models with a small hidden size need a higher learning rate.
        factor = max(1, _REFERENCE_HIDDEN_SIZE / self.hidden_size) ** 0.5
        return float(f"{_LEARNING_RATES[self.settings.method] * factor:.1e}")

    def rate(self, step: int) -> float:
        """Returns the learning rate of a step. It is above zero at the first and the last step too."""
        warmup = self.settings.warmup
        warmup = int(warmup) if warmup >= 1 else math.ceil(warmup * self.steps)
        if step <= warmup:
            return self.peak_rate * step / warmup
        progress = (step - 1 - warmup) / (self.steps - warmup)
        shapes = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        return self.peak_rate * shapes[self.settings.schedule]

    def indexes(self, step: int) -> Indexes:
        """Returns the indexes of a step's rows."""
        epoch, batch = divmod(step - 1, self.epoch_steps)
        size = self.settings.batch_size
        order = self.mix.order(epoch) if self.mix else _shuffled(self.settings.seed, epoch + 1, self.rows)
        return order[batch * size : (batch + 1) * size]
