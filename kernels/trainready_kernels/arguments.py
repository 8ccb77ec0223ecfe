"""Checks each operation's arguments. A kernel trusts its shapes, so a wrong one reads stray memory."""

from typing import get_args

import torch
from torch import Tensor

from trainready_kernels import Activation


def check_rms_norm(x: Tensor, weight: Tensor) -> None:
    if weight.ndim != 1 or x.shape[-1:] != weight.shape:
        raise _mismatch("rms_norm takes x[..., D] and weight[D]", x, weight)
    _check_one_device(x, weight)


def check_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    if not (
        q.ndim == k.ndim == 4
        and q.shape[0] == k.shape[0]
        and q.shape[2:] == k.shape[2:] == cos.shape[1:]
        and cos.shape == sin.shape
        and cos.shape[0] in (1, q.shape[0])
        and q.shape[3] % 2 == 0
    ):
        rule = "rope takes q and k as [B, heads, T, D] and cos and sin as [B or 1, T, D], with an even D"
        raise _mismatch(rule, q, k, cos, sin)
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise ValueError("rope has no gradient for cos and sin: detach them")
    _check_one_device(q, k, cos, sin)


def check_swiglu(gate: Tensor, up: Tensor, activation: str) -> None:
    if activation not in get_args(Activation):
        raise ValueError(
            f"swiglu knows the activations {', '.join(get_args(Activation))}, not {activation!r}"
        )
    if gate.ndim == 0 or gate.shape != up.shape or gate.dtype != up.dtype:
        raise _mismatch("swiglu takes gate[..., D] and up[..., D] of one shape and dtype", gate, up)
    _check_one_device(gate, up)


def check_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, chunk_rows: int | None
) -> None:
    if not (
        hidden.ndim == weight.ndim == 2
        and hidden.shape[1] == weight.shape[1]
        and weight.shape[0] > 0
        and labels.shape == hidden.shape[:1]
        and labels.dtype == torch.int64
    ):
        rule = "linear_cross_entropy takes hidden[N, D], weight[V, D] and int64 labels[N]"
        raise _mismatch(rule, hidden, weight, labels)
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be at least 1, not {chunk_rows}")
    _check_one_device(hidden, weight, labels)


def _check_one_device(*tensors: Tensor) -> None:
    if any(tensor.device != tensors[0].device for tensor in tensors):
        devices = ", ".join(str(tensor.device) for tensor in tensors)
        raise ValueError(f"the tensors must share a device, but are on {devices}")


def _mismatch(rule: str, *tensors: Tensor) -> ValueError:
    given = ", ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors)
    return ValueError(f"{rule}, but got {given}")
