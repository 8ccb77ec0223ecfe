"""The operations of a Gated DeltaNet layer: a causal convolution, the gated delta rule and a gated RMSNorm.

Like `InplaceOps` they serve a backward pass written by hand, and write into the caller's matrices, which may
be columns of wider ones. `reference` defines what each operation computes, and `layer` composes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

from torch import Tensor

L2_EPS = 1e-6  # under the root, when q and k are scaled to unit length


@dataclass(frozen=True)
class Packing:
    """The examples that lie end to end in the rows of a matrix."""

    lengths: Sequence[int]
    boundaries: Tensor  # the same on the device, in int32: where each example starts, and the last one ends


@dataclass(frozen=True)
class DeltaHeads:
    """A layer's heads. Each head of q and k serves as many adjacent heads of v as any other."""

    key_heads: int
    key_dim: int
    value_dim: int
    # fp32, for each value head. A token's gate `a` decays the state by exp(-rate * softplus(a + bias)).
    decay_rate: Tensor
    decay_bias: Tensor

    @property
    def value_heads(self) -> int:
        return len(self.decay_rate)

    @property
    def widths(self) -> list[int]:
        """The columns that q, k and v take."""
        keys = self.key_heads * self.key_dim
        return [keys, keys, self.value_heads * self.value_dim]


@dataclass(frozen=True)
class DeltaNetOps:
    """One implementation of each operation."""

    conv: Callable[[Tensor, Tensor, DeltaHeads, Tensor, Tensor], None]
    conv_backward: Callable[[Tensor, Tensor, DeltaHeads, Tensor, Tensor], None]
    delta_rule: Callable[[Tensor, Tensor, DeltaHeads, Packing, Tensor, Tensor | None, bool], list[Tensor]]
    delta_rule_backward: Callable[[Tensor, Tensor, DeltaHeads, Packing, list[Tensor], Tensor], None]
    gated_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor], None]
    gated_norm_backward: Callable[[Tensor, Tensor, Tensor, float, Tensor], None]


def reference_delta_net() -> DeltaNetOps:
    """Returns the operations in plain PyTorch, for any device."""
    from trainready_kernels.delta_net import reference

    return DeltaNetOps(*(getattr(reference, each.name) for each in fields(DeltaNetOps)))


def triton_delta_net() -> DeltaNetOps:
    """Returns the Triton kernels."""
    from trainready_kernels.delta_net.conv import conv, conv_backward
    from trainready_kernels.delta_net.gated_norm import gated_norm, gated_norm_backward
    from trainready_kernels.delta_net.rule import delta_rule, delta_rule_backward

    return DeltaNetOps(conv, conv_backward, delta_rule, delta_rule_backward, gated_norm, gated_norm_backward)
