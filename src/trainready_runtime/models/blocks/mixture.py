"""The mixture-of-experts block, which takes the place of a layer's MLP."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import Module

from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.experts import Experts, Router
from trainready_runtime.models.blocks.mlp import GatedMlp
from trainready_runtime.models.blocks.parts import Norm, Part, Weight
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
        saved = in_proj.outputs + out_proj.inputs + (out_proj.outputs if self.gate else 0)
        return replace(
            projections, saved_bytes=sizing.itemsize * saved, recompute_flops=projections.matmul_flops
        )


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
        x = self.norm(hidden, context)
        branch = self.experts(x, *self.router(x), context)
        if self.shared:
            branch = branch + self.shared(x, context)
        return torch.add(hidden, branch, alpha=self.branch_scale)
