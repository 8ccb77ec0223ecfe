"""`--fp8`: checks that it works here, turns it on, and reports its effect on the loss."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from trainready_kernels import Operations
from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.core.devices import DTYPE_NAMES, Compute, device_name, release_memory
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.data.examples import Example, Row
from trainready_runtime.ops.batches import continued
from trainready_runtime.ops.matrices import Fp8Matrix, Matrix
from trainready_runtime.train.builder import BackendName
from trainready_runtime.train.objectives.base import batch_of

_TOLERANCE = 0.08  # rounding both operands to FP8's three mantissa bits gives an error of 0.04


def require_fp8(compute: Compute, operations: Operations, backend: BackendName, *, four_bit: bool) -> None:
    """Refuses `--fp8` unless the run allows it, and a small FP8 matmul is right on this device."""
    hint = "pass `--no-fp8`"
    if unmet := _unmet_requirement(compute, backend, four_bit):
        raise Failure(f"`--fp8` needs {unmet}", blame="input", hint=hint)
    x, weight = (torch.randn(rows, 128, device=compute.device, dtype=compute.dtype) for rows in (37, 64))
    try:
        out = x.new_empty(37, 64)
        Fp8Matrix(Matrix(weight, 64, 128), operations.passes).forward(x, out, None)
        error = float((out - x @ weight.T).norm() / out.norm())
        reason = "" if error <= _TOLERANCE else f"its matmul is off by {error:.2g}"
    except Exception as failure:  # Triton raises classes of its own
        reason = describe(failure)
    if reason:
        cause = f"this {device_name(compute.device)} cannot multiply in FP8: {reason}"
        raise Failure(cause, blame="input", hint=hint)


def _unmet_requirement(compute: Compute, backend: BackendName, four_bit: bool) -> str | None:
    if backend == "generic":
        return "a model with a fast path, and this one has none"
    if backend == "patched":
        return "our own backward pass, which FSDP and Apple's GPUs do without"
    if four_bit:
        return "16-bit weights, and this model's are in 4 bits"
    if compute.dtype != torch.bfloat16:
        return f"bf16, and this run would be in {DTYPE_NAMES[compute.dtype]}"
    return None


def _scored(example: Example) -> Example:
    """Makes the loss cover all tokens of a text, since GRPO's rows have no completions."""
    text = example.tokens.tolist()
    return example if example.images else continued(text[:1], text[1:] or text)


@torch.no_grad()
def quantize_fp8(engine: Backend, rows: Sequence[Row]) -> str:
    """Converts the frozen weights to FP8. Returns a notice of how far that moved the loss on `rows`."""
    assert isinstance(engine, Engine)
    rows = [Row((_scored(row.examples[0]),), {}) for row in rows]

    def mean_loss() -> float:
        batches = [batch_of(group) for group in engine.groups(rows)]
        total = sum(float(engine.losses(batch)) for batch in batches)
        return total / sum(len(batch.targets) for batch in batches)

    before = mean_loss()
    engine.stack.quantize_fp8()
    release_memory(engine.compute.device)
    after = mean_loss()
    change = after / before - 1
    return f"FP8 moves the loss on the first rows from {before:.4f} to {after:.4f} ({change:+.2%})"
