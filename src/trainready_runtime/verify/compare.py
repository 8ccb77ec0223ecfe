"""Compares a computation on the device with the same one in fp32 on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from trainready_runtime.core.devices import DTYPE_NAMES
from trainready_runtime.verify.grading import Deviation

# One rounding is off by up to 2^-11 in fp16 and 2^-8 in bf16; an operation may make about four.
OPERATION_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2.0**-9, torch.bfloat16: 2.0**-6}

Operation = Callable[..., Tensor | tuple[Tensor, ...]]


def relative_error(actual: Tensor | None, expected: Tensor) -> float:
    """Returns ‖actual - expected‖ / ‖expected‖, or NaN if `actual` is missing or has another shape."""
    if actual is None or actual.shape != expected.shape:
        return math.nan
    # Converted on the CPU, so that a faulty device cannot hide its own error.
    actual, expected = actual.detach().cpu().float(), expected.detach().cpu().float()
    difference = (actual - expected).norm()
    return 0.0 if difference == 0 else float(difference / expected.norm())


def worst(deviations: Iterable[Deviation]) -> Deviation:
    """Returns the deviation that is largest relative to its tolerance."""
    return max(deviations, key=lambda one: math.inf if math.isnan(one.error) else one.error / one.tolerance)


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Makes torch fill new tensors with NaN, so that memory a kernel never wrote cannot look right."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def compare(
    operation: Operation,
    reference: Operation,
    inputs: Mapping[str, Tensor],
    constants: Iterable[Tensor] = (),
    *,
    device: torch.device,
    dtype: torch.dtype,
    tolerance: float | None = None,
) -> Deviation:
    """Returns the worst error of the outputs and the gradients. Both sides get the same rounded inputs."""

    def arguments(on: torch.device, precision: torch.dtype) -> list[Tensor]:
        def copy(x: Tensor) -> Tensor:
            return (x.to(dtype).to(precision) if x.is_floating_point() else x).to(on, copy=True)

        return [copy(x).requires_grad_() for x in inputs.values()] + [copy(x) for x in constants]

    tested, exact = arguments(device, dtype), arguments(torch.device("cpu"), torch.float32)
    outputs, exact_outputs = _as_tuple(operation(*tested)), _as_tuple(reference(*exact))
    # Measured now, since a backward pass may reuse an output's memory.
    errors = [("the output", relative_error(*pair)) for pair in zip(outputs, exact_outputs, strict=True)]

    if all(math.isfinite(error) for _, error in errors):
        # A scalar's upstream gradient is fixed: a random one near zero would underflow in fp16.
        upstream = [torch.randn(y.shape).to(dtype) if y.ndim else torch.tensor(0.75) for y in exact_outputs]
        for side in outputs, exact_outputs:
            copies = [dy.to(y.device, y.dtype, copy=True) for dy, y in zip(upstream, side, strict=True)]
            torch.autograd.backward(side, copies)
        for name, x, exact_x in zip(inputs, tested, exact, strict=False):
            assert exact_x.grad is not None
            errors.append((f"the gradient of `{name}`", relative_error(x.grad, exact_x.grad)))

    allowed = OPERATION_TOLERANCE[dtype] if tolerance is None else tolerance
    return worst(Deviation(error, allowed, f"{subject} in {DTYPE_NAMES[dtype]}") for subject, error in errors)


def _as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return outputs if isinstance(outputs, tuple) else (outputs,)
