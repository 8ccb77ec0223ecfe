"""Routed experts against autograd in fp64, on weights that are merged with their adapters."""

import pytest
import torch

from tests.kernels import exact
from tests.kernels.exact import TOLERANCE, assert_close, trainable
from tests.kernels.mode import INTERPRETED
from trainready_kernels.experts import ClampedGlu, ExpertAdapter, ExpertLinear, routed_experts
from trainready_runtime.core.devices import Compute
from trainready_runtime.models.blocks.expert_weights import PackedWeights
from trainready_runtime.models.blocks.parts import Loader
from trainready_runtime.models.stored_experts import Mxfp4Experts

CLAMPED = ClampedGlu(alpha=1.702, limit=1.25)


@pytest.fixture
def dtype(dtype, request):
    if dtype == torch.bfloat16 and INTERPRETED and request.node.callspec.params["operations"] == "triton":
        return torch.float16  # the interpreter cannot multiply matrices in bf16
    return dtype


def layer(experts, outputs, inputs, rank, dtype, *, bias, piece):
    """Returns a layer, and in fp64 its merged weight and its bias."""
    weight = (torch.randn(experts, outputs, inputs) * inputs**-0.5).to(dtype)
    bias = torch.randn(experts, outputs).to(dtype) if bias else None
    merged, adapter = weight.double(), None
    if rank:
        a, b = (
            trainable(experts, rank, inputs, scale=inputs**-0.5),
            trainable(outputs, rank, experts, scale=0.1),
        )
        adapter = ExpertAdapter(a, b.permute(2, 1, 0), 1.5)
        merged = merged + 1.5 * adapter.b.double().mT @ a.double()
    linear = ExpertLinear(lambda: weight.split(piece), experts, outputs, bias, adapter)
    return linear, merged, merged.new_zeros(experts, outputs) if bias is None else bias.double()


def exact_glu(gate_up, activation):
    if activation != CLAMPED:
        return exact.swiglu(*gate_up.chunk(2, -1), activation)
    gate, up = gate_up[..., 0::2].clamp(max=1.25), gate_up[..., 1::2].clamp(-1.25, 1.25)
    return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)


def assert_right(ops, chosen, dtype, *, experts, dim, inner, ranks, activation="silu", bias=False, piece=99):
    x, scores = trainable(len(chosen), dim, dtype=dtype), torch.rand(chosen.shape, requires_grad=True)
    gate_up, *first = layer(experts, 2 * inner, dim, ranks[0], dtype, bias=bias, piece=piece)
    down, *second = layer(experts, dim, inner, ranks[1], dtype, bias=bias, piece=piece)
    out = routed_experts(ops, x, chosen, scores, gate_up, down, activation)

    mixed = exact_glu(torch.einsum("ti,eoi->teo", x.double(), first[0]) + first[1], activation)
    every = torch.einsum("tei,eoi->teo", mixed, second[0]) + second[1]
    expected = (every.take_along_dim(chosen[..., None], 1) * scores[..., None]).sum(1)

    inputs = [x, scores, *(each for one in (gate_up, down) if one.adapter for each in one.adapter[:2])]
    grad = torch.randn_like(out)
    actual = [out, *torch.autograd.grad(out, inputs, grad)]
    wanted = [expected, *torch.autograd.grad(expected, inputs, grad.double())]
    for one, other in zip(actual, wanted, strict=True):
        assert_close(one, other.double(), 2 * TOLERANCE[dtype])  # two layers, each with its roundings


def choices(tokens, top_k, preference):
    return (torch.rand(tokens, len(preference)) + torch.tensor(preference)).topk(top_k).indices


@pytest.mark.slow
def test_uneven_groups_with_idle_experts_first_last_and_between(operations, dtype):
    chosen = choices(70, 2, [-9, 9, 0, -9, 0.5, -9])
    assert_right(operations.experts, chosen, dtype, experts=6, dim=144, inner=48, ranks=(4, 24))


@pytest.mark.slow
def test_weights_in_pieces_with_biases_and_one_adapter(operations, dtype):
    options = {"ranks": (0, 16), "activation": "gelu_pytorch_tanh", "bias": True, "piece": 2}
    assert_right(operations.experts, choices(9, 3, [0] * 5), dtype, experts=5, dim=64, inner=64, **options)


@pytest.mark.parametrize("precision", [torch.float32])  # rounding would move values across the clamp
def test_the_clamped_glu_in_a_whole_layer(operations, precision):
    options = {"ranks": (8, 0), "activation": CLAMPED, "bias": True}
    assert_right(
        operations.experts, choices(1, 2, [0] * 3), precision, experts=3, dim=32, inner=48, **options
    )


def test_the_clamped_glu_passes_gradients_up_to_its_limit(operations, dtype):
    gate_up, scores, grad = torch.randn(11, 2 * 144).to(dtype), torch.rand(11), torch.randn(11, 144).to(dtype)
    gate_up[0, :4] = torch.tensor([1.25, 1.25, -1.25, -1.25])
    inputs = [gate_up.double().requires_grad_(), scores.double().requires_grad_()]
    expected = exact_glu(inputs[0], CLAMPED) * inputs[1][:, None]
    wanted = [expected, *torch.autograd.grad(expected, inputs, grad.double()), expected]

    ops = operations.experts
    out = ops.glu(gate_up, scores, CLAMPED)
    grad_scores = ops.glu_backward(gate_up, scores, CLAMPED, grad)
    for one, other in zip([out, gate_up, grad_scores, grad], wanted, strict=True):
        assert_close(one, other, TOLERANCE[dtype])


def test_mxfp4_is_dequantised_exactly(operations, dtype):
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 10, 2), dtype=torch.uint8)
    loader = Loader(Compute(blocks.device, dtype, fused_attention=True), operations.passes)
    pieces = [slice(0, 2), slice(2, 3)]
    weights = PackedWeights.from_mxfp4(Mxfp4Experts(blocks, scales), (3, 10, 64), pieces, loader)

    # E2M1 has a sign, two bits of exponent and one of mantissa. A GPU's powers of two are not exact.
    blocks, scales = blocks.cpu(), scales.cpu()
    bits = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).double()
    sign, exponent, mantissa = 1 - 2 * (bits // 8), bits // 2 % 4, bits % 2 / 2
    values = sign * torch.where(exponent == 0, mantissa, (1 + mantissa) * 2 ** (exponent - 1))
    expected = (values * 2 ** (scales.double()[..., None] - 127)).flatten(2)
    assert torch.equal(torch.cat([piece.double() for piece in weights.unpacked()]).cpu(), expected)
