"""Chooses the fused LoRA kernels only if, on this GPU, they agree with plain PyTorch and are faster."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from trainready_kernels import Activation, InplaceOps
from trainready_kernels.adapters import Adapters, LoraOps
from trainready_runtime.backends.memory import Workload
from trainready_runtime.core.devices import Compute, architecture, release_memory, seconds_of
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.mlp import GatedMlp
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.ops.matrices import rank_padding

_TOLERANCE = 2.0**-6  # both sides round to 16 bits; a lost tile is off by over 0.05
_ROWS = 2043  # as many as a micro-batch has, and no multiple of a tile

_Run = Callable[["Mlp", LoraOps], list[Tensor]]


def choose_lora_ops(compute: Compute, passes: InplaceOps, work: Workload) -> LoraOps:
    plain, device = LoraOps(passes), compute.device
    if not work.triton or not work.spec:
        return plain
    from trainready_kernels.fused_adapters import FusedLoraOps, can_fuse
    from trainready_kernels.launch import precompile

    projections = [part for part in work.spec.parts if isinstance(part, Projection)]
    dims = {dim for projection in projections for dim in (projection.inputs, *projection.dims)}
    cases = _cases(compute, work.spec, work.rank)
    if not cases or not can_fuse(architecture(device), compute.dtype, work.rank, dims):
        return plain
    fused = FusedLoraOps(passes)

    def run_all() -> None:
        for make, run in cases:
            run(make(), fused)
            run(make(), plain)

    try:
        precompile(run_all)
        agrees = all(
            (tried - trusted).float().norm() <= _TOLERANCE * trusted.float().norm()
            for make, run in cases
            for tried, trusted in zip(run(make(), fused), run(make(), plain), strict=True)
        )
        make, run = cases[0]
        fused_seconds, plain_seconds = (
            seconds_of(partial(run, make(), ops), device) for ops in (fused, plain)
        )
    except Exception:  # Triton raises classes of its own
        traceback.print_exc()
        return plain
    finally:
        release_memory(device)
    return fused if agrees and fused_seconds < plain_seconds else plain


def _cases(compute: Compute, spec: ModelSpec, rank: int) -> list[tuple[Callable[[], Mlp], _Run]]:
    """Lists how to make and run a check for each distinct shape of mixer, MLPs first."""
    mixers = [block.mixer for block in spec.blocks if isinstance(block, MixerBlock)]
    mlps = {(x.in_proj.inputs, x.out_proj.inputs, x.activation) for x in mixers if isinstance(x, GatedMlp)}
    others = {(min(x.in_proj.dims), x.out_proj.inputs) for x in mixers if not isinstance(x, GatedMlp)}
    cases: list[tuple[Callable[[], Mlp], _Run]] = []
    for hidden, inner, activation in sorted(mlps):
        cases.append((partial(Mlp, compute, hidden, inner, rank, activation, _ROWS), Mlp.run))
    for outer, inner in sorted(others):
        cases.append((partial(Mlp, compute, outer, inner, rank, "silu", _ROWS), Mlp.run_as_attention))
    return cases


class Mlp:
    """Inputs for everything between an MLP's large matmuls. Every instance gets the same random numbers."""

    def __init__(
        self, compute: Compute, hidden: int, inner: int, rank: int, activation: Activation, rows: int
    ) -> None:
        generator = None if compute.device.type == "meta" else torch.Generator(compute.device).manual_seed(0)

        def noise(*size: int, scale: float = 1.0) -> Tensor:
            empty = torch.empty(size, dtype=compute.dtype, device=compute.device)
            return empty.normal_(std=scale, generator=generator)

        def adapters(inputs: int, outputs: int, count: int) -> Adapters:
            padding, b_grads = rank_padding(count * rank), []
            matrix = noise(padding, inputs + padding, scale=inputs**-0.5)
            a, b = matrix[:, :inputs], matrix.new_zeros(count * outputs, padding)
            a[count * rank :] = 0
            for index in range(count):
                own = slice(index * outputs, (index + 1) * outputs), slice(index * rank, (index + 1) * rank)
                b[own] = noise(outputs, rank, scale=outputs**-0.5)
                b_grads.append((noise(outputs, rank).float(), *own))
            return Adapters(a, b, 1.5, noise(count * rank, inputs).float(), b_grads)

        self.activation = activation
        self.in_proj, self.out_proj = adapters(hidden, inner, 2), adapters(inner, hidden, 1)
        in_padding, out_padding = len(self.in_proj.a), len(self.out_proj.a)
        self.gate_up, self.xa = noise(rows, 2 * inner + in_padding), noise(rows, in_padding)
        self.x, self.grad = noise(rows, inner + out_padding), noise(rows, inner)
        self.grad_out = noise(rows, hidden + out_padding)

    def run(self, ops: LoraOps) -> list[Tensor]:
        """Runs forward and backward, and returns everything that they wrote."""
        in_proj, out_proj = self.in_proj, self.out_proj
        xa = ops.glu_lora_down(self.gate_up, self.activation, out_proj, self.x)
        ops.lora_up_backward(out_proj, self.grad_out, xa)
        ops.glu_lora_backward(
            self.gate_up, self.activation, self.grad, in_proj, self.xa, out_proj, self.grad_out
        )
        return [
            out_proj.inputs(self.x),
            out_proj.xa(self.x),
            out_proj.grad_xa(self.grad_out),
            out_proj.a_grad,
            self.gate_up,
            in_proj.grad_xa(self.gate_up),
            *(total for total, _, _ in (*in_proj.b_grads, *out_proj.b_grads)),
        ]

    def run_as_attention(self, ops: LoraOps) -> list[Tensor]:
        """Does the same for a mixer whose output is copied into `out_proj`'s input, as attention's is."""
        out_proj = self.out_proj
        xa = ops.copy_lora_down(self.grad, out_proj, self.x)
        ops.lora_up_backward(out_proj, self.grad_out, xa)
        return [self.x, out_proj.xa(self.x), out_proj.grad_xa(self.grad_out), out_proj.b_grads[0][0]]
