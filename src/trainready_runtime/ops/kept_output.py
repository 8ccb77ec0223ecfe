"""Lets gradient checkpointing keep attention's output, so that recomputation skips the forward kernel."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

KeptOutput = list[Tensor]
"""Starts empty. The forward pass fills it, if its attention method can, and the recomputation reads it."""


def kept_or_computed(kept: KeptOutput | None, compute: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Returns the results in `kept`. If it has none yet, computes them and stores them there."""
    if kept is None:
        return compute()
    if not kept:
        kept.extend(compute())
    # Autograd would otherwise attach its graph to the kept tensors.
    return [each.detach() for each in kept]
