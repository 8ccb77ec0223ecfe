"""All that a Gated DeltaNet layer does between its two projections, forward and backward."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import softplus

from trainready_kernels.delta_net import DeltaHeads, DeltaNetOps, Packing


@dataclass(frozen=True)
class DeltaNetLayer:
    """A row of `projected` holds q, k and v before the convolution, then the norm's gate, then b and a."""

    ops: DeltaNetOps
    heads: DeltaHeads
    conv_weight: Tensor  # [taps, channels]
    norm_weight: Tensor
    eps: float

    def split(self, projected: Tensor) -> list[Tensor]:
        """Returns views of the convolution's input, the norm's gate, and the rule's gates."""
        dims = [sum(self.heads.widths), self.heads.widths[2], 2 * self.heads.value_heads]
        return list(torch.split(projected[:, : sum(dims)], dims, 1))

    def convolve(self, x: Tensor, positions: Tensor) -> Tensor:
        qkv = x.new_empty(x.shape)
        self.ops.conv(x, self.conv_weight, self.heads, positions, qkv)
        return qkv

    def recur(
        self, qkv: Tensor, projected: Tensor, packing: Packing, out: Tensor, states: Tensor | None = None
    ) -> None:
        """Runs the rule and the norm on the output of `convolve`."""
        _, gate, rule_gates = self.split(projected)
        self.ops.delta_rule(qkv, rule_gates, self.heads, packing, out, states, False)
        self.ops.gated_norm(out, gate, self.norm_weight, self.eps, out)

    def backward(
        self, projected: Tensor, positions: Tensor, packing: Packing, grad: Tensor, *, weights: bool = False
    ) -> list[Tensor]:
        """Replaces `projected` with its gradient, and `grad` with the forward's result.

        It runs the forward pass again, because keeping its intermediates would triple the saved activations.
        With `weights`, it returns the gradients of the convolution, the decay's rate and bias, and the norm.
        """
        ops, heads = self.ops, self.heads
        x, gate, rule_gates = self.split(projected)
        qkv, mixed = self.convolve(x, positions), gate.new_empty(gate.shape)
        saved = ops.delta_rule(qkv, rule_gates, heads, packing, mixed, None, True)
        if weights:
            grad_norm = self._norm_gradient(mixed, gate, grad)
            conv_input, a = x.clone(), rule_gates[:, heads.value_heads :].clone()
        ops.gated_norm_backward(mixed, gate, self.norm_weight, self.eps, grad)
        ops.delta_rule_backward(qkv, rule_gates, heads, packing, saved, mixed)
        del saved, mixed
        ops.conv_backward(x, self.conv_weight, heads, positions, qkv)
        if not weights:
            return []
        grad_decay = self._decay_gradients(a, rule_gates[:, heads.value_heads :])
        return [self._conv_gradient(conv_input, positions, qkv), *grad_decay, grad_norm]

    def differentiable(self, projected: Tensor, positions: Tensor, packing: Packing) -> Tensor:
        """Runs the layer as one node of autograd. The layer's own tensors get gradients if they ask."""
        weights = self.conv_weight, self.heads.decay_rate, self.heads.decay_bias, self.norm_weight
        out: Tensor = _Layer.apply(self, positions, packing, projected, *weights)  # type: ignore[no-untyped-call]
        return out

    def _norm_gradient(self, mixed: Tensor, gate: Tensor, grad: Tensor) -> Tensor:
        unscaled = torch.empty_like(mixed)
        self.ops.gated_norm(mixed, gate, torch.ones_like(self.norm_weight), self.eps, unscaled)
        return (unscaled.float() * grad).reshape(-1, self.heads.value_dim).sum(0)

    def _conv_gradient(self, x: Tensor, positions: Tensor, grad: Tensor) -> Tensor:
        taps = []
        for lag in reversed(range(len(self.conv_weight))):
            within_example = grad[lag:] * (positions[lag:, None] >= lag)
            taps.append((within_example.float() * x[: len(within_example)]).sum(0))
        return torch.stack(taps)

    def _decay_gradients(self, a: Tensor, grad_a: Tensor) -> list[Tensor]:
        """Derives them from the gradient of a, which holds the factor `rate * sigmoid(a + bias)`."""
        shifted = (a + self.heads.decay_bias).clamp(min=-20)  # below that, softplus over sigmoid is 1
        grad_rate = (grad_a * softplus(shifted) / shifted.sigmoid()).sum(0) / self.heads.decay_rate
        return [grad_rate, grad_a.float().sum(0)]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: DeltaNetLayer, positions: Tensor, packing: Packing, projected: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.layer, ctx.positions, ctx.packing = layer, positions, packing
        ctx.save_for_backward(projected)
        x, gate, _gates = layer.split(projected)
        out = gate.new_empty(gate.shape)
        with torch.autocast(projected.device.type, enabled=False):  # the reference's state must stay in fp32
            layer.recur(layer.convolve(x, positions), projected, packing, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projected, grad = (x.clone(memory_format=torch.contiguous_format) for x in (*ctx.saved_tensors, grad))
        weights = any(ctx.needs_input_grad[4:])
        with torch.autocast(projected.device.type, enabled=False):
            weight_grads = ctx.layer.backward(projected, ctx.positions, ctx.packing, grad, weights=weights)
        return None, None, None, projected, *(weight_grads or [None] * 4)
