"""The experts' GLU in Triton, with each row weighted by its routing score."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainready_kernels import Activation
from trainready_kernels.experts import ClampedGlu
from trainready_kernels.launch import Tile, ceil_div, launch
from trainready_kernels.swiglu import value_and_slope

_TILE = Tile(8, 128, warps=4)


@triton.jit(do_not_specialize=["row_count"])
def _expert_glu(
    gate_up_ptr: tl.tensor, scores_ptr: tl.tensor, out_ptr: tl.tensor, grad_scores_ptr: tl.tensor,
    row_count: tl.tensor, dim: tl.tensor, alpha: tl.tensor, limit: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """With `grad_scores_ptr` this is the backward pass, in which `out` first holds its own gradient."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < row_count
    scores, grad_scores = tl.load(scores_ptr + rows, live, 0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
    gate_up_ptr, out_ptr = gate_up_ptr + rows * 2 * dim, out_ptr + rows * dim
    for start in range(0, dim, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = live & (columns < dim)
        if ACTIVATION == "clamped":
            both = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
            gate_up = tl.load(gate_up_ptr + both, live & (both < 2 * dim), 0.0).to(tl.float32)
            gate, up = tl.split(tl.reshape(gate_up, (ROWS, COLUMNS, 2)))
            activated, slope = value_and_slope(alpha * tl.where(gate > limit, limit, gate), "silu")
            activated, slope = activated * (1 / alpha), tl.where(gate > limit, 0.0, slope)
            up_slope = tl.where(tl.abs(up) > limit, 0.0, activated)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        else:
            gate = tl.load(gate_up_ptr + columns, inside, 0.0).to(tl.float32)
            up = tl.load(gate_up_ptr + dim + columns, inside, 0.0).to(tl.float32)
            activated, slope = value_and_slope(gate, ACTIVATION)
            up_slope = activated

        if grad_scores_ptr is not None:
            grad = tl.load(out_ptr + columns, inside, 0.0).to(tl.float32)
            grad_scores += grad * activated * up
            grad_gate, grad_up = grad * scores * up * slope, grad * scores * up_slope
            if ACTIVATION == "clamped":
                tl.store(gate_up_ptr + both, tl.interleave(grad_gate, grad_up), live & (both < 2 * dim))
            else:
                tl.store(gate_up_ptr + columns, grad_gate, inside)
                tl.store(gate_up_ptr + dim + columns, grad_up, inside)
        tl.store(out_ptr + columns, activated * up * scores, inside)
    if grad_scores_ptr is not None:
        tl.store(grad_scores_ptr + rows, tl.sum(grad_scores, 1, keep_dims=True), live)


def glu(gate_up: Tensor, scores: Tensor, activation: Activation | ClampedGlu) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    _launch(gate_up, scores, activation, out, None)
    return out


def glu_backward(
    gate_up: Tensor, scores: Tensor, activation: Activation | ClampedGlu, grad: Tensor
) -> Tensor:
    grad_scores = torch.empty_like(scores)
    _launch(gate_up, scores, activation, grad, grad_scores)
    return grad_scores


def _launch(
    gate_up: Tensor,
    scores: Tensor,
    activation: Activation | ClampedGlu,
    out: Tensor,
    grad_scores: Tensor | None,
) -> None:
    if isinstance(activation, ClampedGlu):
        name, alpha, limit = "clamped", float(activation.alpha), float(activation.limit)
    else:
        name, alpha, limit = activation, 1.0, 0.0
    arguments = scores, out, grad_scores, *out.shape, alpha, limit
    launch(_expert_glu, ceil_div(len(out), _TILE.rows), _TILE, gate_up, *arguments, ACTIVATION=name)
