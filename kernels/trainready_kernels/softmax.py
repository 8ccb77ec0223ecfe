"""The masked softmax of attention's scores and its gradient, for heads that no fused attention takes."""

# mypy: allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.launch import Tile, launch

KEY_ALIGNMENT = 8  # the number of keys is a multiple of this, so that rows load as vectors
# Long rows get wide tiles. Fewer are then in flight at once, and the second pass finds them in the cache.
LONG_ROW = 6144
_TILE, _WIDE_TILE = Tile(rows=1, columns=1024, warps=4), Tile(rows=1, columns=8192)
# The forward pass takes a whole row at once, if one of these is wide enough.
WHOLE_ROW_TILES = Tile(rows=1, columns=2048, warps=4), Tile(rows=1, columns=8192), Tile(rows=1, columns=16384)


class CausalMask(NamedTuple):
    """Query i sees the keys from `first_keys[i]` to i. Both are indices into the packed batch."""

    first_keys: Tensor
    queries: slice  # those that the scores have, and likewise the keys
    keys: slice


@triton.jit(do_not_specialize=["query_start", "queries", "group", "kv_heads", "key_start", "key_groups"])
def _causal_softmax(
    scores_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, grad_scores_ptr: tl.tensor,
    log_sums_ptr: tl.tensor, first_keys_ptr: tl.tensor, query_start: tl.tensor, queries: tl.tensor,
    group: tl.tensor, kv_heads: tl.tensor, key_start: tl.tensor, key_groups: tl.tensor,
    ALIGNMENT: tl.constexpr, WHOLE_ROW: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one row's probabilities, and also the scores' gradient if it is given theirs."""
    row, width = tl.program_id(0), key_groups * ALIGNMENT
    query = query_start + row // group % queries
    first, last = tl.load(first_keys_ptr + query).to(tl.int32) - key_start, query - key_start
    offset = row.to(tl.int64) * width

    if WHOLE_ROW:
        columns = tl.arange(0, COLUMNS)
        scores = _load_visible(scores_ptr + offset, columns, width, first, last, -float("inf"))
        largest = tl.max(scores, 0)
        exponentials = tl.exp(scores - largest)
        total = tl.sum(exponentials, 0)
        tl.store(out_ptr + offset + columns, exponentials * (1 / total), columns < width)
    else:
        largest, total = _two_passes(
            scores_ptr, grad_ptr, out_ptr, grad_scores_ptr, offset, width, first, last, COLUMNS
        )
    if log_sums_ptr is not None:
        head = row // (queries * group) * group + row % group
        tl.store(log_sums_ptr + query * kv_heads * group + head, largest + tl.log(total))


@triton.jit
def _two_passes(
    scores_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, grad_scores_ptr: tl.tensor,
    offset: tl.tensor, width: tl.tensor, first: tl.tensor, last: tl.tensor, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Writes a row's results a tile at a time. Returns its largest score, and the sum of exponentials."""
    # One pass finds the largest score and the sums, rescaling them as the maximum grows.
    largest = tl.load(scores_ptr + offset + last)
    total, weighted = 0.0, 0.0
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        scores = _load_visible(scores_ptr + offset, columns, width, first, last, -float("inf"))
        grown = tl.maximum(largest, tl.max(scores, 0))
        rescale, exponentials = tl.exp(largest - grown), tl.exp(scores - grown)
        total = total * rescale + tl.sum(exponentials, 0)
        if grad_ptr is not None:
            grad = _load_visible(grad_ptr + offset, columns, width, first, last, 0.0)
            weighted = weighted * rescale + tl.sum(exponentials * grad, 0)
        largest = grown

    # The second goes backwards, to begin with what was read last.
    for done in range(0, width, COLUMNS):
        columns = (width - 1) // COLUMNS * COLUMNS - done + tl.arange(0, COLUMNS)
        scores = _load_visible(scores_ptr + offset, columns, width, first, last, -float("inf"))
        probabilities = tl.exp(scores - largest) * (1 / total)
        tl.store(out_ptr + offset + columns, probabilities, columns < width)
        if grad_ptr is not None:
            grad = _load_visible(grad_ptr + offset, columns, width, first, last, 0.0)
            grad_scores = probabilities * (grad - weighted / total)
            tl.store(grad_scores_ptr + offset + columns, grad_scores, columns < width)
    return largest, total


@triton.jit
def _load_visible(
    row_ptr: tl.tensor, columns: tl.tensor, width: tl.tensor, first: tl.tensor, last: tl.tensor,
    hidden: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    values = tl.load(row_ptr + columns, columns < width, 0.0)
    return tl.where((columns >= first) & (columns <= last), values, hidden)


def causal_softmax(scores: Tensor, mask: CausalMask, dtype: torch.dtype, log_sums: Tensor) -> Tensor:
    """Returns the probabilities of contiguous fp32 scores [kv_heads, queries * heads of a group, keys].

    It writes each query's log-sum-exp into its row of `log_sums`, which is fp32 [tokens, heads].
    """
    probabilities = torch.empty_like(scores, dtype=dtype)
    _launch(scores, mask, None, probabilities, None, log_sums)
    return probabilities


def causal_softmax_backward(
    scores: Tensor, mask: CausalMask, grad: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the probabilities and the scores' gradient. `grad` is the probabilities', like `scores`."""
    probabilities, grad_scores = (torch.empty_like(scores, dtype=dtype) for _ in range(2))
    _launch(scores, mask, grad, probabilities, grad_scores, None)
    return probabilities, grad_scores


def _launch(
    scores: Tensor,
    mask: CausalMask,
    grad: Tensor | None,
    out: Tensor,
    grad_scores: Tensor | None,
    log_sums: Tensor | None,
) -> None:
    kv_heads, rows, width = scores.shape
    assert width % KEY_ALIGNMENT == 0
    queries = mask.queries.stop - mask.queries.start
    places = mask.queries.start, queries, rows // queries, kv_heads, mask.keys.start, width // KEY_ALIGNMENT
    arguments = scores, grad, out, grad_scores, log_sums, mask.first_keys, *places
    whole = next((tile for tile in WHOLE_ROW_TILES if tile.columns >= width and grad is None), None)
    tile = whole or (_WIDE_TILE if width >= LONG_ROW else _TILE)
    launch(_causal_softmax, kv_heads * rows, tile, *arguments, ALIGNMENT=KEY_ALIGNMENT, WHOLE_ROW=bool(whole))
