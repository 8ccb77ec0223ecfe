"""RMSNorm on each attention head and then RoPE, in one Triton kernel for each direction."""

# mypy: allow-untyped-decorators

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels import HeadNorm
from trainready_kernels.launch import Tile, ceil_div, launch
from trainready_kernels.rope import load_halves


# A row is one head of one token. RoPE pairs a head's two halves, so they are loaded apart.
@triton.jit(do_not_specialize=["row_count", "heads"])
def _head_norm(
    x_ptr: tl.tensor, grad_ptr: tl.tensor, out_ptr: tl.tensor, weight_ptr: tl.tensor, cos_ptr: tl.tensor,
    sin_ptr: tl.tensor, row_count: tl.tensor, heads: tl.tensor, x_stride: tl.tensor, grad_stride: tl.tensor,
    out_stride: tl.tensor, eps: tl.tensor, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Runs forward, or backward if it is given the output's gradient."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS // 2)[None, :]
    inside = (rows < row_count) & (columns < HALF)
    token = (rows // heads).to(tl.int64)
    within_token = rows % heads * (2 * HALF) + columns

    x1, x2 = load_halves(x_ptr + token * x_stride + within_token, inside, HALF)
    mean_square = tl.sum(x1 * x1 + x2 * x2, 1)[:, None] / (2 * HALF)
    inverse_rms = tl.rsqrt(tl.where(rows < row_count, mean_square + eps, 1.0))
    x1, x2 = x1 * inverse_rms, x2 * inverse_rms
    weight1, weight2 = 1.0, 1.0
    if weight_ptr is not None:
        weight1, weight2 = load_halves(weight_ptr + columns, columns < HALF, HALF)
    if cos_ptr is not None:
        cos1, cos2 = load_halves(cos_ptr + token * (2 * HALF) + columns, inside, HALF)
        sin1, sin2 = load_halves(sin_ptr + token * (2 * HALF) + columns, inside, HALF)

    if grad_ptr is None:
        y1, y2 = x1 * weight1, x2 * weight2
        if cos_ptr is not None:
            y1, y2 = y1 * cos1 - y2 * sin1, y2 * cos2 + y1 * sin2
    else:
        y1, y2 = load_halves(grad_ptr + token * grad_stride + within_token, inside, HALF)
        if cos_ptr is not None:
            y1, y2 = y1 * cos1 + y2 * sin2, y2 * cos2 - y1 * sin1
        y1, y2 = y1 * weight1, y2 * weight2
        # Scaling x does not change the output, so the gradient's component along x is removed.
        along_x = tl.sum(y1 * x1 + y2 * x2, 1)[:, None] / (2 * HALF)
        y1, y2 = (y1 - along_x * x1) * inverse_rms, (y2 - along_x * x2) * inverse_rms
    out = out_ptr + token * out_stride + within_token
    tl.store(out, y1, inside)
    tl.store(out + HALF, y2, inside)


def head_norm(x: Tensor, norm: HeadNorm, out: Tensor) -> None:
    _launch(x, norm, None, out)


def head_norm_backward(x: Tensor, norm: HeadNorm, grad: Tensor, out: Tensor) -> None:
    _launch(x, norm, grad, out)


def _launch(x: Tensor, norm: HeadNorm, grad: Tensor | None, out: Tensor) -> None:
    heads = x.shape[1] // norm.dim
    row_count, tile = len(x) * heads, Tile.for_width(norm.dim)
    tables: list[Any] = [table.contiguous() for table in norm.rope] if norm.rope else [None, None]
    strides = x.stride(0), 0 if grad is None else grad.stride(0), out.stride(0)
    arguments = grad, out, norm.weight, *tables, row_count, heads, *strides, norm.eps
    launch(_head_norm, ceil_div(row_count, tile.rows), tile, x, *arguments, HALF=norm.dim // 2)
