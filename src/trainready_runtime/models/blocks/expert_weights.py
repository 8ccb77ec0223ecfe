"""One frozen weight for each expert, on the device: in the compute dtype, in NF4 or in MXFP4."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from trainready_runtime.models.blocks.parts import Loader
from trainready_runtime.models.stored_experts import Mxfp4Experts

Shape = tuple[int, int, int]  # experts, outputs, inputs
Reader = Callable[[slice], Tensor]  # returns the weights of some experts, on the host

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


def pieces_of(shape: Shape, most_weights: int) -> list[slice]:
    """Splits the experts into runs of at most so many weights, or of one expert."""
    experts, outputs, inputs = shape
    step = max(1, most_weights // (outputs * inputs))
    return [slice(start, min(start + step, experts)) for start in range(0, experts, step)]


@dataclass(frozen=True)
class PlainWeights:
    weight: Tensor

    @classmethod
    def load(cls, read: Reader, shape: Shape, pieces: list[slice], loader: Loader) -> PlainWeights:
        weight = torch.empty(shape, dtype=loader.compute.dtype, device=loader.compute.device)
        for piece in pieces:
            weight[piece] = read(piece)
        return cls(weight)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight]

    def unpacked(self) -> Iterator[Tensor]:
        yield self.weight


@dataclass(frozen=True)
class PackedWeights:
    """Weights in bitsandbytes' 4-bit layout, with a row for each expert."""

    values: Tensor
    scales: Tensor  # fp32, or bytes that hold only the exponent
    code: Tensor
    shape: Shape
    pieces: list[slice]
    loader: Loader

    @classmethod
    def quantize(cls, read: Reader, shape: Shape, pieces: list[slice], loader: Loader) -> PackedWeights:
        """Quantises to NF4, a piece at a time."""
        from bitsandbytes.functional import quantize_4bit

        device, (experts, outputs, inputs) = loader.compute.device, shape
        values = torch.empty(experts, outputs * inputs // 2, dtype=torch.uint8, device=device)
        scales = []
        for piece in pieces:
            weight = read(piece).to(device, loader.compute.dtype).contiguous()
            packed, state = quantize_4bit(weight.flatten(0, 1), quant_type="nf4")
            values[piece] = packed.view(len(weight), -1)
            scales.append(state.absmax.float().view(len(weight), -1))
        return cls(values, torch.cat(scales), state.code.to(device, torch.float32), shape, pieces, loader)

    @classmethod
    def from_mxfp4(
        cls, stored: Mxfp4Experts, shape: Shape, pieces: list[slice], loader: Loader
    ) -> PackedWeights:
        """Keeps the stored numbers exactly. Only the two halves of each byte change places."""
        device, blocks = loader.compute.device, stored.blocks.flatten(1)
        values = torch.empty(blocks.shape, dtype=torch.uint8, device=device)
        for piece in pieces:
            pairs = blocks[piece].to(device)
            values[piece] = (pairs << 4) | (pairs >> 4)
        code = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=device)
        return cls(values, stored.scales.flatten(1).to(device, copy=True), code, shape, pieces, loader)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values, self.scales]

    def unpacked(self) -> Iterator[Tensor]:
        """Yields the weights of each piece. The next piece overwrites them."""
        buffer = self.values.new_empty(
            (self.pieces[0].stop, *self.shape[1:]), dtype=self.loader.compute.dtype
        )
        for piece in self.pieces:
            scales, out = self.scales[piece].flatten(), buffer[: piece.stop - piece.start]
            if scales.dtype == torch.uint8:  # fp32 has the same bias in its exponent
                scales = (scales.int() << 23).view(torch.float32)
            self.loader.passes.dequantize(self.values[piece], scales, self.code, out.view(len(scales), -1))
            yield out
