"""Matmuls that accumulate into an fp32 tensor, and which GPUs have matrix units for Triton's."""

import functools

import torch
from torch import Tensor


def add_matmul(total: Tensor, left: Tensor, right: Tensor, factor: float = 1.0) -> None:
    """Adds `factor * left @ right` to `total`. Some devices round the matmul to 16 bits first."""
    if left.dtype == torch.float32:
        total.addmm_(left, right, alpha=factor)
    elif adds_into_fp32(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=torch.float32, alpha=factor, out=total)
    else:
        total.add_(torch.mm(left, right, out=left.new_empty(total.shape)), alpha=factor)


@functools.cache
def adds_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Tests whether a matmul in `dtype` can accumulate into fp32. It depends on torch, BLAS and the GPU."""
    if dtype == torch.float32 or device.type != "cuda":
        return dtype == torch.float32
    ones = torch.ones(16, 16, dtype=dtype, device=device)
    total = ones.float()
    try:
        torch.addmm(total, ones.T, ones, out_dtype=torch.float32, alpha=2.0, out=total)
    except (TypeError, RuntimeError):
        return False
    return bool((total == 33).all())


def has_matrix_units(architecture: str) -> bool:
    """Whether Triton multiplies 16-bit tiles with matrix instructions on this kind of GPU."""
    if architecture.startswith("sm_"):
        return int(architecture[3:]) >= 80
    return architecture.startswith(("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12"))
