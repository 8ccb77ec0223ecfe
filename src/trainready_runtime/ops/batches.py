"""What is computed at a time, and how a step's rows are divided into that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainready_runtime.data.examples import Example, Row

# On the generic path a row joins longer ones only while it is at least this share of their length.
_LEAST_FILL = 0.7


@dataclass(frozen=True)
class Batch:
    """Examples end to end, with no padding. Each stops where it has nothing more to predict."""

    tokens: Tensor
    positions: Tensor  # within each example
    boundaries: Tensor  # int32: where each example starts, and the last one ends
    predicting: Tensor  # the places whose next token is trained
    targets: Tensor  # those tokens
    lengths: tuple[int, ...]
    target_counts: tuple[int, ...]

    def to(self, device: torch.device) -> Batch:
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=device.type == "cuda")
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, **moved)


def pack(examples: Sequence[Example]) -> Batch:
    lengths = [int(np.flatnonzero(example.trained)[-1]) for example in examples]
    cut = list(zip(examples, lengths, strict=True))
    predicting = np.flatnonzero(np.concatenate([example.trained[1 : n + 1] for example, n in cut]))
    following = np.concatenate([example.tokens[1 : n + 1] for example, n in cut])
    return Batch(
        tokens=torch.from_numpy(np.concatenate([example.tokens[:n] for example, n in cut])),
        positions=torch.from_numpy(np.concatenate([np.arange(n) for n in lengths])),
        boundaries=torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32),
        predicting=torch.from_numpy(predicting),
        targets=torch.from_numpy(following[predicting]),
        lengths=tuple(lengths),
        target_counts=tuple(int(example.trained[1:].sum()) for example in examples),
    )


def continued(prompt: Sequence[int], answer: Sequence[int]) -> Example:
    return Example(
        np.array([*prompt, *answer], np.int64), np.arange(len(prompt) + len(answer)) >= len(prompt)
    )


def size(row: Row) -> int:
    return sum(map(len, row.examples))


def packed_groups(rows: Sequence[Row], tokens: int) -> list[list[Row]]:
    """First fit, longest first. A row is never divided: one that is too long stands alone."""
    groups: list[list[Row]] = []
    room: list[int] = []
    for row in sorted(rows, key=size, reverse=True):
        length = size(row)
        place = next((place for place, left in enumerate(room) if left >= length), len(groups))
        if place == len(groups):
            groups.append([])
            room.append(tokens)
        groups[place].append(row)
        room[place] -= length
    return groups


def padded_groups(rows: Sequence[Row], tokens: int) -> list[list[Row]]:
    """Rows of like length, within `tokens` once they are padded to the longest."""

    def width(row: Row) -> int:
        return max(map(len, row.examples))

    groups: list[list[Row]] = []
    for row in sorted(rows, key=width, reverse=True):
        widest = width(groups[-1][0]) if groups else 0
        if (
            groups
            and width(row) >= _LEAST_FILL * widest
            and (len(groups[-1]) + 1) * len(row.examples) * widest <= tokens
        ):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def share(rows: Sequence[Row], rank: int, processes: int) -> list[Row]:
    """One process's rows. Each works this out alike, and all get about as many tokens."""
    loads, own = [0] * processes, []
    for row in sorted(rows, key=size, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += size(row)
        if lightest == rank:
            own.append(row)
    return own
