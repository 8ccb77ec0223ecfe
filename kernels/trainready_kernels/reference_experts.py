"""The steps of routed experts in plain PyTorch. They loop over the experts, which makes the host wait."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from trainready_kernels import Activation
from trainready_kernels.experts import ClampedGlu, ExpertOps, LowRank, Rows
from trainready_kernels.reference import activate

_GLU_ELEMENTS = 2**22  # at a time, which bounds the fp32 temporaries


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
    """Writes `scale * (x @ weight[e].T + low_rank + bias[e])` for the pairs of each expert `e`.

    Pairs before `starts[0]` and from `starts[-1]` on belong to other experts, and are left alone.
    """
    for expert, pairs in _groups(starts):
        result = torch.nn.functional.linear(
            x.matrix[x.indices[pairs]], weight[expert], None if bias is None else bias[expert]
        )
        if low_rank:
            result.addmm_(low_rank.rows[pairs], low_rank.factors[expert])
        out.matrix[out.indices[pairs]] = result if scale == 1 else result * scale


def factor_gradient(narrow: Tensor, wide: Rows, starts: Tensor) -> Tensor:
    """Returns `narrow.T @ wide` over the pairs of each expert, as fp32 [experts, rank, dim]."""
    result = narrow.new_zeros(len(starts) - 1, narrow.shape[1], wide.matrix.shape[1], dtype=torch.float32)
    for expert, pairs in _groups(starts):
        result[expert] = narrow[pairs].T.float() @ wide.matrix[wide.indices[pairs]].float()
    return result


def copy_factor(source: Tensor, target: Tensor) -> None:
    """Copies [experts, rank, dim] into another dtype or layout. In PEFT's B the experts are adjacent."""
    target.copy_(source)


def glu(gate_up: Tensor, scores: Tensor, activation: Activation | ClampedGlu) -> Tensor:
    """Returns the GLU of each row, multiplied by that row's score."""
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    for rows in _slices(gate_up):
        out[rows] = _weighted_glu(gate_up[rows].float(), scores[rows], activation)
    return out


def glu_backward(
    gate_up: Tensor, scores: Tensor, activation: Activation | ClampedGlu, grad: Tensor
) -> Tensor:
    """Returns the scores' gradient. Overwrites `gate_up` with its gradient, and `grad` with the output."""
    grad_scores = torch.empty_like(scores)
    for rows in _slices(gate_up):
        inputs = [each[rows].detach().float().requires_grad_() for each in (gate_up, scores)]
        with torch.enable_grad():
            out = _weighted_glu(inputs[0], inputs[1], activation)
        gate_up[rows], grad_scores[rows] = torch.autograd.grad(out, inputs, grad[rows].float())
        grad[rows] = out.detach()
    return grad_scores


def _weighted_glu(gate_up: Tensor, scores: Tensor, activation: Activation | ClampedGlu) -> Tensor:
    if isinstance(activation, ClampedGlu):
        gate = gate_up[:, 0::2].clamp(max=activation.limit)
        up = gate_up[:, 1::2].clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + 1) * scores[:, None]
    gate, up = gate_up.chunk(2, 1)
    return activate(gate, activation) * up * scores[:, None]


def _groups(starts: Tensor) -> Iterator[tuple[int, slice]]:
    """Yields each expert that has any pairs, with their range."""
    for expert, (start, end) in enumerate(pairwise(starts.tolist())):
        if end > start:
            yield expert, slice(start, end)


def _slices(matrix: Tensor) -> list[slice]:
    step = max(1, _GLU_ELEMENTS // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


OPS = ExpertOps(matmul, factor_gradient, copy_factor, glu, glu_backward, waits=True)
