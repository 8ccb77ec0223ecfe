"""Puts a difference between two models into words."""

from __future__ import annotations

from trainready_runtime.core.evaluation import Difference

_LOWER_IS_BETTER = ("loss", "perplexity")


def verdict(name: str, change: Difference) -> str:
    """Says whether the tuned model is better or worse, but only if the interval excludes zero."""
    low, high = change["low"], change["high"]
    if low is None or high is None or low <= 0 <= high:
        return "no clear change"
    has_fallen = high < 0
    return "better" if has_fallen == (name in _LOWER_IS_BETTER) else "worse"
