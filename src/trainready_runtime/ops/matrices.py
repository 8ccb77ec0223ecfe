"""A frozen weight and its LoRA matrices, stored as one augmented matrix so that one matmul computes both.

    [ W   B ]
    [ sA  0 ]

The forward pass writes x·(sA)ᵀ into padding columns beside x, and multiplies the two by [W B]ᵀ. The backward
pass does the same with grad·B. W is never modified.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainready_kernels import InplaceOps
from trainready_runtime.core.devices import architecture

ALIGNMENT = 64  # padding comes in multiples of this, which keeps rows aligned for the matrix units
FOUR_BIT_BYTES = 0.5 + 4 / 64  # a weight, and its share of a block's scale
_FP8_ALIGNMENT = 128  # of a matmul's inner dimension; 64 is 8% slower on an H100
# Leaves range for adapters that outgrow the frozen weights. FP8 has the same precision at any magnitude.
_FP8_HEADROOM = 8


def rank_padding(rank: int) -> int:
    """Returns the number of padding columns that hold adapters of this total rank."""
    return -(-rank // ALIGNMENT) * ALIGNMENT


class Matrix:
    """The augmented matrix in the compute dtype. `a` and `b` are views of it."""

    def __init__(self, whole: Tensor, outputs: int, inputs: int) -> None:
        self.whole, self.frozen = whole, [whole]
        self.a, self.b = whole[outputs:, :inputs], whole[:outputs, inputs:]
        self._forward, self._backward = whole[:outputs].T, whole[:, :inputs]

    def sync_adapters(self) -> None:
        """Brings the matrix up to date after `a` and `b` were written. Views need no such step."""

    def forward(self, x: Tensor, out: Tensor, add: Tensor | None) -> None:
        """Writes the layer's output plus `add` into `out`, which may be padded, or be `add` itself."""
        out = out[:, : len(self.b)]
        if add is None:
            torch.mm(x, self._forward, out=out)
        else:
            torch.addmm(add, x, self._forward, out=out)

    def backward(self, grad: Tensor) -> Tensor:
        """Returns the input's gradient. The padding of `grad` must hold grad·B."""
        return torch.mm(grad[:, : len(self._backward)], self._backward)


def fp8_dtype(device: torch.device) -> torch.dtype:
    return torch.float8_e4m3fnuz if architecture(device).startswith("gfx94") else torch.float8_e4m3fn


class Fp8Matrix(Matrix):
    """Runs the large matmuls in FP8, with a scale for each token. Backward needs a transposed copy."""

    def __init__(self, source: Matrix, passes: InplaceOps) -> None:
        self.passes, self.dtype = passes, fp8_dtype(source.whole.device)
        self.a, self.b = source.a.clone(), source.b.clone(memory_format=torch.contiguous_format)
        self.largest = torch.finfo(self.dtype).max
        # One scale is enough: a trained matrix's rows differ by far less than FP8's range.
        self.scale = max(float(source.whole.abs().max()), 1e-3) * _FP8_HEADROOM / self.largest
        self.scales = torch.full((1, max(source.whole.shape)), self.scale, device=self.a.device)
        self.whole = self._quantize(_aligned(source.whole))
        self.transposed = self._quantize(_aligned(source.whole.T[: self.a.shape[1]]))
        self.frozen = [self.whole, self.transposed]

    def sync_adapters(self) -> None:
        (outputs, padding), inputs = self.b.shape, len(self.transposed)
        self.whole[:outputs, inputs : inputs + padding] = self._quantize(self.b)
        self.transposed[:, outputs : outputs + padding] = self._quantize(self.a).T

    def forward(self, x: Tensor, out: Tensor, add: Tensor | None) -> None:
        result = out if add is None else torch.empty_like(out)
        self._matmul(x, self.whole[: out.shape[1]], result)
        if add is not None:
            torch.add(add, result[:, : len(self.b)], out=out[:, : len(self.b)])

    def backward(self, grad: Tensor) -> Tensor:
        out = grad.new_empty(len(grad), len(self.transposed))
        return self._matmul(grad[:, : len(self.whole)], self.transposed, out)

    def _matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        x_fp8 = torch.empty(len(x), weight.shape[1], dtype=self.dtype, device=x.device)
        x_scales = self.passes.quantize(x, x_fp8)[:, None]
        weight_scales = self.scales[:, : len(weight)]
        # Fast accumulation is off by up to 0.5%, where rounding to FP8 is off by 4%.
        return torch._scaled_mm(
            x_fp8, weight.T, x_scales, weight_scales, out_dtype=x.dtype, use_fast_accum=True, out=out
        )

    def _quantize(self, x: Tensor) -> Tensor:
        return (x.float() / self.scale).clamp_(-self.largest, self.largest).to(self.dtype)


def _aligned(x: Tensor) -> Tensor:
    return pad(x, (0, -x.shape[1] % _FP8_ALIGNMENT)).contiguous()
