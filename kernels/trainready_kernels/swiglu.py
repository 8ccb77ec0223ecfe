"""SwiGLU in Triton, and Gemma's GeGLU. It saves only its inputs for the backward pass."""

# mypy: allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels import Activation
from trainready_kernels.arguments import check_swiglu
from trainready_kernels.launch import as_rows, launch_over_tiles, own_tile


@triton.jit(do_not_specialize=["row_count"])
def _swiglu_forward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, out_ptr: tl.tensor, row_count: tl.tensor, width: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor, out_stride: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = own_tile(width, ROWS, COLUMNS)
    inside = (rows < row_count) & (columns < width)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    activated, _ = value_and_slope(gate, ACTIVATION)
    tl.store(out_ptr + rows * out_stride + columns, activated * up, inside)


@triton.jit(do_not_specialize=["row_count"])
def _swiglu_backward(
    gate_ptr: tl.tensor, up_ptr: tl.tensor, grad_ptr: tl.tensor, grad_gate_ptr: tl.tensor,
    grad_up_ptr: tl.tensor, row_count: tl.tensor, width: tl.tensor, gate_stride: tl.tensor,
    up_stride: tl.tensor, grad_stride: tl.tensor, grad_gate_stride: tl.tensor, grad_up_stride: tl.tensor,
    ACTIVATION: tl.constexpr, RECOMPUTE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = own_tile(width, ROWS, COLUMNS)
    inside = (rows < row_count) & (columns < width)
    gate = tl.load(gate_ptr + rows * gate_stride + columns, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + rows * up_stride + columns, inside, 0.0).to(tl.float32)
    grad = tl.load(grad_ptr + rows * grad_stride + columns, inside, 0.0).to(tl.float32)
    activated, slope = value_and_slope(gate, ACTIVATION)
    tl.store(grad_gate_ptr + rows * grad_gate_stride + columns, grad * up * slope, inside)
    tl.store(grad_up_ptr + rows * grad_up_stride + columns, grad * activated, inside)
    if RECOMPUTE:
        tl.store(grad_ptr + rows * grad_stride + columns, activated * up, inside)


@triton.jit
def value_and_slope(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the activation and its derivative.

    Each activation is x times a CDF, called `share` here. `rise` is x times that CDF's derivative.
    """
    if ACTIVATION == "silu":
        share = _sigmoid(x)
        rise = x * share * (1 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    else:  # (1 + tanh(y)) / 2 is sigmoid(2y)
        share = _sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        rise = x * share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    return x * share, share + rise


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Computes a sigmoid without division. With `tl.sigmoid` the fused backward pass is a fifth slower."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


def glu(gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
    launch_over_tiles(_swiglu_forward, gate, up, out, ACTIVATION=activation)


def glu_backward(gate: Tensor, up: Tensor, activation: Activation, grad: Tensor) -> None:
    launch_over_tiles(_swiglu_backward, gate, up, grad, gate, up, ACTIVATION=activation, RECOMPUTE=True)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = gate.new_empty(gate.shape)
        glu(as_rows(gate), as_rows(up), activation, as_rows(out))
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        gradients = gate.new_empty(gate.shape), up.new_empty(up.shape)
        matrices = map(as_rows, (gate, up, grad, *gradients))
        launch_over_tiles(_swiglu_backward, *matrices, ACTIVATION=ctx.activation, RECOMPUTE=False)
        return *gradients, None


def swiglu(gate: Tensor, up: Tensor, activation: Activation = "silu") -> Tensor:
    check_swiglu(gate, up, activation)
    out: Tensor = _SwiGlu.apply(gate, up, activation)  # type: ignore[no-untyped-call]
    return out
