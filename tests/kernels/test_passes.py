"""The passes work on columns of wider matrices, and must leave the other columns alone."""

import pytest
import torch

from tests.kernels import exact
from tests.kernels.exact import TOLERANCE, assert_close
from tests.kernels.mode import EMULATED_GPU, INTERPRETED
from trainready_kernels import HeadNorm, Residual, reference_passes
from trainready_runtime.ops.matrices import fp8_dtype

MARK = 7.0


@pytest.fixture
def among_marks():
    wholes = []

    def place(values):
        wholes.append(values.new_full((len(values), values.shape[1] + 19), MARK))
        return wholes[-1][:, 3:-16].copy_(values)

    yield place
    for whole in wholes:
        assert (whole[:, :3] == MARK).all() and (whole[:, -16:] == MARK).all()


def wide(*tensors):
    return [tensor.double().requires_grad_() for tensor in tensors]


@pytest.mark.parametrize("width", [37, 4100])
def test_norm(operations, dtype, among_marks, width):
    x, out, grad, total = (among_marks(torch.randn(5, width).to(dtype)) for _ in range(4))
    weight = (1 + torch.randn(width) / 4).to(dtype)
    exact_x, exact_grad, before = wide(x, grad, total)
    expected = exact.rms_norm(exact_x, weight.double(), 0.01)

    inverse_rms = operations.passes.norm(x, weight, 0.01, out, twin := x.new_zeros(x.shape))
    assert torch.equal(twin, x)
    operations.passes.norm_gradient(x, weight, inverse_rms, grad, alone := among_marks(torch.ones_like(x)))
    operations.passes.norm_backward(x, weight, inverse_rms, grad, total)
    assert_close(out, expected, TOLERANCE[dtype])
    assert torch.equal(grad, out)
    (gradient,) = torch.autograd.grad(expected, exact_x, exact_grad)
    assert_close(alone, gradient, TOLERANCE[dtype])
    assert_close(total, before + gradient, TOLERANCE[dtype])


@pytest.mark.parametrize("width", [37, 4100])
def test_norm_and_add(operations, dtype, among_marks, width):
    x, out, hidden = (among_marks(torch.randn(5, width).to(dtype)) for _ in range(3))
    weight = (1 + torch.randn(width) / 4).to(dtype)
    inverse_rms = operations.passes.norm_and_add(x, weight, 0.01, out, Residual(hidden, 0.3, 1.7))
    expected = (hidden.double() + 0.3 * exact.rms_norm(x.double(), weight.double(), 0.01)) * 1.7
    assert_close(out, expected, TOLERANCE[dtype])
    assert_close(inverse_rms, (x.double().square().mean(1) + 0.01).rsqrt(), TOLERANCE[torch.float32])


@pytest.mark.parametrize(("dim", "plain"), [(12, False), (512, False), (256, True)])
def test_head_norm(operations, dtype, among_marks, dim, plain):
    x, out, grad, grad_x = (among_marks((torch.randn(7, 3 * dim) / 8).to(dtype)) for _ in range(4))
    weight, (cos, sin) = (1 + torch.randn(dim) / 4).to(dtype), torch.randn(2, 1, 7, dim).to(dtype)
    exact_x, exact_grad = wide(x, grad)
    expected = exact.rms_norm(exact_x.view(1, 7, 3, dim), 1 if plain else weight.double(), 0.01)
    if not plain:
        heads = expected.transpose(1, 2)
        expected = exact.rope(heads, heads, cos.double(), sin.double())[0].transpose(1, 2)
    expected = expected.reshape(x.shape)

    norm = HeadNorm(dim, 0.01) if plain else HeadNorm(dim, 0.01, weight, (cos, sin))
    operations.passes.head_norm(x, norm, out)
    operations.passes.head_norm_backward(x, norm, grad, grad_x)
    assert_close(out, expected, TOLERANCE[dtype])
    assert_close(grad_x, torch.autograd.grad(expected, exact_x, exact_grad)[0], TOLERANCE[dtype])


@pytest.mark.parametrize("activation", exact.SHARES)
def test_glu(operations, dtype, among_marks, activation):
    gate, up, out, grad = (among_marks(2 * torch.randn(9, 601).to(dtype)) for _ in range(4))
    exact_gate, exact_up, exact_grad = wide(gate, up, grad)
    expected = exact.swiglu(exact_gate, exact_up, activation)

    operations.passes.glu(gate, up, activation, out)
    operations.passes.glu_backward(gate, up, activation, grad)
    gradients = torch.autograd.grad(expected, (exact_gate, exact_up), exact_grad)
    for actual, wanted in zip((out, grad, gate, up), (expected, expected, *gradients), strict=True):
        assert_close(actual, wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("in_place", [False, True])
def test_rotate(operations, dtype, in_place):
    whole, (cos, sin) = torch.randn(7, 5 * 12).to(dtype), torch.randn(2, 1, 7, 12).to(dtype)
    x, values, grad = whole[:, :36], whole[:, 36:].clone(), torch.randn(7, 36).to(dtype)
    exact_x, exact_grad = wide(x, grad)
    heads = exact_x.view(1, 7, 3, 12).transpose(1, 2)
    expected = exact.rope(heads, heads, cos.double(), sin.double())[0].transpose(1, 2).reshape(7, 36)

    out = x if in_place else torch.zeros_like(whole)[:, 5:41]
    operations.passes.rotate(x, cos, sin, out, False)
    assert_close(out, expected, TOLERANCE[dtype])
    operations.passes.rotate(grad, cos, sin, out, True)
    assert_close(out, torch.autograd.grad(expected, exact_x, exact_grad)[0], TOLERANCE[dtype])
    assert torch.equal(whole[:, 36:], values)


def test_copy(operations, dtype, among_marks):
    x, out = (among_marks(torch.randn(9, 601).to(dtype)) for _ in range(2))
    operations.passes.copy(x, out)
    assert torch.equal(out, x)


@pytest.mark.parametrize("shape", [(3, 640), (300, 192), (32, 6)], ids=str)
def test_dequantize(operations, dtype, among_marks, shape):
    indexes, code = torch.randint(16, shape), torch.randn(16)
    scales, pairs = torch.rand(indexes.numel() // 64), indexes.view(-1, 2)
    out = among_marks(torch.zeros(shape, dtype=dtype))
    operations.passes.dequantize((16 * pairs[:, 0] + pairs[:, 1]).byte(), scales, code, out)
    assert_close(out, (code[indexes].view(-1, 64) * scales[:, None]).view(shape).double(), TOLERANCE[dtype])


def test_quantize(operations, among_marks):
    x = among_marks((torch.randn(4, 4100) * torch.tensor([[1e-12], [1], [1e4], [0]])).bfloat16())
    fp8 = torch.float8_e4m3fnuz if (EMULATED_GPU or "").startswith("gfx94") else fp8_dtype(x.device)
    out, expected = (torch.ones(4, 4224).to(fp8) for _ in range(2))
    scales = operations.passes.quantize(x, out)
    torch.testing.assert_close(scales, reference_passes.quantize(x, expected), atol=0, rtol=1e-6)
    assert out.float().abs().amax(1).tolist() == [torch.finfo(fp8).max] * 3 + [0]
    assert not out[:, 4100:].float().any()
    # The interpreter's rounding to FP8 is its own, and loses the carry into the exponent.
    errors = (out[:, :4100].double() * scales[:, None] / x.double() - 1)[:3].abs()
    assert errors.nanmedian() < 2**-5
    if not INTERPRETED:  # the reference divides where the kernel multiplies, which can tip a tie
        assert (out.float() != expected.float()).float().mean() < 0.01
