"""`--fp8`: whether it can be had, and what it does to the loss."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trainready_kernels import Operations
from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.core.devices import DTYPE_NAMES, Compute, device_name, release_memory
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.data.examples import Row
from trainready_runtime.ops.batches import continued
from trainready_runtime.ops.matrices import Fp8Matrix, Matrix
from trainready_runtime.train.builder import BackendName
from trainready_runtime.train.objectives.base import batch_of

_TOLERANCE = 0.08  # rounding both sides to three bits is off by 0.04


def require_fp8(compute: Compute, operations: Operations, route: BackendName, *, four_bit: bool) -> None:
    """By a trial, with a number of rows that is no multiple of anything."""
    hint = "pass `--no-fp8`"
    needs = {
        "a model with a fast path, and this one has none": route == "generic",
        "our own backward pass, which FSDP, Apple's GPUs and trained token rows do without": route
        == "patched",
        "16-bit weights, and this model's are in 4 bits": four_bit,
        f"bf16, and this run would be in {DTYPE_NAMES[compute.dtype]}": compute.dtype != torch.bfloat16,
    }
    if unmet := [need for need, lacking in needs.items() if lacking]:
        raise Failure(f"`--fp8` needs {unmet[0]}", blame="input", hint=hint)
    x, weight = (torch.randn(rows, 128, device=compute.device, dtype=compute.dtype) for rows in (37, 64))
    try:
        out = x.new_empty(37, 64)
        Fp8Matrix(Matrix(weight, 64, 128), operations.passes).forward(x, out, None)
        error = float((out - x @ weight.T).norm() / out.norm())
        reason = "" if error <= _TOLERANCE else f"its product is off by {error:.2g}"
    except Exception as failure:  # Triton's refusals are of its own classes
        reason = describe(failure)
    if reason:
        cause = f"this {device_name(compute.device)} cannot multiply in FP8: {reason}"
        raise Failure(cause, blame="input", hint=hint)


@torch.no_grad()
def quantize_fp8(network: Backend, rows: Sequence[Row]) -> str:
    assert isinstance(network, Engine)
    texts = [
        row.examples[0].tokens.tolist() for row in rows
    ]  # all their tokens, since grpo's have no answers
    rows = [Row((continued(text[:1], text[1:] or text),), {}) for text in texts]

    def loss() -> float:
        batches = [batch_of(group) for group in network.groups(rows)]
        return sum(float(network.losses(batch)) for batch in batches) / sum(
            len(each.targets) for each in batches
        )

    before = loss()
    network.stack.quantize_fp8()
    release_memory(network.compute.device)
    after = loss()
    return (
        f"FP8 moves the loss on the first rows from {before:.4f} to {after:.4f} ({after / before - 1:+.2%})"
    )
