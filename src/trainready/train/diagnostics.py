"""Signs that a finished run is ruined or has learnt nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from statistics import fmean

from trainready.train.curves import Curve

NEARLY_ALL = 0.9
LAST_STEPS = 5


def doubts(curves: Mapping[str, Curve]) -> Iterator[str]:
    if "reward" in curves:  # grpo's loss says nothing
        yield from _of_answers(curves)
    elif loss := curves.get("loss"):
        # Only the first step's is the loss of the untrained model.
        first, last = loss[0][1], _mean(loss[-min(LAST_STEPS, -(-len(loss) // 4)) :])
        if _well_above(last, first):
            yield (
                f"the loss rose from {first:.4f} to {last:.4f}, so the result is probably worse than "
                "the model that it began with; train anew with a lower `--learning-rate`"
            )
        elif (held := curves.get("validation_loss")) and _well_above(held[-1][1], held[0][1]):
            yield (
                f"the validation loss rose from {held[0][1]:.4f} to {held[-1][1]:.4f}, so the model has "
                "probably learnt its rows by heart; train anew with fewer `--epochs`, or on more rows"
            )


def _of_answers(curves: Mapping[str, Curve]) -> Iterator[str]:
    if (tied := _mean(curves.get("tied", ()))) >= NEARLY_ALL:
        yield (
            f"for {tied:.0%} of the prompts all answers scored alike, which teaches nothing; "
            "give a reward with partial credit, or more `--generations`"
        )
    if (unfinished := _mean(curves.get("unfinished", ()))) >= NEARLY_ALL:
        yield f"{unfinished:.0%} of the answers were cut off before their end; raise `--max-new-tokens`"


def _well_above(last: float, first: float) -> bool:
    """By more than one batch differs from another."""
    return last - first > min(max(first / 2, 0.25), 2)


def _mean(curve: Curve) -> float:
    return fmean(value for _, value in curve) if curve else 0.0
