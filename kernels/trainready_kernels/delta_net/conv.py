"""The causal depthwise convolution, with its SiLU and the L2 norm of q and k, in Triton."""

# mypy: allow-untyped-decorators

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.delta_net import L2_EPS, DeltaHeads
from trainready_kernels.launch import Tile, ceil_div, launch, own_tile

_EPS = tl.constexpr(L2_EPS)
# Tall, so that the rows which each tap reads again are still in the cache.
TILE = Tile(32, 128, warps=8)


@triton.jit(do_not_specialize=["row_count"])
def _conv(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, positions_ptr: tl.tensor, out_ptr: tl.tensor,
    row_count: tl.tensor, width: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor,
    first_value: tl.tensor, BACKWARD: tl.constexpr,
    DIM: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of k, or as many columns. Backward, `out` arrives holding its gradient."""
    tiles_across = (width - 1) // DIM + 1
    rows = (tl.program_id(0) // tiles_across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    first, within = tl.program_id(0) % tiles_across * DIM, tl.arange(0, COLUMNS)[None, :]
    columns = first + within
    in_head = (within < DIM) & (columns < width)
    inside = (rows < row_count) & in_head
    positions = tl.load(positions_ptr + rows, rows < row_count, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for lag in tl.static_range(TAPS):
        x = tl.load(x_ptr + (rows - lag) * x_stride + columns, inside & (positions >= lag), 0.0)
        weight = tl.load(weight_ptr + (TAPS - 1 - lag) * width + columns, in_head, 0.0)
        total += x.to(tl.float32) * weight.to(tl.float32)

    share, out_ptr = tl.sigmoid(total), out_ptr + rows * out_stride + columns
    activated, is_value = total * share, first >= first_value
    inverse_norm = tl.where(is_value, 1.0, tl.rsqrt(tl.sum(activated * activated, 1) + _EPS))[:, None]
    out = activated * inverse_norm
    if BACKWARD:
        grad = tl.load(out_ptr, inside, 0.0).to(tl.float32)
        along_out = tl.where(is_value, 0.0, tl.sum(grad * out, 1))[:, None]
        out = (grad - along_out * out) * inverse_norm * share * (1 + total * (1 - share))
    tl.store(out_ptr, out, inside)


@triton.jit(do_not_specialize=["row_count"])
def _conv_transposed(
    grad_ptr: tl.tensor, weight_ptr: tl.tensor, positions_ptr: tl.tensor, out_ptr: tl.tensor,
    row_count: tl.tensor, width: tl.tensor, grad_stride: tl.tensor, out_stride: tl.tensor,
    TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Gathers each token's gradient from the later tokens of its example."""
    rows, columns = own_tile(width, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for lag in tl.static_range(TAPS):
        same_example = tl.load(positions_ptr + rows + lag, rows + lag < row_count, -1) >= lag
        grad = tl.load(grad_ptr + (rows + lag) * grad_stride + columns, same_example & (columns < width), 0.0)
        weight = tl.load(weight_ptr + (TAPS - 1 - lag) * width + columns, columns < width, 0.0)
        total += grad.to(tl.float32) * weight.to(tl.float32)
    tl.store(out_ptr + rows * out_stride + columns, total, (rows < row_count) & (columns < width))


def conv(x: Tensor, weight: Tensor, heads: DeltaHeads, positions: Tensor, out: Tensor) -> None:
    _launch_by_heads(x, weight, heads, positions, out, backward=False)


def conv_backward(x: Tensor, weight: Tensor, heads: DeltaHeads, positions: Tensor, grad: Tensor) -> None:
    _launch_by_heads(x, weight, heads, positions, grad, backward=True)
    programs = ceil_div(len(x), TILE.rows) * ceil_div(x.shape[1], TILE.columns)
    arguments = weight.contiguous(), positions, x, *x.shape, grad.stride(0), x.stride(0)
    launch(_conv_transposed, programs, TILE, grad, *arguments, TAPS=len(weight))


def _launch_by_heads(
    x: Tensor, weight: Tensor, heads: DeltaHeads, positions: Tensor, out: Tensor, *, backward: bool
) -> None:
    tile = replace(TILE, columns=triton.next_power_of_2(heads.key_dim))
    programs = ceil_div(len(x), tile.rows) * ceil_div(x.shape[1], heads.key_dim)
    tensors = weight.contiguous(), positions, out
    sizes = *x.shape, x.stride(0), out.stride(0), 2 * heads.widths[0]
    launch(_conv, programs, tile, x, *tensors, *sizes, BACKWARD=backward, DIM=heads.key_dim, TAPS=len(weight))
