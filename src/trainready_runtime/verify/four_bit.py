"""bitsandbytes' 4-bit product against the unquantised one."""

from __future__ import annotations

import torch

from trainready_runtime.core.errors import Failure
from trainready_runtime.verify.compare import compare, relative_error, worst
from trainready_runtime.verify.grading import Deviation

# NF4 itself is off by 0.09 on normally distributed weights.
TOLERANCE = 0.125


def check_product(device: torch.device, dtype: torch.dtype) -> Deviation:
    import bitsandbytes

    if device.type not in getattr(bitsandbytes, "supported_torch_devices", {"cuda"}):
        raise Failure(f"bitsandbytes {bitsandbytes.__version__} does not serve {device.type}")
    weight = (torch.randn(1024, 256) / 16).to(dtype)
    packed, state = bitsandbytes.functional.quantize_4bit(weight.to(device), quant_type="nf4")

    def quantised(x: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = bitsandbytes.matmul_4bit(x, packed.t(), quant_state=state)
        return product

    def exact(x: torch.Tensor) -> torch.Tensor:
        return x.float() @ weight.float().T

    # One token without a gradient takes a kernel of its own, the one that generation uses.
    token = torch.randn(1, 1, 256).to(dtype)
    error = relative_error(quantised(token.to(device)), exact(token))
    many = compare(
        quantised, exact, {"x": torch.randn(1, 33, 256)}, device=device, dtype=dtype, tolerance=TOLERANCE
    )
    return worst([Deviation(error, TOLERANCE, "the 4-bit product for one token"), many])
