"""What the interpreter cannot show: offsets beyond 2^31, real memory, a second GPU."""

import copy

import pytest
import torch

from tests.kernels import exact
from tests.kernels.exact import TOLERANCE, assert_close, assert_matches, trainable
from tests.kernels.test_adapters import expected_of
from trainready_kernels import reference_passes
from trainready_runtime.backends.engine.autotune import Mlp
from trainready_runtime.core.devices import Compute

GIB = 2**30
BF16 = torch.bfloat16

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture
def plenty_of_memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 * GIB:
        pytest.skip("needs 40 GiB of free GPU memory")


def beyond_int32(*row_shape):
    rows = 2**31 // torch.Size(row_shape).numel() + 9
    return torch.randn(rows, *row_shape, dtype=BF16, requires_grad=True)


def assert_last_rows_match(operation, definition, *inputs):
    out = operation(*inputs)
    grad = torch.randn_like(out)
    gradients = torch.autograd.grad(out, inputs, grad)
    tails = [tensor[-16:].detach().double().requires_grad_() for tensor in inputs]
    expected_out = definition(*tails)
    expected_gradients = torch.autograd.grad(expected_out, tails, grad[-16:].double())
    for actual, expected in zip((out, *gradients), (expected_out, *expected_gradients), strict=True):
        assert_close(actual[-16:], expected, TOLERANCE[BF16])


def test_rms_norm_beyond_int32(kernels, plenty_of_memory):
    x, weight = beyond_int32(4096), trainable(4096, dtype=BF16)
    assert_last_rows_match(
        lambda x: kernels.rms_norm(x, weight, 0), lambda x: exact.rms_norm(x, weight, 0), x
    )

    grad = torch.zeros_like(x)
    grad[-16:] = 1
    (grad_weight,) = torch.autograd.grad(kernels.rms_norm(x, weight, 0), weight, grad)
    assert_close(grad_weight, exact.rms_norm(x[-16:].double(), 1, 0).sum(0), TOLERANCE[BF16])


def test_rope_beyond_int32(kernels, plenty_of_memory):
    cos, sin = torch.randn(2, 1, 64, 128, dtype=BF16)
    assert_last_rows_match(
        lambda q: kernels.rope(q, q[:, :1], cos, sin)[0],
        lambda q: exact.rope(q, q, cos, sin)[0],
        beyond_int32(4, 64, 128),
    )


def test_swiglu_beyond_int32(kernels, plenty_of_memory):
    assert_last_rows_match(kernels.swiglu, exact.swiglu, beyond_int32(14336), beyond_int32(14336))


def test_cross_entropy_beyond_int32(kernels, plenty_of_memory):
    vocabulary = 128256
    rows = 2**31 // vocabulary + 9
    hidden, weight = trainable(rows, 64, dtype=BF16), trainable(vocabulary, 64, dtype=BF16, scale=0.1)
    labels = torch.randint(vocabulary, (rows,))
    labels[:-16] = -100
    assert_matches(
        lambda *arguments: kernels.linear_cross_entropy(*arguments, chunk_rows=rows),
        lambda hidden, weight, labels: exact.linear_cross_entropy(hidden[-16:], weight, labels[-16:]),
        (hidden, weight, labels),
        BF16,
    )


def test_peak_memory_is_far_below_the_full_logits(operations):
    rows, vocabulary = 16384, 128256
    hidden, weight = trainable(rows, 64, dtype=BF16), trainable(vocabulary, 64, dtype=BF16)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    operations.linear_cross_entropy(hidden, weight, torch.randint(vocabulary, (rows,))).backward()
    assert torch.cuda.max_memory_allocated() - before < rows * vocabulary * BF16.itemsize / 8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_that_is_not_the_current_one(kernels):
    with torch.cuda.device(0), torch.device("cuda:1"):
        assert_matches(kernels.swiglu, exact.swiglu, (trainable(9, 70), trainable(9, 70)), torch.float32)
        assert torch.cuda.current_device() == 0


def test_passes_beyond_int32(kernels, plenty_of_memory):
    x = beyond_int32(4096).detach()
    out, narrow = torch.zeros_like(x), torch.empty_like(x, dtype=torch.float8_e4m3fn)
    kernels.passes.copy(x, out)
    assert torch.equal(out[-16:], x[-16:])

    packed = torch.randint(256, (x.numel() // 2,), dtype=torch.uint8)
    scales, code, expected = torch.rand(x.numel() // 64), torch.randn(16), torch.empty_like(x[-16:])
    kernels.passes.dequantize(packed, scales, code, out)
    reference_passes.dequantize(packed[-16 * 2048 :], scales[-16 * 64 :], code, expected)
    assert torch.equal(out[-16:], expected)

    if torch.version.cuda and torch.cuda.get_device_capability() >= (8, 9):
        factors = kernels.passes.quantize(x, narrow)
        assert_close(narrow[-16:].float() * factors[-16:, None], x[-16:].double(), 2**-4)


def test_fused_products_beyond_int32(kernels, plenty_of_memory):
    from trainready_kernels.fused_adapters import FusedLoraOps

    mlp = Mlp(Compute(torch.device("cuda"), BF16, True), 4096, 4096, 16, "silu", 2**19 + 9)
    mlp.grad[:-16] = mlp.grad_out[:-16] = 0
    tail = copy.copy(mlp)
    for name in "gate_up", "xa", "grad", "grad_out":
        setattr(tail, name, getattr(mlp, name)[-16:])
    expected = expected_of(tail)
    for actual, wanted in zip(mlp.run(FusedLoraOps(kernels.passes)), expected, strict=True):
        assert_close(actual[-len(wanted) :], wanted, TOLERANCE[BF16])
