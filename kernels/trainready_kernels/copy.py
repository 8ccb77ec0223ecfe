"""Copies into columns of a wider matrix with vector loads. torch copies such slices element by element."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.launch import launch_over_tiles, own_tile


@triton.jit(do_not_specialize=["row_count"])
def _copy(
    x_ptr: tl.tensor, out_ptr: tl.tensor, row_count: tl.tensor, width: tl.tensor,
    x_stride: tl.tensor, out_stride: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = own_tile(width, ROWS, COLUMNS)
    inside = (rows < row_count) & (columns < width)
    x = tl.load(x_ptr + rows * x_stride + columns, inside)
    tl.store(out_ptr + rows * out_stride + columns, x, inside)


def copy(x: Tensor, out: Tensor) -> None:
    launch_over_tiles(_copy, x, out)
