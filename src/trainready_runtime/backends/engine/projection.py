"""Frozen linear layers that share an input, with their adapters, as one matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from trainready_kernels import InplaceOps
from trainready_kernels.adapters import Adapters
from trainready_runtime.core.devices import Compute
from trainready_runtime.ops.matrices import Fp8Matrix, Matrix, rank_padding


@dataclass(frozen=True)
class Packed:
    """A weight in bitsandbytes' 4 bits."""

    values: Tensor
    scales: Tensor
    code: Tensor


class Projection:
    """Takes over the modules' frozen weights. Their adapters stay PEFT's parameters, in our memory."""

    def __init__(
        self, modules: Sequence[Any], compute: Compute, passes: InplaceOps, *, quantize: bool
    ) -> None:
        self.passes, self.device, self.dtype = passes, compute.device, compute.dtype
        layers = [getattr(module, "base_layer", module) for module in modules]
        self.widths = [int(layer.out_features) for layer in layers]
        self.inputs, self.outputs = int(layers[0].in_features), sum(self.widths)
        self.bias = None
        if layers[0].bias is not None:
            self.bias = torch.cat([layer.bias.to(self.device, self.dtype) for layer in layers])
        self._adopt_adapters(modules)
        self.parts = [self._take_weight(layer, quantize) for layer in layers]
        self._matrix: Matrix | None = None
        if not any(isinstance(part, Packed) for part in self.parts):
            self._matrix, self.parts = self._assemble(), []
        # Where a checkpoint left some weights unquantised, they need memory of their own to be parked.
        self.parts = [x if isinstance(x, Packed) else x.to(self.device, copy=True) for x in self.parts]
        self.stale = True  # the matrix may hold older adapters than the parameters

    @property
    def frozen(self) -> list[Tensor]:
        if self._matrix is not None:
            return self._matrix.frozen
        return [
            x
            for part in self.parts
            for x in ((part.values, part.scales) if isinstance(part, Packed) else (part,))
        ]

    def matrix(self) -> Matrix:
        """From 4 bits it is unpacked anew each time."""
        matrix = self._matrix or self._assemble()
        if self.stale or self._matrix is None:
            torch.mul(self.a, self.scale, out=matrix.a[: len(self.a)])
            for b, rows, columns in self.b:
                matrix.b[rows, columns] = b
            matrix.adopt_margins()
            self.stale = False
        return matrix

    def quantize_fp8(self) -> None:
        self._matrix = Fp8Matrix(self.matrix(), self.passes)

    def adapters(self, matrix: Matrix) -> Adapters:
        b_grads = [(cast(Tensor, b.grad), rows, columns) for b, rows, columns in self.b]
        return Adapters(matrix.a, matrix.b, self.scale, self.a_grad, b_grads)

    def new_input(self, rows: int) -> Tensor:
        """With spare columns, for x·Aᵀ."""
        return torch.empty(rows, self.inputs + self.spare, dtype=self.dtype, device=self.device)

    def forward(
        self, matrix: Matrix, x: Tensor, out: Tensor, *, adapters: bool, add: Tensor | None = None
    ) -> None:
        if not adapters:
            x[:, self.inputs :].zero_()
        if self.bias is not None:
            add = self.bias if add is None else add + self.bias
        matrix.forward(x, out, add)

    def _adopt_adapters(self, modules: Sequence[Any]) -> None:
        rank = sum(module.r["default"] for module in modules if hasattr(module, "lora_A"))
        self.spare, self.scale = rank_padding(rank), 1.0
        self.a = torch.empty(rank, self.inputs, device=self.device)
        self.a_grad = torch.zeros_like(self.a)
        self.b: list[tuple[Tensor, slice, slice]] = []
        row = column = 0
        for module, width in zip(modules, self.widths, strict=True):
            if hasattr(module, "lora_A"):
                a, b = module.lora_A["default"].weight, module.lora_B["default"].weight
                columns, self.scale = slice(column, column := column + len(a)), module.scaling["default"]
                a.data, b.data = self.a[columns].copy_(a.data), b.data.to(self.device, torch.float32)
                a.grad, b.grad = self.a_grad[columns], torch.zeros_like(b)
                self.b.append((b, slice(row, row + width), columns))
            row += width

    def _take_weight(self, layer: Any, quantize: bool) -> Tensor | Packed:
        """What needs no packing stays on the host: a passing copy would leave a hole in the GPU's memory."""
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
        return Packed(values, scales, state.code.to(self.device, torch.float32))

    def _assemble(self) -> Matrix:
        matrix = torch.empty(
            self.outputs + self.spare, self.inputs + self.spare, dtype=self.dtype, device=self.device
        )
        matrix[self.outputs :].zero_()
        matrix[:, self.inputs :].zero_()
        for part, out in zip(
            self.parts, torch.split(matrix[: self.outputs, : self.inputs], self.widths), strict=True
        ):
            if isinstance(part, Packed):
                self.passes.dequantize(part.values, part.scales, part.code, out)
            else:
                out.copy_(part.to(self.device))
        return Matrix(matrix, self.outputs, self.inputs)
