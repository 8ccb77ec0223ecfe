"""A frozen matrix with its adapters in its margins.

[ W   B ]     A thin product writes x·Aᵀ into spare columns beside x. One large product then gives the
[ sA  0 ]     frozen term and the adapters' at once. Backward mirrors it. W itself is never written.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from trainready_kernels import InplaceOps
from trainready_runtime.core.devices import architecture

ALIGNMENT = 64  # spare columns come in multiples of this, which keeps rows aligned for the matrix units
_FP8_ALIGNMENT = 128  # of what a product sums over; 64 is 8% slower on an H100
# For adapters that outgrow the weights beside them. FP8's precision is the same at any size.
_FP8_HEADROOM = 8


def rank_padding(rank: int) -> int:
    return -(-rank // ALIGNMENT) * ALIGNMENT


class Matrix:
    def __init__(self, whole: Tensor, outputs: int, inputs: int) -> None:
        self.whole, self.frozen = whole, [whole]
        self.a, self.b = whole[outputs:, :inputs], whole[:outputs, inputs:]
        self._forward, self._backward = whole[:outputs].T, whole[:, :inputs]

    def adopt_margins(self) -> None:
        """After `a` and `b` were written. Here they are the matrix's own."""

    def forward(self, x: Tensor, out: Tensor, add: Tensor | None) -> None:
        """`out` may have spare columns, for the backward pass to use, or be `add` itself."""
        out = out[:, : len(self.b)]
        if add is None:
            torch.mm(x, self._forward, out=out)
        else:
            torch.addmm(add, x, self._forward, out=out)

    def backward(self, grad: Tensor) -> Tensor:
        return torch.mm(grad[:, : len(self._backward)], self._backward)


def fp8_dtype(device: torch.device) -> torch.dtype:
    return torch.float8_e4m3fnuz if architecture(device).startswith("gfx94") else torch.float8_e4m3fn


class Fp8Matrix(Matrix):
    """The large products in FP8, with a scale for each token. They want the matrix both ways round."""

    def __init__(self, source: Matrix, passes: InplaceOps) -> None:
        self.passes, self.dtype = passes, fp8_dtype(source.whole.device)
        self.a, self.b = source.a.clone(), source.b.clone(memory_format=torch.contiguous_format)
        self.largest = torch.finfo(self.dtype).max
        # One scale serves: a trained matrix's rows differ by far less than FP8's range.
        self.scale = max(float(source.whole.abs().max()), 1e-3) * _FP8_HEADROOM / self.largest
        self.scales = torch.full((1, max(source.whole.shape)), self.scale, device=self.a.device)
        self.whole, self.turned = (
            self._narrowed(pad(x, (0, -x.shape[1] % _FP8_ALIGNMENT)).contiguous())
            for x in (source.whole, source.whole.T[: self.a.shape[1]])
        )
        self.frozen = [self.whole, self.turned]

    def adopt_margins(self) -> None:
        (outputs, spare), inputs = self.b.shape, len(self.turned)
        self.whole[:outputs, inputs : inputs + spare] = self._narrowed(self.b)
        self.turned[:, outputs : outputs + spare] = self._narrowed(self.a).T

    def forward(self, x: Tensor, out: Tensor, add: Tensor | None) -> None:
        product = out if add is None else torch.empty_like(out)
        self._product(x, self.whole[: out.shape[1]], product)
        if add is not None:
            torch.add(add, product[:, : len(self.b)], out=out[:, : len(self.b)])

    def backward(self, grad: Tensor) -> Tensor:
        return self._product(
            grad[:, : len(self.whole)], self.turned, grad.new_empty(len(grad), len(self.turned))
        )

    def _product(self, x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        narrow = torch.empty(len(x), weight.shape[1], dtype=self.dtype, device=x.device)
        scales = self.passes.quantize(x, narrow)[:, None]
        # Fast accumulation is off by up to 0.5%, where rounding to FP8 is off by 4%.
        return torch._scaled_mm(
            narrow, weight.T, scales, self.scales[:, : len(weight)],
            out_dtype=x.dtype, use_fast_accum=True, out=out,
        )  # fmt: skip

    def _narrowed(self, x: Tensor) -> Tensor:
        return (x.float() / self.scale).clamp_(-self.largest, self.largest).to(self.dtype)
