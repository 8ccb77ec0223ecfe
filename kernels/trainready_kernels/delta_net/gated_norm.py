"""The RMSNorm of each head, times the SiLU of a gate, in Triton."""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels.launch import TILE_ELEMENTS, Tile, ceil_div, launch


@triton.jit(do_not_specialize=["row_count", "heads"])
def _gated_norm(
    x_ptr: tl.tensor, gate_ptr: tl.tensor, weight_ptr: tl.tensor, out_ptr: tl.tensor,
    row_count: tl.tensor, heads: tl.tensor, x_stride: tl.tensor, gate_stride: tl.tensor,
    out_stride: tl.tensor, eps: tl.tensor,
    BACKWARD: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of some tokens. Backward, `out` arrives holding its own gradient."""
    rows = (tl.program_id(0) // heads).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    within = tl.arange(0, COLUMNS)[None, :]
    columns, inside = tl.program_id(0) % heads * DIM + within, (rows < row_count) & (within < DIM)
    x_ptr += rows * x_stride + columns
    gate_ptr += rows * gate_stride + columns
    out_ptr += rows * out_stride + columns

    x, gate = tl.load(x_ptr, inside, 0.0).to(tl.float32), tl.load(gate_ptr, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + within, within < DIM, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + eps)
    normalised, share = x * inverse_rms, tl.sigmoid(gate)
    if BACKWARD:
        grad = tl.load(out_ptr, inside, 0.0).to(tl.float32) * weight
        grad_normalised = grad * gate * share
        along_x = tl.sum(grad_normalised * normalised, 1)[:, None] / DIM
        tl.store(x_ptr, (grad_normalised - along_x * normalised) * inverse_rms, inside)
        tl.store(gate_ptr, grad * normalised * share * (1 + gate * (1 - share)), inside)
    tl.store(out_ptr, normalised * weight * gate * share, inside)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    _launch(x, gate, weight, eps, out, backward=False)


def gated_norm_backward(x: Tensor, gate: Tensor, weight: Tensor, eps: float, grad: Tensor) -> None:
    _launch(x, gate, weight, eps, grad, backward=True)


def _launch(x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor, *, backward: bool) -> None:
    dim = len(weight)
    if dim > TILE_ELEMENTS:
        raise ValueError(f"gated_norm takes heads of at most {TILE_ELEMENTS} columns, not {dim}")
    heads, tile = x.shape[1] // dim, Tile.for_width(dim)
    arguments = x, gate, weight, out, len(x), heads, x.stride(0), gate.stride(0), out.stride(0), float(eps)
    launch(_gated_norm, ceil_div(len(x), tile.rows) * heads, tile, *arguments, BACKWARD=backward, DIM=dim)
