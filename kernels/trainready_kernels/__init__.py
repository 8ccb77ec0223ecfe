"""The operations that a fine-tune replaces, as Triton kernels and as PyTorch references."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Literal, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from trainready_kernels.delta_net import DeltaNetOps
    from trainready_kernels.experts import ExpertOps

Activation = Literal["silu", "gelu", "gelu_pytorch_tanh"]


class Glu(Protocol):
    def __call__(self, gate: Tensor, up: Tensor, activation: Activation = "silu") -> Tensor: ...


class LinearCrossEntropy(Protocol):
    def __call__(
        self,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        *,
        softcap: float | None = None,
        per_row: bool = False,
        chunk_rows: int | None = None,
        on_logits: Callable[[Tensor], None] | None = None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class HeadNorm:
    """RMSNorm over each attention head of size `dim`, and then RoPE with cos and sin [1, tokens, dim]."""

    dim: int
    eps: float
    weight: Tensor | None = None
    rope: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class Residual:
    """The connection `(hidden + branch * branch_scale) * output_scale`."""

    hidden: Tensor
    branch_scale: float
    output_scale: float


@dataclass(frozen=True)
class InplaceOps:
    """The operations for a handwritten backward pass: no autograd and no argument checks.

    Results go into the caller's matrices, which may be columns of wider ones.
    `trainready_kernels.reference_passes` defines what each operation computes.
    """

    norm: Callable[[Tensor, Tensor, float, Tensor, Tensor | None], Tensor]
    norm_and_add: Callable[[Tensor, Tensor, float, Tensor, Residual], Tensor]
    norm_backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    norm_gradient: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], None]
    head_norm: Callable[[Tensor, HeadNorm, Tensor], None]
    head_norm_backward: Callable[[Tensor, HeadNorm, Tensor, Tensor], None]
    glu: Callable[[Tensor, Tensor, Activation, Tensor], None]
    glu_backward: Callable[[Tensor, Tensor, Activation, Tensor], None]
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor, bool], None]
    copy: Callable[[Tensor, Tensor], None]
    dequantize: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    quantize: Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Operations:
    """One implementation of each operation. `trainready_kernels.reference` defines what they compute."""

    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    rope: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
    swiglu: Glu
    linear_cross_entropy: LinearCrossEntropy
    passes: InplaceOps
    delta_net: DeltaNetOps
    experts: ExpertOps


def reference_operations() -> Operations:
    """Returns the operations in plain PyTorch, which run on any device."""
    from trainready_kernels import reference_experts
    from trainready_kernels import reference_passes as plain
    from trainready_kernels.delta_net import reference_delta_net
    from trainready_kernels.reference import linear_cross_entropy, rms_norm, rope, swiglu

    passes = InplaceOps(*(getattr(plain, each.name) for each in fields(InplaceOps)))
    return Operations(
        rms_norm, rope, swiglu, linear_cross_entropy, passes, reference_delta_net(), reference_experts.OPS
    )


def triton_operations() -> Operations:
    """Returns the Triton kernels. They take CPU tensors if Triton was imported with TRITON_INTERPRET=1."""
    from trainready_kernels import grouped_matmul
    from trainready_kernels.copy import copy
    from trainready_kernels.cross_entropy import linear_cross_entropy
    from trainready_kernels.delta_net import triton_delta_net
    from trainready_kernels.four_bit import dequantize
    from trainready_kernels.fp8 import quantize
    from trainready_kernels.head_norm import head_norm, head_norm_backward
    from trainready_kernels.rms_norm import norm, norm_and_add, norm_backward, norm_gradient, rms_norm
    from trainready_kernels.rope import rope, rotate
    from trainready_kernels.swiglu import glu, glu_backward, swiglu

    passes = InplaceOps(
        norm,
        norm_and_add,
        norm_backward,
        norm_gradient,
        head_norm,
        head_norm_backward,
        glu,
        glu_backward,
        rotate,
        copy,
        dequantize,
        quantize,
    )
    return Operations(
        rms_norm, rope, swiglu, linear_cross_entropy, passes, triton_delta_net(), grouped_matmul.OPS
    )
