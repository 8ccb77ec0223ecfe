"""Compares bitsandbytes' 4-bit matmul with the unquantized one."""

from __future__ import annotations

import torch

from trainready_runtime.core.errors import Failure
from trainready_runtime.verify.compare import compare, relative_error, worst
from trainready_runtime.verify.grading import Deviation

# NF4 itself is off by 0.09 on normally distributed weights.
TOLERANCE = 0.125


def check_matmul(device: torch.device, dtype: torch.dtype) -> Deviation:
    import bitsandbytes

    if device.type not in getattr(bitsandbytes, "supported_torch_devices", {"cuda"}):
        raise Failure(f"bitsandbytes {bitsandbytes.__version__} does not support {device.type}")
    weight = (torch.randn(1024, 256) / 16).to(dtype)
    packed, state = bitsandbytes.functional.quantize_4bit(weight.to(device), quant_type="nf4")

    def quantised(x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = bitsandbytes.matmul_4bit(x, packed.t(), quant_state=state)
        return output

    def exact(x: torch.Tensor) -> torch.Tensor:
        return x.float() @ weight.float().T

    # One token without a gradient takes a kernel of its own, the one that generation uses.
    token = torch.randn(1, 1, 256).to(dtype)
    error = relative_error(quantised(token.to(device)), exact(token))
    many_tokens = compare(
        quantised, exact, {"x": torch.randn(1, 33, 256)}, device=device, dtype=dtype, tolerance=TOLERANCE
    )
    return worst([Deviation(error, TOLERANCE, "the 4-bit matmul for one token"), many_tokens])
