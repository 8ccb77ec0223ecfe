"""Quantises rows to FP8, each with a scale of its own."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.launch import Tile, ceil_div, launch


@triton.jit(do_not_specialize=["row_count"])
def _quantize_rows(
    x_ptr: tl.tensor, out_ptr: tl.tensor, scales_ptr: tl.tensor, row_count: tl.tensor, x_stride: tl.tensor,
    LARGEST: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < row_count

    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + rows * x_stride + columns, live & (columns < WIDTH), 0.0).to(tl.float32)
        peaks = tl.maximum(peaks, tl.abs(x))
    scale = tl.maximum(tl.max(peaks, 1)[:, None] / LARGEST, 1e-30)
    tl.store(scales_ptr + rows, scale, live)

    for tile in range((PADDED - 1) // COLUMNS, -1, -1):  # backwards: the last tile is still in the cache
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + rows * x_stride + columns, live & (columns < WIDTH), 0.0).to(tl.float32)
        tl.store(out_ptr + rows * PADDED + columns, x * (1 / scale), live & (columns < PADDED))


def quantize(x: Tensor, out: Tensor) -> Tensor:
    """Writes x into `out` in FP8, and returns each row's scale, as `reference_passes.quantize` does."""
    row_count, width = x.shape
    scales = x.new_empty(row_count, dtype=torch.float32)
    tile = Tile.for_width(width)
    arguments = x, out, scales, row_count, x.stride(0)
    launch(
        _quantize_rows, ceil_div(row_count, tile.rows), tile, *arguments,
        LARGEST=torch.finfo(out.dtype).max, WIDTH=width, PADDED=out.shape[1],
    )  # fmt: skip
    return scales
