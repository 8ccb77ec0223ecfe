"""Copies between the host and a GPU that do not make the host wait for the GPU's queued work."""

from __future__ import annotations

import torch
from torch import Tensor


def pinned_like(tensor: Tensor) -> Tensor:
    """Allocates a contiguous host tensor, in pinned memory if there is any. Windows and WSL limit that."""
    try:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    except RuntimeError:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a host tensor to the device. A copy from pageable memory would wait for the GPU."""
    if device.type != "cuda":
        return tensor.to(device)
    return pinned_like(tensor).copy_(tensor).to(device, non_blocking=True)
