"""Linear layers that share an input, fused with their LoRA adapters into one augmented matrix."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Module, Parameter

from trainready_kernels.adapters import Adapters
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.parts import Loader, Part
from trainready_runtime.ops.context import Context
from trainready_runtime.ops.matrices import FOUR_BIT_BYTES, Fp8Matrix, Matrix, rank_padding


@dataclass(frozen=True)
class FourBitWeight:
    """A weight in bitsandbytes' 4-bit layout."""

    values: Tensor
    scales: Tensor
    code: Tensor


class Projection(Part):
    """One or more linear layers whose outputs lie side by side, such as q, k and v.

    `load` takes the frozen weights out of the modules. The adapters remain PEFT's parameters, and backward
    adds to their `.grad` directly.
    """

    def __init__(self, *modules: Any) -> None:
        self.modules = modules
        self.layers: list[Any] = [
            each.get_base_layer() if isinstance(each, LoraLayer) else each for each in modules
        ]
        self.dims = [int(layer.out_features) for layer in self.layers]
        self.inputs, self.outputs = int(self.layers[0].in_features), sum(self.dims)
        self.loaded = False

    def parameters(self) -> Iterable[Parameter]:
        return [parameter for module in self.modules for parameter in module.parameters()]

    def lora_targets(self) -> Iterable[Module]:
        return self.modules

    def cost(self, sizing: Sizing) -> Cost:
        padding = rank_padding(len(self.modules) * sizing.rank)
        weights = (self.outputs + padding) * (self.inputs + padding)
        weight_bytes = int(weights * (FOUR_BIT_BYTES if sizing.four_bit else sizing.itemsize))
        return Cost(
            weights=weights,
            weight_bytes=weight_bytes,
            scratch_bytes=weight_bytes if sizing.four_bit else 0,
            temporary_bytes=weights * sizing.itemsize if sizing.four_bit else 0,
            resident_bytes=padding * sizing.itemsize,  # x·Aᵀ
            matmul_flops=2 * weights,
        )

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        """Projects x[tokens, inputs] under autograd."""
        if self.loaded:
            # The anchor makes autograd run the backward pass even where x needs no gradient.
            anchor = torch.empty(0, requires_grad=True)
            return cast(Tensor, _Project.apply(anchor, x, self, context))  # type: ignore[no-untyped-call]
        outputs = [module(x) for module in self.modules]
        return torch.cat(outputs, 1) if len(outputs) > 1 else cast(Tensor, outputs[0])

    def split(self, x: Tensor, context: Context, dims: list[int]) -> list[Tensor]:
        """Projects x under autograd, and returns the output as pieces of these sizes."""
        if not self.loaded and dims == self.dims:
            return [module(x) for module in self.modules]
        return list(torch.split(self(x, context), dims, 1))

    # The rest serves the engine, after `load`.

    def load(self, loader: Loader) -> None:
        self.passes, self.device, self.dtype = loader.passes, loader.compute.device, loader.compute.dtype
        self.bias = self._fused_bias()
        self._adopt_adapters()
        self._weights = [self._take_weight(layer, loader.quantize) for layer in self.layers]
        self._matrix: Matrix | None = None
        if not any(isinstance(weight, FourBitWeight) for weight in self._weights):
            self._matrix, self._weights = self._assemble(), []
        # A 4-bit checkpoint may leave some weights in 16 bits. To be offloaded, each needs its own storage.
        for index, weight in enumerate(self._weights):
            if isinstance(weight, Tensor):
                self._weights[index] = weight.to(self.device, copy=True)
        self.loaded = self._stale = True

    def frozen_tensors(self) -> list[Tensor]:
        if self._matrix is not None:
            return self._matrix.frozen
        tensors = []
        for weight in self._weights:
            tensors += [weight.values, weight.scales] if isinstance(weight, FourBitWeight) else [weight]
        return tensors

    def checkpoint_views(self) -> list[tuple[Module, Tensor]]:
        if type(self._matrix) is not Matrix:
            return []
        views = torch.split(self._matrix.whole[: self.outputs, : self.inputs], self.dims)
        return list(zip(self.layers, views, strict=True))

    def mark_stale(self) -> None:
        self._stale = True

    def keeps_adapter_copies(self) -> bool:
        return self._matrix is not None

    def refresh(self) -> None:
        self.matrix()

    def quantize_fp8(self) -> None:
        self._matrix = Fp8Matrix(self.matrix(), self.passes)

    def matrix(self) -> Matrix:
        """Returns the augmented matrix with the current adapters. 4-bit weights are unpacked at each call."""
        matrix = self._matrix or self._assemble()
        if self._stale or self._matrix is None:
            torch.mul(self.a, self.scale, out=matrix.a[: len(self.a)])
            for b, rows, columns in self.b:
                matrix.b[rows, columns] = b
            matrix.sync_adapters()
            self._stale = False
        return matrix

    def adapters(self, matrix: Matrix) -> Adapters:
        b_grads = [(cast(Tensor, b.grad), rows, columns) for b, rows, columns in self.b]
        return Adapters(matrix.a, matrix.b, self.scale, self.a_grad, b_grads)

    def new_input(self, tokens: int) -> Tensor:
        """Allocates an input with padding columns for x·Aᵀ."""
        return torch.empty(tokens, self.inputs + self.padding, dtype=self.dtype, device=self.device)

    def forward(
        self, matrix: Matrix, x: Tensor, out: Tensor, *, adapters: bool, add: Tensor | None = None
    ) -> None:
        """Writes the projection of a padded input, plus `add`, into `out`."""
        if not adapters:
            x[:, self.inputs :].zero_()
        if self.bias is not None:
            add = self.bias if add is None else add + self.bias
        matrix.forward(x, out, add)

    def _fused_bias(self) -> Tensor | None:
        if all(layer.bias is None for layer in self.layers):
            return None
        biases = [torch.zeros(each.out_features) if each.bias is None else each.bias for each in self.layers]
        return torch.cat([bias.to(self.device, self.dtype) for bias in biases])

    def _adopt_adapters(self) -> None:
        """Moves the adapters to the device, with all A matrices stacked in one tensor."""
        rank = sum(module.r["default"] for module in self.modules if isinstance(module, LoraLayer))
        self.padding = rank_padding(rank)
        self.a = torch.empty(rank, self.inputs, device=self.device)
        self.a_grad = torch.zeros_like(self.a)
        self.b: list[tuple[Tensor, slice, slice]] = []  # each with its rows and columns in the stacked B
        scales: list[float] = []  # for each row of the stacked A
        row = 0
        for module, dim in zip(self.modules, self.dims, strict=True):
            if isinstance(module, LoraLayer):
                a: Any = module.lora_A["default"].weight
                b: Any = module.lora_B["default"].weight
                columns = slice(len(scales), len(scales) + len(a))
                a.data, b.data = self.a[columns].copy_(a.data), b.data.to(self.device, torch.float32)
                a.grad, b.grad = self.a_grad[columns], torch.zeros_like(b)
                self.b.append((b, slice(row, row + dim), columns))
                scales += [module.scaling["default"]] * len(a)
            row += dim
        self.scale: float | Tensor = scales[0] if scales else 1.0
        if len(set(scales)) > 1:
            self.scale = torch.tensor(scales, device=self.device)[:, None]

    def _take_weight(self, layer: Any, quantize: bool) -> Tensor | FourBitWeight:
        """Removes the layer's weight and returns it.

        A 16-bit weight stays on the host for now, since a temporary copy would fragment VRAM.
        """
        weight, state = layer.weight.data, getattr(layer.weight, "quant_state", None)
        layer.weight = None
        if state is None and not quantize:
            return cast(Tensor, weight)
        from bitsandbytes import functional

        if state is None:
            weight, state = functional.quantize_4bit(weight.to(self.device, self.dtype), quant_type="nf4")
        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        values = weight.view(torch.uint8).to(self.device, copy=True)
        scales = scales.to(self.device, torch.float32, copy=True)
        return FourBitWeight(values, scales, state.code.to(self.device, torch.float32))

    def _assemble(self) -> Matrix:
        """Builds the augmented matrix, with zeros in place of the adapters."""
        size = self.outputs + self.padding, self.inputs + self.padding
        matrix = torch.empty(size, dtype=self.dtype, device=self.device)
        matrix[self.outputs :].zero_()
        matrix[:, self.inputs :].zero_()
        targets = torch.split(matrix[: self.outputs, : self.inputs], self.dims)
        for weight, out in zip(self._weights, targets, strict=True):
            if isinstance(weight, FourBitWeight):
                self.passes.dequantize(weight.values, weight.scales, weight.code, out)
            else:
                out.copy_(weight.to(self.device))
        return Matrix(matrix, self.outputs, self.inputs)


class _Project(torch.autograd.Function):
    """A loaded projection as one autograd node, for blocks that have no handwritten backward pass."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor, projection: Projection, context: Context) -> Tensor:
        matrix, padded = projection.matrix(), projection.new_input(len(x))
        x = x.contiguous()
        xa = context.lora_ops.copy_lora_down(x, projection.adapters(matrix), padded)
        out = padded.new_empty(len(x), projection.outputs)
        projection.forward(matrix, padded, out, adapters=context.adapters)
        ctx.projection, ctx.lora_ops = projection, context.lora_ops
        ctx.save_for_backward(x, xa)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None, None]:
        x, xa = ctx.saved_tensors
        matrix = ctx.projection.matrix()
        adapters = ctx.projection.adapters(matrix)
        padded = torch.nn.functional.pad(grad, (0, ctx.projection.padding)).contiguous()
        ctx.lora_ops.lora_up_backward(adapters, padded, xa)
        ctx.lora_ops.lora_down_backward(adapters, padded, x)
        return None, matrix.backward(padded) if ctx.needs_input_grad[1] else None, None, None
