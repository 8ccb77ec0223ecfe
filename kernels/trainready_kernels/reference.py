"""The operations in plain PyTorch: what the kernels must compute, and what trains where they cannot run."""

from functools import partial

import torch
from torch import Tensor

from trainready_kernels import Activation
from trainready_kernels.arguments import check_rms_norm, check_rope, check_swiglu
from trainready_kernels.chunked_loss import IGNORED_LABEL, chunked_loss, scratch_rows


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises x[..., D] in fp32, rounds to x's dtype, and then scales by weight[D], as Llama does."""
    check_rms_norm(x, weight)
    wide = x.float()
    normalised = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normalised.to(x.dtype) * weight).to(x.dtype)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates q and k, each [B, heads, T, D], by cos and sin [B or 1, T, D], pairing i with i + D/2."""
    check_rope(q, k, cos, sin)
    return _rotate(q, cos, sin), _rotate(k, cos, sin)


def swiglu(gate: Tensor, up: Tensor, activation: Activation = "silu") -> Tensor:
    check_swiglu(gate, up, activation)
    return activate(gate, activation) * up


def activate(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return torch.nn.functional.silu(x)
    return torch.nn.functional.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.tensor_split(2, dim=-1)
    quarter_turn = torch.cat((-second, first), dim=-1)
    return (x * cos.unsqueeze(1) + quarter_turn * sin.unsqueeze(1)).to(x.dtype)


def _row_losses(
    logits: Tensor, labels: Tensor, softcap: float | None, gradient_scale: float | None
) -> Tensor:
    step = scratch_rows(logits.shape[1])
    slices = zip(torch.split(logits, step), torch.split(labels.unsqueeze(1), step), strict=True)
    return torch.cat([_slice_losses(*part, softcap, gradient_scale) for part in slices])


def _slice_losses(
    logits: Tensor, labels: Tensor, softcap: float | None, gradient_scale: float | None
) -> Tensor:
    ignored = labels == IGNORED_LABEL
    targets = labels.masked_fill(ignored, 0)
    capped = torch.tanh(logits.float() / softcap) * softcap if softcap else logits
    log_probabilities = capped.log_softmax(1, dtype=torch.float32)
    losses = -log_probabilities.gather(1, targets)
    if gradient_scale is not None:
        gradient = log_probabilities.exp_().scatter_(1, targets, torch.expm1(-losses))
        if softcap:
            gradient *= 1 - (capped / softcap).square()
        logits.copy_(gradient.mul_(gradient_scale).masked_fill_(ignored, 0))
    return losses.masked_fill(ignored, 0).squeeze(1)


linear_cross_entropy = partial(chunked_loss, _row_losses)
