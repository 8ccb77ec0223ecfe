"""The mixture-of-experts block, which takes the place of a layer's MLP."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module

from trainready_runtime.models.blocks.base import Block, Keepable
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.mlp import GatedMlp
from trainready_runtime.models.blocks.parts import Norm, Part, Weight
from trainready_runtime.models.blocks.trace import Trace, trace
from trainready_runtime.ops.context import Context


class SharedExpert:
    """An MLP that every token passes through. With `gate`, its output is scaled by `sigmoid(gate(x))`."""

    def __init__(self, mlp: GatedMlp, gate: Module | None = None) -> None:
        self.mlp, self.gate = mlp, Weight(gate) if gate else None
        self.parts: list[Part] = [mlp.in_proj, mlp.out_proj, *([self.gate] if self.gate else [])]

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        mlp = self.mlp
        out = mlp.out_proj(mlp.mix(context, *mlp.in_proj.split(x, context, mlp.dims)), context)
        if not self.gate:
            return out
        return out * torch.sigmoid(torch.nn.functional.linear(x, self.gate.tensor.to(x.dtype)))

    def cost(self, sizing: Sizing) -> Cost:
        """Leaves out the input, which the routed experts save anyway."""
        in_proj, out_proj = self.mlp.in_proj, self.mlp.out_proj
        projections = in_proj.cost(sizing) + out_proj.cost(sizing)
        saved = in_proj.outputs + 2 * out_proj.inputs  # PyTorch's GLU also saves the activated gate
        if self.gate:
            saved += out_proj.outputs + 1
        return replace(
            projections, saved_bytes=sizing.itemsize * saved, recompute_flops=projections.matmul_flops
        )


@dataclass
class _Saved:
    graph: Trace  # from the norm's output on
    inverse_rms: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return self.graph.tensors


class MixtureBlock(Block):
    """Computes `hidden + (experts(x) + shared(x)) * branch_scale`, where x is `norm(hidden)`."""

    def __init__(
        self,
        norm: Norm,
        router: Router,
        experts: Experts,
        *,
        shared: SharedExpert | None = None,
        branch_scale: float = 1.0,
    ) -> None:
        self.norm, self.router, self.experts = norm, router, experts
        self.shared, self.branch_scale = shared, branch_scale
        self.parts = [norm, router, experts, *(shared.parts if shared else ())]

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        return self.experts.capturable

    def cost(self, sizing: Sizing) -> Cost:
        hidden = sizing.itemsize * self.experts.down.shape[1]
        # The graph keeps the block's output, which is the next block's input and counts there.
        own = Cost(input_bytes=hidden, working_bytes=2 * hidden)
        shared = self.shared.cost(sizing) if self.shared else Cost()
        return own + self.router.cost(sizing) + self.experts.cost(sizing) + shared

    def compute(self, hidden: Tensor, context: Context) -> Tensor:
        return self._add_branch(hidden, self.norm(hidden, context), context)

    def forward(
        self, hidden: Tensor, context: Context, *, save: bool, keep: Collection[Keepable] = ()
    ) -> tuple[Tensor, list[_Saved]]:
        """Leaves the norm and the residual out of the graph, where they would save and copy more."""
        x = torch.empty_like(hidden)
        inverse_rms = context.operations.passes.norm(hidden, self.norm.weight, self.norm.eps, x, None)
        branch = partial(self._add_branch, hidden.detach(), x.requires_grad_(save))
        graph = trace(branch, x, context, (), (), record=save)
        return graph.output.detach(), [_Saved(graph, inverse_rms)] if save else []

    def backward(self, hidden: Tensor, context: Context, saved: list[_Saved], grad: Tensor) -> None:
        (own,) = saved or self.forward(hidden, context, save=True)[1]
        grad_hidden = grad[:, : hidden.shape[1]]
        grad_x = own.graph.backward(grad_hidden, context)
        context.operations.passes.norm_backward(
            hidden, self.norm.weight, own.inverse_rms, grad_x, grad_hidden
        )

    def _add_branch(self, hidden: Tensor, x: Tensor, context: Context) -> Tensor:
        branch = self.experts(x, *self.router(x), context)
        if self.shared:
            branch = branch + self.shared(x, context)
        return torch.add(hidden, branch, alpha=self.branch_scale)
