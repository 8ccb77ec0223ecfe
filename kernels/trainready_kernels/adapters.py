"""LoRA's low-rank matmuls, on padded matrices.

An input x has padding columns that take x·Aᵀ, and a gradient has padding columns that take grad·B.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from trainready_kernels import Activation, InplaceOps
from trainready_kernels.matmul import add_matmul


@dataclass(frozen=True)
class Adapters:
    """The stacked adapters of linear layers that share an input. Past their ranks, `a` and `b` are zero."""

    a: Tensor  # [padding, inputs], already multiplied by the scale
    b: Tensor  # [outputs, padding]
    scale: float | Tensor  # as [all ranks, 1] where the layers' scales differ
    a_grad: Tensor  # fp32 [all ranks, inputs]
    b_grads: Sequence[tuple[Tensor, slice, slice]]  # fp32, each with its rows and columns in `b`

    def inputs(self, x: Tensor) -> Tensor:
        """Returns a padded input without its padding."""
        return x[:, : self.a.shape[1]]

    def xa(self, x: Tensor) -> Tensor:
        """Returns the padding of an input."""
        return x[:, self.a.shape[1] :]

    def grad_xa(self, grad: Tensor) -> Tensor:
        """Returns the padding of an output's gradient."""
        return grad[:, len(self.b) : len(self.b) + len(self.a)]


def halves(gate_up: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the gate and the up columns of a fused projection's output, without its padding."""
    return gate_up[:, :dim], gate_up[:, dim : 2 * dim]


@dataclass(frozen=True)
class LoraOps:
    """The unfused operations, for any device."""

    passes: InplaceOps
    fused: ClassVar[bool] = False

    def lora_down(self, adapters: Adapters, x: Tensor) -> Tensor:
        """Writes x·Aᵀ into the padding of x, and returns a copy for the backward pass."""
        xa = torch.mm(adapters.inputs(x), adapters.a.T)
        self.passes.copy(xa, adapters.xa(x))
        return xa

    def copy_lora_down(self, source: Tensor, adapters: Adapters, x: Tensor) -> Tensor:
        """Copies `source` into x, and then does `lora_down`."""
        self.passes.copy(source, adapters.inputs(x))
        return self.lora_down(adapters, x)

    def glu_lora_down(self, gate_up: Tensor, activation: Activation, adapters: Adapters, x: Tensor) -> Tensor:
        """Writes `activation(gate) * up` into x, and then does `lora_down`."""
        out = adapters.inputs(x)
        self.passes.glu(*halves(gate_up, out.shape[1]), activation, out)
        return self.lora_down(adapters, x)

    def lora_up_backward(self, adapters: Adapters, grad: Tensor, xa: Tensor) -> None:
        """Writes grad·B into the padding of `grad`, and adds to B's gradient."""
        torch.mm(grad[:, : len(adapters.b)], adapters.b, out=adapters.grad_xa(grad))
        for total, rows, columns in adapters.b_grads:
            add_matmul(total, grad[:, rows].T, xa[:, columns])

    def lora_down_backward(self, adapters: Adapters, grad: Tensor, x: Tensor) -> None:
        """Adds to A's gradient. `grad` must have been through `lora_up_backward`."""
        ranks = len(adapters.a_grad)
        if not ranks:
            return
        grad_xa = adapters.grad_xa(grad)[:, :ranks].T
        if isinstance(adapters.scale, Tensor):
            unscaled = torch.zeros_like(adapters.a_grad)
            add_matmul(unscaled, grad_xa, x)
            adapters.a_grad.addcmul_(unscaled, adapters.scale)
        else:
            add_matmul(adapters.a_grad, grad_xa, x, adapters.scale)

    def glu_lora_backward(
        self,
        gate_up: Tensor,
        activation: Activation,
        grad: Tensor,
        in_proj: Adapters,
        xa: Tensor,
        out_proj: Adapters,
        grad_out: Tensor,
    ) -> None:
        """Runs an MLP backward from `out_proj`'s A to `in_proj`'s B. `gate_up` becomes its own gradient."""
        self.passes.glu_backward(*halves(gate_up, grad.shape[1]), activation, grad)
        self.lora_down_backward(out_proj, grad_out, grad)
        self.lora_up_backward(in_proj, gate_up, xa)
