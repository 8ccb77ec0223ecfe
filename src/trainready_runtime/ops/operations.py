"""Chooses between the Triton kernels and their PyTorch references."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch

from trainready_kernels import Operations, reference_operations, triton_operations
from trainready_runtime.core.protocol import Feature


def choose_operations(device: torch.device, disabled: Collection[Feature]) -> Operations:
    """Returns the kernels, with references in place of those that verification switched off."""
    reference = reference_operations()
    if device.type in ("cpu", "mps") or "triton" in disabled:
        return reference
    kernels = triton_operations()
    if "delta_net" in disabled:
        kernels = replace(kernels, delta_net=reference.delta_net)
    if "experts" in disabled:
        kernels = replace(kernels, experts=reference.experts)
    return kernels
