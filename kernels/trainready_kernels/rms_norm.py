"""RMSNorm in Triton."""

# mypy: allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels import Residual
from trainready_kernels.arguments import check_rms_norm
from trainready_kernels.launch import Tile, as_rows, ceil_div, launch

# A program of the weight's gradient sums this many tiles, each at most this wide.
_TILES_PER_SUM = 4
_SUM_COLUMNS = 128


@triton.jit(do_not_specialize=["row_count"])
def _rms_norm_forward(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor, residual_out_ptr: tl.tensor,
    residual_ptr: tl.tensor, inverse_rms_ptr: tl.tensor, row_count: tl.tensor, x_stride: tl.tensor,
    out_stride: tl.tensor, eps: tl.tensor, branch_scale: tl.tensor, output_scale: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < row_count

    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(x_ptr + rows * x_stride + columns, live & (columns < WIDTH), 0.0).to(tl.float32)
        squares += x * x
    inverse_rms = tl.rsqrt(tl.where(live, tl.sum(squares, 1)[:, None] / WIDTH + eps, 1.0))
    tl.store(inverse_rms_ptr + rows, inverse_rms, live)

    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = live & (columns < WIDTH)
        x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
        weight = tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
        if residual_out_ptr is not None:
            tl.store(residual_out_ptr + rows * WIDTH + columns, x, inside)
        # Llama rounds before it scales.
        out = (x * inverse_rms).to(x_ptr.dtype.element_ty).to(tl.float32) * weight
        if residual_ptr is not None:
            residual = tl.load(residual_ptr + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
            out = (residual + out * branch_scale) * output_scale
        tl.store(out_ptr + rows * out_stride + columns, out, inside)


@triton.jit(do_not_specialize=["row_count"])
def _rms_norm_input_gradient(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, inverse_rms_ptr: tl.tensor, grad_ptr: tl.tensor,
    grad_x_ptr: tl.tensor, row_count: tl.tensor, x_stride: tl.tensor, grad_stride: tl.tensor,
    grad_x_stride: tl.tensor,
    IN_PLACE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < row_count
    inverse_rms = tl.load(inverse_rms_ptr + rows, live, 0.0)

    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = live & (columns < WIDTH)
        x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        weight = tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
        products += grad * weight * x
    # Scaling x does not change the output, so the gradient's component along x is removed.
    along_x = tl.sum(products, 1)[:, None] * inverse_rms * inverse_rms / WIDTH

    for tile in range((WIDTH - 1) // COLUMNS, -1, -1):  # backwards: the last tile is still in the cache
        start = tile * COLUMNS
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = live & (columns < WIDTH)
        x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        weight = tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
        grad_x = (grad * weight - along_x * x) * inverse_rms
        if IN_PLACE:
            normalised = (x * inverse_rms).to(x_ptr.dtype.element_ty).to(tl.float32)
            tl.store(grad_ptr + rows * grad_stride + columns, normalised * weight, inside)
            grad_x += tl.load(grad_x_ptr + rows * grad_x_stride + columns, inside, 0.0).to(tl.float32)
        tl.store(grad_x_ptr + rows * grad_x_stride + columns, grad_x, inside)


@triton.jit(do_not_specialize=["row_count"])
def _rms_norm_weight_gradient(
    x_ptr: tl.tensor, inverse_rms_ptr: tl.tensor, grad_ptr: tl.tensor, sums_ptr: tl.tensor,
    row_count: tl.tensor, x_stride: tl.tensor, grad_stride: tl.tensor,
    WIDTH: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sums each group of rows separately, since atomic additions would differ from run to run."""
    tiles_across = (WIDTH + COLUMNS - 1) // COLUMNS
    group = (tl.program_id(0) // tiles_across).to(tl.int64)
    columns = tl.program_id(0) % tiles_across * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(TILES):
        rows = (group * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (rows < row_count) & (columns < WIDTH)
        x = tl.load(x_ptr + rows * x_stride + columns, inside, 0.0).to(tl.float32)
        grad = tl.load(grad_ptr + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
        products += grad * x * tl.load(inverse_rms_ptr + rows, rows < row_count, 0.0)
    tl.store(sums_ptr + group * WIDTH + columns, tl.sum(products, 0)[None, :], columns < WIDTH)


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, residual_out: Tensor | None) -> Tensor:
    return _launch_forward(x, weight, eps, out, residual_out, None)


def norm_and_add(x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Residual) -> Tensor:
    return _launch_forward(x, weight, eps, out, None, residual)


def _launch_forward(
    x: Tensor, weight: Tensor, eps: float, out: Tensor, residual_out: Tensor | None, residual: Residual | None
) -> Tensor:
    row_count, width = x.shape
    inverse_rms = x.new_empty(row_count, dtype=torch.float32)
    tile = Tile.for_width(width)
    hidden, scales = None, (1.0, 1.0)
    if residual:
        hidden = residual.hidden.contiguous()
        scales = float(residual.branch_scale), float(residual.output_scale)
    tensors = x, weight, out, residual_out, hidden, inverse_rms
    arguments = *tensors, row_count, x.stride(0), out.stride(0), eps, *scales
    launch(_rms_norm_forward, ceil_div(row_count, tile.rows), tile, *arguments, WIDTH=width)
    return inverse_rms


def norm_backward(x: Tensor, weight: Tensor, inverse_rms: Tensor, grad: Tensor, total: Tensor) -> None:
    _launch_gradient(x, weight, inverse_rms, grad, total, in_place=True)


def norm_gradient(x: Tensor, weight: Tensor, inverse_rms: Tensor, grad: Tensor, out: Tensor) -> None:
    _launch_gradient(x, weight, inverse_rms, grad, out, in_place=False)


def _launch_gradient(
    x: Tensor, weight: Tensor, inverse_rms: Tensor, grad: Tensor, total: Tensor, *, in_place: bool
) -> None:
    row_count, width = x.shape
    tile = Tile.for_width(width)
    arguments = x, weight, inverse_rms, grad, total, row_count, x.stride(0), grad.stride(0), total.stride(0)
    programs = ceil_div(row_count, tile.rows)
    launch(_rms_norm_input_gradient, programs, tile, *arguments, IN_PLACE=in_place, WIDTH=width)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = x.new_empty(x.shape)
        x, weight = as_rows(x), weight.contiguous()
        ctx.save_for_backward(x, weight, norm(x, weight, eps, as_rows(out), None))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        wants_x, wants_weight, _ = ctx.needs_input_grad
        grad_rows, grad_x = as_rows(grad), None
        if wants_x:
            grad_x = x.new_empty(grad.shape)
            norm_gradient(x, weight, inverse_rms, grad_rows, as_rows(grad_x))
        grad_weight = _weight_gradient(x, inverse_rms, grad_rows).to(weight.dtype) if wants_weight else None
        return grad_x, grad_weight, None


def _weight_gradient(x: Tensor, inverse_rms: Tensor, grad: Tensor) -> Tensor:
    row_count, width = x.shape
    tile = Tile.for_width(width, _SUM_COLUMNS)
    sums = inverse_rms.new_empty(ceil_div(row_count, _TILES_PER_SUM * tile.rows), width)
    programs = len(sums) * ceil_div(width, tile.columns)
    arguments = x, inverse_rms, grad, sums, row_count, x.stride(0), grad.stride(0)
    launch(_rms_norm_weight_gradient, programs, tile, *arguments, WIDTH=width, TILES=_TILES_PER_SUM)
    return sums.sum(0)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    check_rms_norm(x, weight)
    out: Tensor = _RmsNorm.apply(x, weight, float(eps))  # type: ignore[no-untyped-call]
    return out
