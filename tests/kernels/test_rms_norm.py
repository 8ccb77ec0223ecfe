import pytest
import torch

from tests.kernels import exact
from tests.kernels.exact import assert_matches, trainable


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 67, 70), (3, 4096), (2, 5003), (7,), (2, 0, 70)], ids=str)
def test_output_and_gradients(operations, dtype, shape):
    arguments = trainable(*shape, dtype=dtype), trainable(shape[-1], dtype=dtype), 1e-5
    (out,) = assert_matches(operations.rms_norm, exact.rms_norm, arguments, dtype)
    assert out.dtype == dtype


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_weight_leaves_the_output_in_16_bits(operations, half):
    arguments = trainable(9, 70, dtype=half), trainable(70), 1e-5
    (out,) = assert_matches(operations.rms_norm, exact.rms_norm, arguments, half)
    assert out.dtype == half


@pytest.mark.parametrize("frozen", [0, 1], ids=["x", "weight"])
def test_one_frozen_input(operations, frozen):
    arguments = trainable(9, 70), trainable(70), 1e-5
    arguments[frozen].requires_grad_(False)
    assert_matches(operations.rms_norm, exact.rms_norm, arguments, torch.float32)


@pytest.mark.parametrize("eps", [0.0, 1e-6, 1e-5])
def test_eps_on_small_inputs(operations, eps):
    arguments = trainable(9, 70, scale=1e-3), trainable(70), eps
    assert_matches(operations.rms_norm, exact.rms_norm, arguments, torch.float32)


def test_squares_that_would_overflow_fp16(operations):
    arguments = trainable(9, 70, dtype=torch.float16, scale=300), trainable(70, dtype=torch.float16), 1e-5
    assert_matches(operations.rms_norm, exact.rms_norm, arguments, torch.float16)


@pytest.mark.parametrize("upstream", [exact.strided_like, exact.padded_like, exact.broadcast_like])
def test_views(operations, upstream):
    weight = trainable(140)[::2]
    for x in trainable(9, 100)[:, 5:75], trainable(70, 9).T, trainable(3, 4, 70).transpose(0, 1):
        assert_matches(operations.rms_norm, exact.rms_norm, (x, weight, 1e-5), torch.float32, upstream)


def test_refuses_a_weight_of_another_width(operations):
    with pytest.raises(ValueError, match=r"weight\[D\], but got float32\[2, 8\], float32\[7\]"):
        operations.rms_norm(torch.ones(2, 8), torch.ones(7), 1e-5)


def test_refuses_a_weight_on_another_device(operations):
    with pytest.raises(ValueError, match="must share a device"):
        operations.rms_norm(torch.ones(2, 8), torch.ones(8, device="meta"), 1e-5)
