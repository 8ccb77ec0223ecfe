"""Packs examples into batches, and divides a step's rows into micro-batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainready_runtime.data.examples import Example, Row
from trainready_runtime.data.images import StoredImage

# On the generic path a row joins longer ones only while it is at least this share of their length.
_LEAST_FILL = 0.7

Images = tuple[StoredImage, ...]  # of one example, in their order


@dataclass(frozen=True)
class Batch:
    """Examples packed end to end, with no padding. Each is cut after the last token that has a target."""

    tokens: Tensor
    positions: Tensor  # within each example
    boundaries: Tensor  # int32: where each example starts, and the last one ends
    predicting: Tensor  # the indices whose next token is trained
    targets: Tensor  # those tokens
    lengths: tuple[int, ...]
    target_counts: tuple[int, ...]
    images: tuple[Images, ...] = ()  # by example; empty if no example has any

    def to(self, device: torch.device) -> Batch:
        moved: dict[str, Any] = {
            name: value.to(device, non_blocking=device.type == "cuda")
            for name, value in vars(self).items()
            if isinstance(value, Tensor)
        }
        return replace(self, **moved)

    def rows_of(self, examples: slice) -> slice:
        """Returns the indices of these examples' tokens."""
        return slice(sum(self.lengths[: examples.start]), sum(self.lengths[: examples.stop]))

    def select(self, examples: slice) -> Batch:
        """Returns some consecutive examples as a batch of their own, without waiting for the device."""
        rows = self.rows_of(examples)
        targets = slice(sum(self.target_counts[: examples.start]), sum(self.target_counts[: examples.stop]))
        return Batch(
            tokens=self.tokens[rows],
            positions=self.positions[rows].clone(),  # Triton would compile again for an unaligned view
            boundaries=self.boundaries[examples.start : examples.stop + 1] - rows.start,
            predicting=self.predicting[targets] - rows.start,
            targets=self.targets[targets],
            lengths=self.lengths[examples],
            target_counts=self.target_counts[examples],
            images=self.images[examples],
        )


def pack(examples: Sequence[Example]) -> Batch:
    lengths = [int(np.flatnonzero(example.trained)[-1]) for example in examples]
    cut = list(zip(examples, lengths, strict=True))
    predicting = np.flatnonzero(np.concatenate([example.trained[1 : n + 1] for example, n in cut]))
    following = np.concatenate([example.tokens[1 : n + 1] for example, n in cut])
    images = tuple(example.cut(n).images for example, n in cut)
    return Batch(
        tokens=torch.from_numpy(np.concatenate([example.tokens[:n] for example, n in cut])),
        positions=torch.from_numpy(np.concatenate([np.arange(n) for n in lengths])),
        boundaries=torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32),
        predicting=torch.from_numpy(predicting),
        targets=torch.from_numpy(following[predicting]),
        lengths=tuple(lengths),
        target_counts=tuple(int(example.trained[1:].sum()) for example in examples),
        images=images if any(images) else (),
    )


def consecutive_groups(lengths: Sequence[int], tokens: int) -> list[slice]:
    """Groups a batch's examples, in their order, by up to `tokens`. A longer one stands alone."""
    starts, filled = [0], 0
    for index, length in enumerate(lengths):
        if filled and filled + length > tokens:
            starts.append(index)
            filled = 0
        filled += length
    return [slice(*ends) for ends in pairwise([*starts, len(lengths)])]


def continued(prompt: Sequence[int], completion: Sequence[int]) -> Example:
    """Returns the example that trains on `completion` after `prompt`."""
    tokens = np.array([*prompt, *completion], np.int64)
    return Example(tokens, np.arange(len(tokens)) >= len(prompt))


def size(row: Row) -> int:
    """Counts the tokens of a row's examples."""
    return sum(map(len, row.examples))


def packed_groups(rows: Sequence[Row], tokens: int) -> list[list[Row]]:
    """Packs rows into micro-batches of up to `tokens`, first fit and longest first. No row is split."""
    groups: list[list[Row]] = []
    free: list[int] = []
    for row in sorted(rows, key=size, reverse=True):
        length = size(row)
        index = next((index for index, left in enumerate(free) if left >= length), len(groups))
        if index == len(groups):
            groups.append([])
            free.append(tokens)
        groups[index].append(row)
        free[index] -= length
    return groups


def padded_groups(rows: Sequence[Row], tokens: int) -> list[list[Row]]:
    """Groups rows of similar length, so that each group has at most `tokens` once it is padded."""

    def longest(row: Row) -> int:
        return max(map(len, row.examples))

    def fits(row: Row, group: list[Row]) -> bool:
        padded_length = longest(group[0])
        padded_tokens = (len(group) + 1) * len(row.examples) * padded_length
        return longest(row) >= _LEAST_FILL * padded_length and padded_tokens <= tokens

    groups: list[list[Row]] = []
    for row in sorted(rows, key=longest, reverse=True):
        if groups and fits(row, groups[-1]):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def share(rows: Sequence[Row], rank: int, processes: int) -> list[Row]:
    """Returns one process's share of the rows. All processes get about the same number of tokens."""
    loads, own = [0] * processes, []
    for row in sorted(rows, key=size, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += size(row)
        if lightest == rank:
            own.append(row)
    return own
