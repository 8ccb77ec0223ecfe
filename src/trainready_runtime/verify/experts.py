"""Compares the kernels of routed experts with their references, as one layer with adapters."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from trainready_kernels import reference_operations, triton_operations
from trainready_kernels.experts import ClampedGlu, ExpertAdapter, ExpertLinear, ExpertOps, routed_experts
from trainready_kernels.matmul import has_matrix_units
from trainready_runtime.core.devices import architecture
from trainready_runtime.verify.compare import compare, poisoned_memory, worst
from trainready_runtime.verify.grading import Deviation, Skip

_RANK = 16  # the default, so that training finds these kernels compiled already
_PREFERENCES = [0.0, -9.0, 0.6, 0.0, -0.4]  # one expert gets no token, and one gets several tiles of them


def check_experts(device: torch.device, dtype: torch.dtype) -> Deviation:
    tokens, dim, inner = 331, 384, 128
    if device.type == "cpu":  # the interpreter is slow, and cannot multiply bf16 matrices
        tokens, dim, inner, dtype = 7, 32, 16, torch.float32
    elif not has_matrix_units(architecture(device)):
        raise Skip("this GPU computes experts with PyTorch's operations")
    experts = len(_PREFERENCES)
    inputs = {
        "x": torch.randn(tokens, dim),
        "scores": torch.rand(tokens, 2),
        "gate_up's A": torch.randn(experts, _RANK, dim) * dim**-0.5,
        "gate_up's B": torch.randn(2 * inner, _RANK, experts) / 8,
        "down's A": torch.randn(experts, _RANK, inner) * inner**-0.5,
        "down's B": torch.randn(dim, _RANK, experts) / 8,
    }
    constants = [
        (torch.rand(tokens, experts) + torch.tensor(_PREFERENCES)).topk(2).indices,
        torch.randn(experts, 2 * inner, dim) * dim**-0.5,
        torch.randn(experts, 2 * inner),
        torch.randn(experts, dim, inner) * inner**-0.5,
    ]
    glu_inputs = [torch.randn(tokens, 2 * inner), torch.rand(tokens), torch.randn(tokens, inner)]

    both = triton_operations().experts, reference_operations().experts
    layers, glus = ([partial(run, ops) for ops in both] for run in (_layer, _clamped_glu))
    with poisoned_memory():
        layer = compare(layers[0], layers[1], inputs, constants, device=device, dtype=dtype)
        glu = compare(glus[0], glus[1], {}, glu_inputs, device=device, dtype=dtype)
    return worst([layer, glu])


def _layer(ops: ExpertOps, *arguments: Tensor) -> Tensor:
    x, scores, gate_up_a, gate_up_b, down_a, down_b, chosen, gate_up, bias, down = arguments

    def linear(weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> ExpertLinear:
        adapter = ExpertAdapter(a.float(), b.float().permute(2, 1, 0), 1.5)  # as PEFT holds them
        pieces = partial(torch.split, weight, 3)
        return ExpertLinear(pieces, len(weight), weight.shape[1], bias, adapter)

    linears = linear(gate_up, bias, gate_up_a, gate_up_b), linear(down, None, down_a, down_b)
    return routed_experts(ops, x, chosen, scores, *linears, "silu")


def _clamped_glu(ops: ExpertOps, gate_up: Tensor, scores: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """Runs gpt-oss's GLU alone, since in a layer rounding would move values across the clamp.

    Its handwritten gradients are among the outputs.
    """
    glu, scores = ClampedGlu(alpha=1.702, limit=1.25), scores.float()
    outputs = ops.glu(gate_up, scores, glu), ops.glu_backward(gate_up, scores, glu, grad), gate_up, grad
    return tuple(each.requires_grad_() for each in outputs)
