"""Finds chat tokens that a base model has never learnt.

Pretraining never shows such a token, so its row stays zero, or gets the same updates as every other unseen
token and ends up like theirs. LoRA on the layers cannot then make the model prefer it to those others, and
a model that cannot write its end-of-turn token never stops.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainready_runtime.data.examples import Row

# Distances are in units of an ordinary row's distance from the mean row. In SmolLM2's base model the
# chat tokens lie about 0.03 from the unused ones. Those that the instruct models of SmolLM2 and Granite
# write lie at 0.07 or more.
_SIMILAR, _IDENTICAL = 0.05, 0.002
_BLANK = 0.01  # of an ordinary row's length
_SAMPLED_ROWS = 2048


@dataclass(frozen=True)
class Usage:
    """The added tokens that the data gives the model to read, and those that it trains it to write."""

    read: frozenset[int]
    written: frozenset[int]


def usage_of(rows: Iterable[Row], added: Collection[int], vocabulary: int) -> Usage:
    read, written = np.zeros(vocabulary, bool), np.zeros(vocabulary, bool)
    for row in rows:
        for example in row.examples:
            read[example.tokens[:-1]] = True
            written[example.tokens[1:][example.trained[1:]]] = True
    return Usage(frozenset(t for t in added if read[t]), frozenset(t for t in added if written[t]))


def find_untrained(embedding: Tensor, head: Tensor, usage: Usage, spare: Collection[int]) -> tuple[int, ...]:
    """Returns the tokens whose rows need training. `spare` are rows that may be unused, to compare with.

    An instruct model also has tokens that it only ever reads, such as the start of a turn, and fine-tuning
    barely moves those. So mere similarity is evidence only for a token that the model must write.
    """
    unwritable = {t for t, distance in _distances(head, usage.written, spare).items() if distance < _SIMILAR}
    read = _distances(embedding, usage.read, spare)
    limit = _SIMILAR if unwritable else _IDENTICAL
    return tuple(sorted(unwritable | {token for token, distance in read.items() if distance < limit}))


def is_blank(rows: Tensor, table: Tensor) -> Tensor:
    """Tells for each of `rows` whether it is nearly zero, compared with the ordinary rows of `table`."""
    blank: Tensor = rows.float().norm(dim=1) < _BLANK * sample(table).norm(dim=1).median()
    return blank


def sample(table: Tensor) -> Tensor:
    """Returns a few thousand evenly spaced rows, in fp32."""
    return table[:: max(1, len(table) // _SAMPLED_ROWS)].float()


def _distances(table: Tensor, tokens: Collection[int], spare: Collection[int]) -> dict[int, float]:
    """Returns each token's distance to the nearest of: another spare row, the mean row, and zero."""
    if not tokens:
        return {}
    ordinary = sample(table)
    mean = ordinary.mean(0)
    unit = (ordinary - mean).norm(dim=1).median()
    own, others = torch.tensor(sorted(tokens)), torch.tensor(sorted(spare))
    references = torch.cat([table[others].float(), mean[None], torch.zeros_like(mean)[None]])
    distances = torch.cdist(
        table[own].float() - mean, references - mean, compute_mode="donot_use_mm_for_euclid_dist"
    )
    distances[:, : len(others)].masked_fill_(own[:, None] == others, torch.inf)
    return dict(zip(own.tolist(), (distances.amin(1) / unit).tolist(), strict=True))
