"""The adapters' thin products. Spare columns take x·Aᵀ beside x, and grad·B beside a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from trainready_kernels import Activation, InplaceOps
from trainready_kernels.products import add_product


@dataclass(frozen=True)
class Adapters:
    """Those of the linear layers that share an input. Past their ranks, `a` and `b` are zero."""

    a: Tensor  # [spare, inputs], times the scale
    b: Tensor  # [outputs, spare]
    scale: float
    a_grad: Tensor  # fp32 [all ranks, inputs]
    b_grads: Sequence[tuple[Tensor, slice, slice]]  # fp32, each with its rows and columns in `b`

    def inputs(self, x: Tensor) -> Tensor:
        return x[:, : self.a.shape[1]]

    def xa(self, x: Tensor) -> Tensor:
        return x[:, self.a.shape[1] :]

    def grad_xa(self, grad: Tensor) -> Tensor:
        return grad[:, len(self.b) : len(self.b) + len(self.a)]


def halves(gate_up: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return gate_up[:, :width], gate_up[:, width : 2 * width]


@dataclass(frozen=True)
class LoraOps:
    """Each product by itself, for any device. Those that write x·Aᵀ return a copy, which backward needs."""

    passes: InplaceOps
    fused: ClassVar[bool] = False

    def lora_down(self, adapters: Adapters, x: Tensor) -> Tensor:
        xa = torch.mm(adapters.inputs(x), adapters.a.T)
        self.passes.copy(xa, adapters.xa(x))
        return xa

    def copy_lora_down(self, source: Tensor, adapters: Adapters, x: Tensor) -> Tensor:
        self.passes.copy(source, adapters.inputs(x))
        return self.lora_down(adapters, x)

    def glu_lora_down(self, gate_up: Tensor, activation: Activation, adapters: Adapters, x: Tensor) -> Tensor:
        out = adapters.inputs(x)
        self.passes.glu(*halves(gate_up, out.shape[1]), activation, out)
        return self.lora_down(adapters, x)

    def lora_up_backward(self, adapters: Adapters, grad: Tensor, xa: Tensor) -> None:
        """Writes grad·B, and adds to B's gradient."""
        torch.mm(grad[:, : len(adapters.b)], adapters.b, out=adapters.grad_xa(grad))
        for total, rows, columns in adapters.b_grads:
            add_product(total, grad[:, rows].T, xa[:, columns])

    def lora_down_backward(self, adapters: Adapters, grad: Tensor, x: Tensor) -> None:
        """Adds to A's gradient, once `lora_up_backward` has seen `grad`."""
        if ranks := len(adapters.a_grad):
            add_product(adapters.a_grad, adapters.grad_xa(grad)[:, :ranks].T, x, adapters.scale)

    def glu_lora_backward(
        self, gate_up: Tensor, activation: Activation, grad: Tensor,
        first: Adapters, xa: Tensor, second: Adapters, grad_out: Tensor,
    ) -> None:  # fmt: skip
        """From the second projection's A to the first one's B. `gate_up` turns into its gradient."""
        self.passes.glu_backward(*halves(gate_up, grad.shape[1]), activation, grad)
        self.lora_down_backward(second, grad_out, grad)
        self.lora_up_backward(first, gate_up, xa)
