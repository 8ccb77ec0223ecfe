"""Detects a finished run that has diverged, overfitted or learnt nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from statistics import fmean

from trainready.train.curves import Curve

NEARLY_ALL = 0.9
LAST_STEPS = 5


def loss_warnings(curves: Mapping[str, Curve]) -> Iterator[str]:
    """Yields a warning for each sign that the result is useless."""
    if "reward" in curves:  # GRPO's loss is not informative
        yield from _grpo_warnings(curves)
        return
    loss, validation = curves.get("loss"), curves.get("validation_loss")
    if not loss:
        return
    first = loss[0][1]  # the only step with the untrained model
    last_steps = min(LAST_STEPS, math.ceil(len(loss) / 4))
    last = _mean(loss[-last_steps:])
    if _rose_clearly(last, first):
        yield (
            f"the loss rose from {first:.4f} to {last:.4f}, so the result is probably worse than "
            "the model that it began with; train again with a lower `--learning-rate`"
        )
    elif validation and _rose_clearly(validation[-1][1], validation[0][1]):
        yield (
            f"the validation loss rose from {validation[0][1]:.4f} to {validation[-1][1]:.4f}, so the model "
            "is probably overfitting; train again with fewer `--epochs`, or on more rows"
        )


def _grpo_warnings(curves: Mapping[str, Curve]) -> Iterator[str]:
    tied, unfinished = _mean(curves.get("tied", ())), _mean(curves.get("unfinished", ()))
    if tied >= NEARLY_ALL:
        yield (
            f"for {tied:.0%} of the prompts all completions got the same reward, which teaches nothing; "
            "give a reward with partial credit, or more `--generations`"
        )
    if unfinished >= NEARLY_ALL:
        yield f"{unfinished:.0%} of the completions were cut off before their end; raise `--max-new-tokens`"


def _rose_clearly(last: float, first: float) -> bool:
    """Returns whether the loss rose by more than the usual noise between batches."""
    return last - first > min(max(first / 2, 0.25), 2)


def _mean(curve: Curve) -> float:
    return fmean(value for _, value in curve) if curve else 0.0
