"""Grouped matmuls in Triton: each expert's rows meet that expert's matrix, in one launch.

The groups' sizes stay on the device, so the host never waits. Nothing is added with atomics, so the results
are the same in every run. `trainready_kernels.reference_experts` defines what is computed.
"""

# mypy: allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels import expert_glu
from trainready_kernels.experts import RANK_STEP, ExpertOps, LowRank, Rows
from trainready_kernels.launch import HOPPER_SHARED_BYTES, Tile, ceil_div, launch, shared_memory_bytes


class MatmulTile(NamedTuple):
    tile: Tile  # of the output
    depth: int  # columns of the input that one turn of the loop takes


class Tiles(NamedTuple):
    frozen: MatmulTile
    low_rank: MatmulTile
    factor_gradient: Tile


MODEST = Tiles(
    frozen=MatmulTile(Tile(64, 128, warps=4, stages=2), 32),
    low_rank=MatmulTile(Tile(64, RANK_STEP, warps=4, stages=2), 64),
    factor_gradient=Tile(32, 64, warps=4, stages=2),
)
# For 16-bit numbers on a GPU with much shared memory: the fastest of ten each on an H200.
LARGE = Tiles(
    frozen=MatmulTile(Tile(128, 256, warps=8, stages=4), 64),
    low_rank=MatmulTile(Tile(32, RANK_STEP, warps=2, stages=4), 128),
    factor_gradient=Tile(128, 64, warps=4, stages=3),
)
_COPY = Tile(32, 64, warps=4)


@triton.jit(do_not_specialize=["starts_ptr", "experts"])
def _grouped_matmul(
    x_ptr: tl.tensor, x_index_ptr: tl.tensor, weight_ptr: tl.tensor, starts_ptr: tl.tensor,
    out_ptr: tl.tensor, out_index_ptr: tl.tensor, low_ptr: tl.tensor, factors_ptr: tl.tensor,
    bias_ptr: tl.tensor, experts: tl.tensor, inputs: tl.tensor, outputs: tl.tensor,
    expert_stride: tl.tensor, output_stride: tl.tensor, input_stride: tl.tensor, scale: tl.tensor,
    RANK: tl.constexpr, WHOLE_TURNS: tl.constexpr, MAX_EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Expert e's tiles of rows are numbered from `starts[e] // ROWS + e`, which leaves enough for each."""
    tiles_across = (outputs - 1) // COLUMNS + 1
    tile, each = tl.program_id(0) // tiles_across, tl.arange(0, MAX_EXPERTS)
    first_tiles = tl.load(starts_ptr + each, each < experts, 0).to(tl.int32) // ROWS + each
    expert = tl.max(tl.where((each < experts) & (first_tiles <= tile), each, 0))
    start, end = tl.load(starts_ptr + expert).to(tl.int32), tl.load(starts_ptr + expert + 1).to(tl.int32)
    first = start + (tile - start // ROWS - expert) * ROWS
    if (first < start) | (first >= end):
        return

    pairs = first + tl.arange(0, ROWS)
    columns = tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live, in_columns, depths = pairs < end, columns < outputs, tl.arange(0, DEPTH)
    # Rows past the group's end read row 0, which spares the loop a mask. They are not stored.
    x_ptr += tl.load(x_index_ptr + pairs, live, 0)[:, None] * inputs + depths[None, :]
    weight_ptr += expert.to(tl.int64) * expert_stride
    weight_ptr += columns * output_stride + depths[:, None] * input_stride
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, inputs, DEPTH):
        if WHOLE_TURNS:
            x, weight = tl.load(x_ptr), tl.load(weight_ptr, in_columns, 0.0)
        else:
            left = depths < inputs - done
            x, weight = (
                tl.load(x_ptr, left[None, :], 0.0),
                tl.load(weight_ptr, left[:, None] & in_columns, 0.0),
            )
        total = tl.dot(x, weight, total, input_precision="ieee")
        x_ptr += DEPTH
        weight_ptr += DEPTH * input_stride

    if low_ptr is not None:
        factors_ptr += expert.to(tl.int64) * RANK * outputs
        for done in range(0, RANK, 16):
            ranks = done + tl.arange(0, 16)
            low = tl.load(low_ptr + pairs[:, None] * RANK + ranks[None, :], live[:, None], 0.0)
            factors = tl.load(factors_ptr + ranks[:, None] * outputs + columns, in_columns, 0.0)
            total = tl.dot(low, factors, total, input_precision="ieee")
    if bias_ptr is not None:
        total += tl.load(bias_ptr + expert * outputs + columns, in_columns, 0.0).to(tl.float32)
    out_rows = tl.load(out_index_ptr + pairs, live, 0)[:, None]
    tl.store(out_ptr + out_rows * outputs + columns, total * scale, live[:, None] & in_columns)


@triton.jit
def _factor_gradient(
    out_ptr: tl.tensor, narrow_ptr: tl.tensor, wide_ptr: tl.tensor, wide_index_ptr: tl.tensor,
    starts_ptr: tl.tensor, dim: tl.tensor, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums over all pairs of one expert, for 16 ranks and a tile of columns."""
    tiles_across = (dim - 1) // COLUMNS + 1
    columns = tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS)
    expert, part = tl.program_id(0) // tiles_across // (RANK // 16), tl.program_id(0) // tiles_across
    ranks = part % (RANK // 16) * 16 + tl.arange(0, 16)[None, :]
    start, end = tl.load(starts_ptr + expert).to(tl.int32), tl.load(starts_ptr + expert + 1).to(tl.int32)
    total = tl.zeros((COLUMNS, 16), tl.float32)
    for first in range(start, end, ROWS):
        pairs = first + tl.arange(0, ROWS)
        live = pairs < end
        rows = tl.load(wide_index_ptr + pairs, live, 0)[:, None]
        wide = tl.load(
            wide_ptr + rows * dim + columns[None, :], live[:, None] & (columns < dim)[None, :], 0.0
        )
        narrow = tl.load(narrow_ptr + pairs[:, None] * RANK + ranks, live[:, None], 0.0)
        total = tl.dot(tl.trans(wide), narrow, total, input_precision="ieee")
    out_ptr += expert.to(tl.int64) * RANK * dim
    tl.store(out_ptr + ranks * dim + columns[:, None], total, (columns < dim)[:, None])


@triton.jit
def _copy_factor(
    source_ptr: tl.tensor, target_ptr: tl.tensor, experts: tl.tensor, dim: tl.tensor,
    source_expert_stride: tl.tensor, source_rank_stride: tl.tensor, source_stride: tl.tensor,
    target_expert_stride: tl.tensor, target_rank_stride: tl.tensor, target_stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile spans experts and columns, so that both layouts are accessed in whole cache lines."""
    tiles_across, tiles_down = (dim - 1) // COLUMNS + 1, (experts - 1) // ROWS + 1
    columns = tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    each = tl.program_id(0) // tiles_across % tiles_down * ROWS + tl.arange(0, ROWS)[:, None]
    rank, inside = tl.program_id(0) // tiles_across // tiles_down, (each < experts) & (columns < dim)
    source_ptr += each * source_expert_stride + rank * source_rank_stride + columns * source_stride
    target_ptr += each * target_expert_stride + rank * target_rank_stride + columns * target_stride
    tl.store(target_ptr, tl.load(source_ptr, inside, 0.0), inside)


def matmul(
    x: Rows,
    weight: Tensor,
    starts: Tensor,
    out: Rows,
    *,
    scale: float = 1.0,
    low_rank: LowRank | None = None,
    bias: Tensor | None = None,
) -> None:
    """`weight` may have any strides. All other tensors are contiguous."""
    experts, outputs, inputs = weight.shape
    tiles = _tiles(weight)
    tile, depth = tiles.low_rank if outputs <= 2 * RANK_STEP else tiles.frozen
    programs = (len(x.indices) // tile.rows + experts) * ceil_div(outputs, tile.columns)
    tensors = x.indices, weight, starts, *out, *(low_rank or (None, None)), bias
    launch(
        _grouped_matmul,
        programs,
        tile,
        x.matrix,
        *tensors,
        experts,
        inputs,
        outputs,
        *weight.stride(),
        float(scale),
        RANK=low_rank.rows.shape[1] if low_rank else 0,
        WHOLE_TURNS=inputs % depth == 0,
        MAX_EXPERTS=max(128, 1 << (experts - 1).bit_length()),
        DEPTH=depth,
    )


def factor_gradient(narrow: Tensor, wide: Rows, starts: Tensor) -> Tensor:
    experts, rank, dim = len(starts) - 1, narrow.shape[1], wide.matrix.shape[1]
    out, tile = narrow.new_empty(experts, rank, dim, dtype=torch.float32), _tiles(narrow).factor_gradient
    programs = experts * (rank // RANK_STEP) * ceil_div(dim, tile.columns)
    launch(_factor_gradient, programs, tile, out, narrow, *wide, starts, dim, RANK=rank)
    return out


def copy_factor(source: Tensor, target: Tensor) -> None:
    if source.stride(2) == target.stride(2):
        target.copy_(source)
        return
    experts, rank, dim = source.shape
    programs = rank * ceil_div(experts, _COPY.rows) * ceil_div(dim, _COPY.columns)
    launch(_copy_factor, programs, _COPY, source, target, experts, dim, *source.stride(), *target.stride())


def _tiles(like: Tensor) -> Tiles:
    if like.itemsize == 2 and shared_memory_bytes(like.device) > HOPPER_SHARED_BYTES:
        return LARGE
    return MODEST


OPS = ExpertOps(matmul, factor_gradient, copy_factor, expert_glu.glu, expert_glu.glu_backward)
