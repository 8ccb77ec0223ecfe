"""Compares the Gated DeltaNet kernels with their references, as one layer on packed examples."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from trainready_kernels.delta_net import (
    DeltaHeads,
    DeltaNetOps,
    Packing,
    reference_delta_net,
    triton_delta_net,
)
from trainready_kernels.delta_net.layer import DeltaNetLayer
from trainready_runtime.verify.compare import compare, poisoned_memory
from trainready_runtime.verify.grading import Deviation


def check_delta_net(device: torch.device, dtype: torch.dtype) -> Deviation:
    # The heads of real models, so that training finds these kernels compiled already.
    lengths, key_heads, dim = [331, 1, 64, 127], 4, 128
    if device.type == "cpu":  # the interpreter is slow, and cannot multiply bf16 matrices
        lengths, key_heads, dim, dtype = [35], 1, 16, torch.float32
    tokens, value_heads = sum(lengths), 2 * key_heads
    inputs = {
        "q, k and v": torch.randn(tokens, (2 * key_heads + value_heads) * dim),
        "z": torch.randn(tokens, value_heads * dim),
        "b": torch.randn(tokens, value_heads),
        "a": torch.randn(tokens, value_heads),
    }
    constants = [
        torch.randn(4, (2 * key_heads + value_heads) * dim) / 2,
        1 + torch.randn(dim) / 2,
        torch.logspace(-2, 0, value_heads),  # slow decays, so that a state that a chunk loses shows
        torch.randn(value_heads),
        torch.cat([torch.arange(length) for length in lengths]),
        torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32),
    ]

    def layer_of(ops: DeltaNetOps) -> Callable[..., Tensor]:
        def run(*arguments: Tensor) -> Tensor:
            *projected, conv_weight, norm_weight, rate, bias, positions, boundaries = arguments
            heads = DeltaHeads(key_heads, dim, dim, rate.float(), bias.float())
            layer = DeltaNetLayer(ops, heads, conv_weight, norm_weight, 1e-6)
            return layer.differentiable(torch.cat(projected, 1), positions, Packing(lengths, boundaries))

        return run

    tested, reference = layer_of(triton_delta_net()), layer_of(reference_delta_net())
    with poisoned_memory():
        return compare(tested, reference, inputs, constants, device=device, dtype=dtype)
