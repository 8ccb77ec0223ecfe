"""Decides, as pure functions, which blocks are checkpointed and when offloaded tensors move."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

STREAMED_BLOCKS = 3  # whose weights are in VRAM at a time: the one that runs, and the next two


def spread(count: int, among: int) -> set[int]:
    """Picks `count` evenly spaced numbers from `range(among)`."""
    return {index * among // count for index in range(count)}


def checkpointed_blocks(gains: Sequence[float], count: int) -> frozenset[int]:
    """Picks the `count` blocks whose checkpointing gains the most. Among equals, it spaces them evenly."""
    chosen: set[int] = set()
    for gain in sorted(set(gains), reverse=True):
        equals = [block for block, own in enumerate(gains) if own == gain]
        wanted = min(count - len(chosen), len(equals))
        chosen.update(equals[index] for index in spread(wanted, len(equals)))
    return frozenset(chosen)


def offloaded_layers(layers: int, count: int) -> frozenset[int]:
    """Picks `count` layers to offload. The first stays if any does, so that a pass can start at once."""
    return frozenset(range(layers)) - spread(layers - count, layers)


def disk_layers(offloaded: Collection[int], count: int) -> frozenset[int]:
    """Picks `count` of the offloaded layers to read from disk, evenly spaced to keep the drive busy."""
    layers = sorted(offloaded)
    return frozenset(layers[index] for index in spread(count, len(layers)))


class Turn(NamedTuple):
    block: int
    coming: list[int]  # the offloaded blocks, in the order in which they are likely to be needed from now on
    release: bool  # whether its own weights leave VRAM afterwards

    @property
    def fetch(self) -> list[int]:
        """Lists the blocks whose weights should be in VRAM, or on their way, before this one runs."""
        return self.coming[:STREAMED_BLOCKS]


def weight_turns(order: Sequence[int], offloaded: Collection[int]) -> Iterator[Turn]:
    """Schedules the streaming of weights for a pass over the blocks in `order`."""
    coming = [block for block in order if block in offloaded]
    coming += coming[::-1]  # the next pass is likely to run the other way, so the last ones stay for it
    for block in order:
        before, release = coming, False
        if block in offloaded:
            coming = coming[1:]
            release = block not in coming[:STREAMED_BLOCKS]
        yield Turn(block, before, release)


def prefetched_activations(sizes: Sequence[int], budget: int, blocks: int) -> int:
    """Returns how many blocks' activations should be back in VRAM, given the bytes of those still to run.

    It looks less far ahead as the backward pass goes on. At full speed, these copies would delay weights that
    are needed sooner.
    """
    least = min(budget, 2 * max(sizes, default=0))
    left = least + (budget - least) * len(sizes) // blocks
    for count, size in enumerate(sizes):
        left -= size
        if left < 0:
            return count
    return len(sizes)
