"""The fused thin products are used only where they prove right, and faster, on the device itself."""

from __future__ import annotations

import traceback
from functools import partial

import torch
from torch import Tensor

from trainready_kernels import Activation, InplaceOps
from trainready_kernels.adapters import Adapters, LoraOps
from trainready_runtime.backends.memory import Workload
from trainready_runtime.core.devices import Compute, architecture, release_memory, seconds_of
from trainready_runtime.ops.matrices import rank_padding

_TOLERANCE = 2.0**-6  # both sides round to 16 bits; a lost tile is off by over 0.05
_ROWS = 2043  # as many as a micro-batch has, and no multiple of a tile


def choose_products(compute: Compute, passes: InplaceOps, work: Workload, activation: Activation) -> LoraOps:
    plain, device = LoraOps(passes), compute.device
    if not work.triton:
        return plain
    from trainready_kernels.fused_adapters import FusedLoraOps, can_fuse

    widths = work.hidden, work.intermediate, work.queries, work.keys
    if not can_fuse(architecture(device), compute.dtype, work.rank, widths):
        return plain
    fused = FusedLoraOps(passes)
    try:
        mlp = partial(Mlp, compute, work.hidden, work.intermediate, work.rank, activation, _ROWS)
        narrow = partial(Mlp, compute, work.keys, work.queries, work.rank, activation, _ROWS)
        agrees = all(
            (tried - trusted).float().norm() <= _TOLERANCE * trusted.float().norm()
            for make, run in ((mlp, Mlp.run), (narrow, Mlp.run_as_attention))
            for tried, trusted in zip(run(make(), fused), run(make(), plain), strict=True)
        )
        seconds = [seconds_of(partial(mlp().run, each), device) for each in (fused, plain)]
    except Exception:  # Triton's refusals are of its own classes
        traceback.print_exc()
        return plain
    finally:
        release_memory(device)
    return fused if agrees and seconds[0] < seconds[1] else plain


class Mlp:
    """All that lies between an MLP's large products, on numbers that are the same for each instance."""

    def __init__(
        self, compute: Compute, hidden: int, width: int, rank: int, activation: Activation, rows: int
    ) -> None:
        generator = None if compute.device.type == "meta" else torch.Generator(compute.device).manual_seed(0)

        def noise(*size: int, scale: float = 1.0) -> Tensor:
            return torch.empty(size, dtype=compute.dtype, device=compute.device).normal_(
                std=scale, generator=generator
            )

        def adapters(inputs: int, outputs: int, count: int) -> Adapters:
            spare, b_grads = rank_padding(count * rank), []
            matrix = noise(spare, inputs + spare, scale=inputs**-0.5)
            a, b = matrix[:, :inputs], matrix.new_zeros(count * outputs, spare)
            a[count * rank :] = 0
            for place in range(count):
                own = slice(place * outputs, (place + 1) * outputs), slice(place * rank, (place + 1) * rank)
                b[own] = noise(outputs, rank, scale=outputs**-0.5)
                b_grads.append((noise(outputs, rank).float(), *own))
            return Adapters(a, b, 1.5, noise(count * rank, inputs).float(), b_grads)

        self.activation = activation
        self.first, self.second = adapters(hidden, width, 2), adapters(width, hidden, 1)
        before, after = len(self.first.a), len(self.second.a)
        self.gate_up, self.xa = noise(rows, 2 * width + before), noise(rows, before)
        self.x, self.grad = noise(rows, width + after), noise(rows, width)
        self.grad_out = noise(rows, hidden + after)

    def run(self, products: LoraOps) -> list[Tensor]:
        first, second = self.first, self.second
        xa = products.glu_lora_down(self.gate_up, self.activation, second, self.x)
        products.lora_up_backward(second, self.grad_out, xa)
        products.glu_lora_backward(
            self.gate_up, self.activation, self.grad, first, self.xa, second, self.grad_out
        )
        return [
            second.inputs(self.x), second.xa(self.x), second.grad_xa(self.grad_out), second.a_grad,
            self.gate_up, first.grad_xa(self.gate_up),
            *(total for total, _, _ in (*first.b_grads, *second.b_grads)),
        ]  # fmt: skip

    def run_as_attention(self, products: LoraOps) -> list[Tensor]:
        """Whose mix is only copied."""
        xa = products.copy_lora_down(self.grad, self.second, self.x)
        products.lora_up_backward(self.second, self.grad_out, xa)
        return [
            self.x,
            self.second.xa(self.x),
            self.second.grad_xa(self.grad_out),
            self.second.b_grads[0][0],
        ]
