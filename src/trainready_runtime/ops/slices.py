"""Divides the queries of a packed batch into the slices that `sliced_attention` takes at a time."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

# A slice is as long as it can be without having more scores than the shortest would have against all keys.
SHORTEST_SLICE, LONGEST_SLICE = 128, 512
ALIGNMENT = 8  # of the number of keys; matrix units and the Triton kernels need it to load vectors


class Slice(NamedTuple):
    """Consecutive queries of a packed batch, and the keys that any of them sees."""

    queries: slice
    keys: slice
    common_start: int  # no query's example or window starts after this key


def slices(lengths: Sequence[int], window: int | None, shortest: int, longest: int) -> Iterator[Slice]:
    starts, tokens = [0, *accumulate(lengths)], sum(lengths)

    def first_key(query: int) -> int:
        example_start = starts[bisect_right(starts, query) - 1]
        return max(example_start, query - window + 1) if window else example_start

    start = 0
    while start < tokens:
        key_start = first_key(start) // ALIGNMENT * ALIGNMENT
        count = longest
        while count > shortest and count * (start + count - key_start) > shortest * tokens:
            count //= 2
        end = min(start + count, tokens)
        yield Slice(slice(start, end), slice(key_start, end + -end % ALIGNMENT), first_key(end - 1))
        start = end
