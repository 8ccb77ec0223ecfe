"""Attention's probabilities and the gradient of its scores, computed inside the two matmuls that they need.

The fp32 scores stay in registers. As in FlashAttention, the forward pass supplies each row's log-sum-exp.
"""

# mypy: allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.launch import HOPPER_SHARED_BYTES, Tile, ceil_div, launch, shared_memory_bytes
from trainready_kernels.softmax import KEY_ALIGNMENT, CausalMask

_DEFAULT_TILE, _HOPPER_TILE = Tile(64, 32, warps=4, stages=2), Tile(128, 128, warps=8, stages=4)
DEPTH = 32  # of a head's dimensions at a time


class RowSums(NamedTuple):
    """What the softmax's gradient needs of whole rows. Both are contiguous fp32 [tokens, heads]."""

    log_sums: Tensor  # from `causal_softmax`
    output_dots: Tensor  # from `output_dots`


@triton.jit(do_not_specialize=["row_count"])
def _output_dots(
    out_ptr: tl.tensor, grad_ptr: tl.tensor, dots_ptr: tl.tensor, row_count: tl.tensor,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < row_count) & (columns < DIM)
    out = tl.load(out_ptr + rows * DIM + columns, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_ptr + rows * DIM + columns, inside, 0.0).to(tl.float32)
    tl.store(dots_ptr + rows, tl.sum(out * grad, 1)[:, None], rows < row_count)


@triton.jit
def scores_and_gradient(
    q_rows: tl.tensor, grad_rows: tl.tensor, k_rows: tl.tensor, v_rows: tl.tensor, dim: tl.tensor,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns a tile of q·kᵀ and one of grad·vᵀ, given a pointer to each of their rows."""
    scores = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, dim, DEPTH):
        across, down = start + tl.arange(0, DEPTH)[None, :], start + tl.arange(0, DEPTH)[:, None]
        scores = tl.dot(tl.load(q_rows[:, None] + across), tl.load(k_rows[None, :] + down), scores)
        grad = tl.dot(tl.load(grad_rows[:, None] + across), tl.load(v_rows[None, :] + down), grad)
    return scores, grad


@triton.jit(do_not_specialize=["query_start", "row_count", "key_start", "key_groups"])
def _score_gradient(
    q_ptr: tl.tensor, grad_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, log_sums_ptr: tl.tensor,
    dots_ptr: tl.tensor, first_keys_ptr: tl.tensor, probabilities_ptr: tl.tensor, grad_scores_ptr: tl.tensor,
    query_start: tl.tensor, row_count: tl.tensor, key_start: tl.tensor, key_groups: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, ALIGNMENT: tl.constexpr,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    width, tiles_down = key_groups * ALIGNMENT, tl.cdiv(row_count, ROWS)
    kv_head, tile = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS
    first_row, first_column = tile % tiles_down * ROWS, tile // tiles_down * COLUMNS
    rows, columns = first_row + tl.arange(0, ROWS), first_column + tl.arange(0, COLUMNS)
    # Past the end, the last row and column are read again. That is faster than masks, and nothing is stored.
    own_rows, own_columns = tl.minimum(rows, row_count - 1), tl.minimum(columns, width - 1)
    queries, keys = query_start + own_rows // GROUP, key_start + columns
    first_keys = tl.load(first_keys_ptr + queries).to(tl.int32)

    # A tile that the mask hides altogether skips the matmuls.
    too_late = key_start + first_column > tl.max(queries, 0)
    too_early = key_start + first_column + COLUMNS <= tl.min(first_keys, 0)
    row_starts = (kv_head * row_count + own_rows) * DIM
    key_starts = (own_columns * KV_HEADS + kv_head) * DIM
    scores, grad = scores_and_gradient(
        q_ptr + row_starts, grad_ptr + row_starts, k_ptr + key_starts, v_ptr + key_starts,
        tl.where(too_late | too_early, 0, DIM), DEPTH, ROWS, COLUMNS,
    )  # fmt: skip

    heads = (queries * KV_HEADS + kv_head) * GROUP + own_rows % GROUP
    visible = (keys[None, :] >= first_keys[:, None]) & (keys[None, :] <= queries[:, None])
    probabilities = tl.exp(tl.where(visible, scores - tl.load(log_sums_ptr + heads)[:, None], -float("inf")))
    grad_scores = probabilities * (grad - tl.load(dots_ptr + heads)[:, None])
    tile_start = (kv_head * row_count + first_row).to(tl.int64) * width
    places = tl.arange(0, ROWS)[:, None] * width + columns[None, :]
    inside = (rows < row_count)[:, None] & (columns < width)[None, :]
    tl.store(probabilities_ptr + tile_start + places, probabilities, inside)
    tl.store(grad_scores_ptr + tile_start + places, grad_scores, inside)


def takes(dtype: torch.dtype, head_dim: int) -> bool:
    """Whether `score_gradient` can compute such heads, on a GPU with matrix units."""
    return dtype.itemsize == 2 and head_dim % DEPTH == 0


def output_dots(out: Tensor, grad: Tensor) -> Tensor:
    """Returns the dot product of each head of attention's output [tokens, heads, dim] with its gradient."""
    dots, dim = out.new_empty(out.shape[:2], dtype=torch.float32), out.shape[2]
    tile, arguments = Tile.for_width(dim), (out.contiguous(), grad.contiguous(), dots, dots.numel())
    assert dim <= tile.columns
    launch(_output_dots, ceil_div(dots.numel(), tile.rows), tile, *arguments, DIM=dim)
    return dots


def score_gradient(
    queries: Tensor, grad: Tensor, k: Tensor, v: Tensor, sums: RowSums, mask: CausalMask
) -> tuple[Tensor, Tensor]:
    """Returns what `causal_softmax_backward` does.

    The scaled queries and the output's gradient are [kv_heads, queries * heads of a group, dim]. k and v are
    the mask's keys, as [keys, kv_heads, dim].
    """
    (kv_heads, rows, dim), width = queries.shape, len(k)
    assert width % KEY_ALIGNMENT == 0 and k.numel() < 2**31
    probabilities, grad_scores = (queries.new_empty(kv_heads, rows, width) for _ in range(2))
    tile = _HOPPER_TILE if shared_memory_bytes(k.device) > HOPPER_SHARED_BYTES else _DEFAULT_TILE
    launch(
        _score_gradient, kv_heads * ceil_div(rows, tile.rows) * ceil_div(width, tile.columns), tile,
        queries.contiguous(), grad.contiguous(), k.contiguous(), v.contiguous(), *sums, mask.first_keys,
        probabilities, grad_scores, mask.queries.start, rows, mask.keys.start, width // KEY_ALIGNMENT,
        KV_HEADS=kv_heads, GROUP=sums.log_sums.shape[1] // kv_heads, DIM=dim, ALIGNMENT=KEY_ALIGNMENT,
        DEPTH=DEPTH,
    )  # fmt: skip
    return probabilities, grad_scores
