"""Chooses how many tokens a row may have: by default, all that the model and the memory allow."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.train.checkpoints import Checkpoint

TEXT_LENGTH = 4096  # raw text is split into examples of this many tokens
MOST_CUT = 1 / 20  # the share of the rows that the defaults may cut or leave out
_FORMAT_1_LENGTH = 4096  # the default of the runs whose checkpoints record none
_NO_LIMIT = 2**24
_STRIDE = 128


def model_limit(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT


def choose_max_length(settings: Settings, config: Any, resumed: Checkpoint | None) -> int:
    """Chooses the token limit of a row, which a lack of memory may lower. A resumed run keeps its own."""
    most = model_limit(config)
    if settings.max_length and settings.max_length > most:
        cause = (
            f"`{settings.model}` has only {most} positions, fewer than `--max-length {settings.max_length}`"
        )
        raise Failure(cause, blame="input", hint=f"give `--max-length {most}` or less")
    if settings.max_length:
        return settings.max_length
    if resumed:
        return resumed.max_length or min(most, _FORMAT_1_LENGTH)
    return most


def longest_that_fits(longest_row: int, fits: Callable[[int], bool]) -> int | None:
    """Returns the largest limit below `longest_row` at which the run fits in memory, if there is one."""
    limits = range(_STRIDE, longest_row, _STRIDE)
    fitting = bisect_left(limits, True, key=lambda limit: not fits(limit))
    return limits[fitting - 1] if fitting else None


def require_most_rows_whole(corpora: list[Corpus], max_length: int, limited_by: str, advice: str) -> None:
    """Refuses data of which more than 5% would be truncated or left out. `advice` starts the hint."""
    for corpus in corpora:
        rows = corpus.report["rows"]
        if corpus.too_long > MOST_CUT * rows:
            cause = (
                f"{corpus.too_long:,} of {rows:,} rows would be truncated or left out: {limited_by} "
                f"{max_length:,} tokens, and the longest row has {corpus.longest_row:,}"
            )
            hint = f"{advice}; or accept the loss with `--max-length {max_length}`"
            raise Failure(cause, blame="input", hint=hint)
