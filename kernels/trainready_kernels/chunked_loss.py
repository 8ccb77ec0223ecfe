"""A linear layer and its cross-entropy, a chunk of rows at a time, so that the full logits never exist.

The gradients are computed in the forward pass, while a chunk's logits exist; the backward pass only scales
them. Every matmul writes through `out=` or in place, which autocast leaves alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels.arguments import check_linear_cross_entropy
from trainready_kernels.matmul import add_matmul, adds_into_fp32

IGNORED_LABEL = -100
LOGITS_BUDGET_BYTES = 256 * 2**20
# Slices of a chunk or of the weight's gradient that need a temporary copy stay within this.
SCRATCH_BUDGET_BYTES = 64 * 2**20

# Probabilities over a large vocabulary are subnormal in fp16, and the caller's loss scale arrives only after
# they are stored. This scales them up, and cannot overflow the hidden gradient while weights stay under 127.
_FP16_GRADIENT_SCALE = 256.0

# (logits, labels, softcap, gradient_scale) -> each row's fp32 loss, 0 where its label is ignored.
# Unless the scale is None, it also overwrites the logits with their gradient times that scale.
RowLosses = Callable[[Tensor, Tensor, float | None, float | None], Tensor]


def chunked_loss(
    row_losses: RowLosses,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    softcap: float | None = None,
    per_row: bool = False,
    chunk_rows: int | None = None,
    on_logits: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Returns the fp32 sum of the cross-entropies of hidden[N, D] @ weight[V, D].T against labels[N].

    A label of -100 is ignored; any other outside the vocabulary makes the result NaN. The matmuls run in
    autocast's dtype, else in the weight's. `softcap` bounds the logits with a tanh, as Gemma 2 does.
    `per_row` leaves the losses unsummed. `chunk_rows` overrides how many rows of logits exist at a time.
    `on_logits` may read each chunk of logits, without the softcap, before it is overwritten.
    """
    check_linear_cross_entropy(hidden, weight, labels, chunk_rows)
    if not torch.is_grad_enabled():  # `needs_input_grad` does not know about no_grad
        hidden, weight = hidden.detach(), weight.detach()
    if per_row and weight.requires_grad:
        raise ValueError("per_row needs a frozen weight, whose gradient would be summed over the rows")
    dtype = _matmul_dtype(weight)
    vocabulary = len(weight)
    chunk_rows = chunk_rows or rows_within(LOGITS_BUDGET_BYTES, vocabulary * dtype.itemsize)
    if on_logits:
        row_losses = partial(_observed, on_logits, row_losses)
    known = (labels >= 0) & (labels < vocabulary)
    loss: Tensor = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
        hidden, weight, labels.where(known, IGNORED_LABEL), row_losses, softcap, per_row, dtype, chunk_rows
    )
    # Raising on a label outside the vocabulary would make the host wait for the GPU at every step.
    return loss.where((known | (labels == IGNORED_LABEL)).all(), torch.nan)


def _observed(
    on_logits: Callable[[Tensor], None], row_losses: RowLosses, logits: Tensor, *rest: Any
) -> Tensor:
    on_logits(logits)
    return row_losses(logits, *rest)


def scratch_rows(width: int) -> int:
    """Returns how many fp32 rows of this width a temporary may have."""
    return rows_within(SCRATCH_BUDGET_BYTES, width * torch.float32.itemsize)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        row_losses: RowLosses,
        softcap: float | None,
        per_row: bool,
        dtype: torch.dtype,
        chunk_rows: int,
    ) -> Tensor:
        ctx.input_dtypes = hidden.dtype, weight.dtype
        ctx.gradient_scale = _FP16_GRADIENT_SCALE if dtype == torch.float16 else 1.0
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        gradient_scale = ctx.gradient_scale if wants_hidden or wants_weight else None
        grad_hidden = hidden.new_empty(hidden.shape) if wants_hidden else None
        grad_weight = weight.new_zeros(weight.shape, dtype=torch.float32) if wants_weight else None

        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        buffer = hidden.new_empty(min(chunk_rows, len(hidden)), len(weight))
        for start in range(0, len(hidden), chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden) - start])
            losses[rows] = row_losses(logits, labels[rows], softcap, gradient_scale)
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[rows])
            if grad_weight is not None:
                _add_weight_gradient(grad_weight, logits, hidden[rows])

        ctx.save_for_backward(grad_hidden, grad_weight)
        return losses if per_row else losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # As a matrix the factor promotes the result to fp32; as a scalar it would be rounded to 16 bits.
        factor = (grad_loss / ctx.gradient_scale).reshape(-1, 1)

        def scaled(saved: Tensor | None, dtype: torch.dtype) -> Tensor | None:
            if saved is None:
                return None
            return torch.mul(saved, factor, out=torch.empty_like(saved, dtype=dtype))

        grad_hidden, grad_weight = map(scaled, ctx.saved_tensors, ctx.input_dtypes)
        return grad_hidden, grad_weight, None, None, None, None, None, None


def _add_weight_gradient(total: Tensor, grad_logits: Tensor, hidden: Tensor) -> None:
    if adds_into_fp32(hidden.device, hidden.dtype):
        add_matmul(total, grad_logits.T, hidden)
        return
    # A sum over rows can overflow fp16, whatever the loss scale.
    hidden = hidden.float() if hidden.dtype == torch.float16 else hidden
    step = scratch_rows(max(hidden.shape))
    for part, grad_part in zip(torch.split(total, step), torch.split(grad_logits.T, step), strict=True):
        add_matmul(part, grad_part.to(hidden.dtype), hidden)


def _matmul_dtype(weight: Tensor) -> torch.dtype:
    device_type = weight.device.type
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return weight.dtype


def rows_within(budget_bytes: int, row_bytes: int) -> int:
    """Returns how many rows fit in the budget, rounded down to a power of two to fill a matmul's tiles."""
    return 1 << (max(1, budget_bytes // row_bytes).bit_length() - 1)
