"""Per-layer embeddings: each token brings a small vector for every layer, which gates a block there."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast, get_args

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.checkpoint import checkpoint

from trainready_kernels import Activation
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.mixer import Mixer
from trainready_runtime.models.blocks.parts import Loader, Norm, Part, Unsupported
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.spec import SideInputs
from trainready_runtime.ops.context import Context


def _side_name(layer: int) -> str:
    return f"input of layer {layer}"


class HostEmbedding(Part):
    """An embedding table that the engine leaves mapped from its file. Only the rows in use are ever read."""

    def __init__(self, module: Any) -> None:
        self.module, self.loaded = module, False

    def __call__(self, tokens: Tensor, like: Tensor) -> Tensor:
        """Returns the tokens' rows, with the dtype and on the device of `like`."""
        table = self.module.weight
        if not self.loaded:
            return torch.nn.functional.embedding(tokens, table, self.module.padding_idx).to(like.dtype)
        # A copy from pageable memory would make the host wait for all of the GPU's queued work.
        size = len(tokens), table.shape[1]
        try:
            rows = torch.empty(size, dtype=table.dtype, device="cpu", pin_memory=like.is_cuda)
        except RuntimeError:  # Windows and WSL limit pinned memory
            rows = torch.empty(size, dtype=table.dtype, device="cpu")
        torch.index_select(table.data, 0, tokens.cpu(), out=rows)
        return rows.to(like.device, non_blocking=like.is_cuda).to(like.dtype)

    def parameters(self) -> Iterable[Parameter]:
        return [self.module.weight]

    def load(self, loader: Loader) -> None:
        self.module.weight.data, self.loaded = self.module.weight.data.cpu(), True


class PerLayerInputs(SideInputs):
    """Computes `(norm(projection(embeds)) + table[tokens] * table_scale) * scale`, a slice for each layer."""

    def __init__(
        self,
        table: HostEmbedding,
        projection: Projection,
        norm: Norm,
        *,
        layers: int,
        table_scale: float,
        scale: float,
    ) -> None:
        self.table, self.projection, self.norm = table, projection, norm
        self.layers, self.table_scale, self.scale = layers, table_scale, scale
        self.parts = [table, projection, norm]

    def cost(self, sizing: Sizing) -> Cost:
        # The table counts nowhere: its pages are the system's file cache.
        # Resident are the projection's input and the result. Each layer's gradient arrives only when that
        # layer has freed its own x·Aᵀ, which is larger.
        resident = self.projection.inputs + self.projection.outputs
        return self.projection.cost(sizing) + Cost(resident_bytes=sizing.itemsize * resident)

    def compute(self, tokens: Tensor, embeds: Tensor, context: Context) -> dict[str, Tensor]:
        by_layer = len(tokens), self.layers, -1
        # The checkpoint keeps `project` alive. Through `context.side`, that would make a reference cycle.
        without_side = replace(context, side={})

        def project(x: Tensor) -> Tensor:
            return self.norm(self.projection(x, without_side).view(by_layer), without_side)

        if self.projection.loaded:
            # Checkpointed, since the norm's input would be in VRAM throughout. The copy is needed because the
            # engine may offload `embeds`, which is also the first block's input.
            projected = checkpoint(project, embeds.clone(), use_reentrant=False, preserve_rng_state=False)
        else:
            projected = project(embeds)
        inputs = torch.add(projected, self.table(tokens, projected).view(by_layer), alpha=self.table_scale)
        return {_side_name(layer): each for layer, each in enumerate(inputs.mul_(self.scale).unbind(1))}


class PerLayerGate(Mixer):
    """The mixer `activation(gate) * the layer's input`."""

    def __init__(self, in_proj: Projection, out_proj: Projection, activation: str, layer: int) -> None:
        if activation not in get_args(Activation):
            raise Unsupported(f"we have no kernel for the activation `{activation}`")
        super().__init__(in_proj, out_proj)
        self.activation = cast(Activation, activation)
        self.consumes = [_side_name(layer)]

    def cost(self, sizing: Sizing) -> Cost:
        dim = sizing.itemsize * self.in_proj.outputs
        return Cost(saved_bytes=2 * dim, working_bytes=4 * dim)

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        (gate,) = projected
        return context.operations.swiglu(gate, context.side[self.consumes[0]], self.activation)
