"""The in-place operations in plain PyTorch.

`norm_backward` and `glu_backward` also overwrite their incoming gradient with the recomputed forward result.
The adapters' gradients need that result, and this way it does not have to be saved.
"""

import torch
from torch import Tensor

from trainready_kernels import Activation, HeadNorm, Residual
from trainready_kernels.reference import activate


def norm(x: Tensor, weight: Tensor, eps: float, out: Tensor, residual_out: Tensor | None) -> Tensor:
    """Writes the RMSNorm of x[N, D], and copies x into a contiguous `residual_out`. Returns 1/RMS in fp32."""
    if residual_out is not None:
        residual_out.copy_(x)
    wide = x.float()
    inverse_rms = torch.rsqrt(wide.square().mean(1) + eps)
    out.copy_((wide * inverse_rms[:, None]).to(x.dtype) * weight)
    return inverse_rms


def norm_and_add(x: Tensor, weight: Tensor, eps: float, out: Tensor, residual: Residual) -> Tensor:
    """Does `norm`, and adds the result to the residual as its branch."""
    inverse_rms = norm(x, weight, eps, out, None)
    torch.add(residual.hidden, out, alpha=residual.branch_scale, out=out)
    if residual.output_scale != 1:
        out *= residual.output_scale
    return inverse_rms


def norm_backward(x: Tensor, weight: Tensor, inverse_rms: Tensor, grad: Tensor, total: Tensor) -> None:
    """Adds the gradient of x to `total`, and overwrites `grad` with the norm's output."""
    normalised = x.float() * inverse_rms[:, None]
    total.add_(_gradient_of_norm(normalised, inverse_rms[:, None], grad.float() * weight))
    grad.copy_(normalised.to(x.dtype) * weight)


def norm_gradient(x: Tensor, weight: Tensor, inverse_rms: Tensor, grad: Tensor, out: Tensor) -> None:
    """Writes the gradient of x, and nothing else."""
    inverse_rms = inverse_rms[:, None]
    out.copy_(_gradient_of_norm(x.float() * inverse_rms, inverse_rms, grad.float() * weight))


def head_norm(x: Tensor, norm: HeadNorm, out: Tensor) -> None:
    """Normalises and rotates each head of x[N, heads * D], in fp32."""
    heads, _ = _normalised_heads(x, norm)
    if norm.weight is not None:
        heads *= norm.weight
    if norm.rope:
        rotate(heads.flatten(1), *norm.rope, out, False)
    else:
        out.copy_(heads.flatten(1))


def head_norm_backward(x: Tensor, norm: HeadNorm, grad: Tensor, out: Tensor) -> None:
    """Writes the gradient of x."""
    heads, inverse_rms = _normalised_heads(x, norm)
    grad = grad.to(torch.float32, copy=True)
    if norm.rope:
        rotate(grad, *norm.rope, grad, True)
    grad = grad.view(heads.shape)
    if norm.weight is not None:
        grad *= norm.weight
    out.copy_(_gradient_of_norm(heads, inverse_rms, grad).flatten(1))


def _normalised_heads(x: Tensor, norm: HeadNorm) -> tuple[Tensor, Tensor]:
    heads = torch.unflatten(x, 1, (-1, norm.dim)).float()
    inverse_rms = torch.rsqrt(heads.square().mean(2, keepdim=True) + norm.eps)
    return heads * inverse_rms, inverse_rms


def _gradient_of_norm(normalised: Tensor, inverse_rms: Tensor, grad: Tensor) -> Tensor:
    """Turns the gradient of the normalised x into that of x, in place."""
    along_x = (grad * normalised).mean(-1, keepdim=True)
    return grad.addcmul_(normalised, along_x, value=-1).mul_(inverse_rms)


def glu(gate: Tensor, up: Tensor, activation: Activation, out: Tensor) -> None:
    torch.mul(activate(gate, activation), up, out=out)


def glu_backward(gate: Tensor, up: Tensor, activation: Activation, grad: Tensor) -> None:
    """Overwrites `gate` and `up` with their gradients, and `grad` with `activation(gate) * up`."""
    leaf = gate.detach().requires_grad_()
    with torch.enable_grad():
        activated = activate(leaf, activation)
    (grad_gate,) = torch.autograd.grad(activated, leaf, grad * up)
    gate.copy_(grad_gate)
    grad_up = grad * activated.detach()
    torch.mul(activated.detach(), up, out=grad)
    up.copy_(grad_up)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor, backward: bool) -> None:
    """Applies RoPE, or its transpose, to x[N, heads * D] with tables [1, N, D]. `out` may be x."""
    first, second = torch.unflatten(x, 1, (-1, cos.shape[2])).float().chunk(2, 2)
    (cos1, cos2), (sin1, sin2) = (table[0, :, None].chunk(2, 2) for table in (cos, sin))
    if backward:
        sin1, sin2 = -sin2, -sin1
    out.copy_(torch.cat([first * cos1 - second * sin1, second * cos2 + first * sin2], 2).flatten(1))


def copy(x: Tensor, out: Tensor) -> None:
    out.copy_(x)


def dequantize(packed: Tensor, scales: Tensor, code: Tensor, out: Tensor) -> None:
    """Unpacks bitsandbytes' 4-bit layout into `out`.

    Each byte holds two indices into code[16], the high nibble first, and each block has one scale.
    """
    every_byte = torch.cartesian_prod(code, code)
    values = every_byte.index_select(0, packed.flatten().int()).view(len(scales), -1)
    out.copy_(values.mul_(scales[:, None]).view(out.shape))


def quantize(x: Tensor, out: Tensor) -> Tensor:
    """Writes x[N, D] in the FP8 of `out`, each row scaled so that it just fits. Returns the scales.

    Further columns of `out` become zero.
    """
    scales = (x.abs().amax(1).float() / torch.finfo(out.dtype).max).clamp_(min=1e-30)
    out.copy_(torch.nn.functional.pad(x / scales[:, None], (0, out.shape[1] - x.shape[1])))
    return scales
