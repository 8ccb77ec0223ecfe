"""Gated DeltaNet's operations, against their definitions in fp64 and against transformers."""

import pytest
import torch
from torch.nn.functional import normalize, pad, silu, softplus

from tests.kernels.exact import TOLERANCE, assert_close
from trainready_kernels import reference_operations
from trainready_kernels.delta_net import (
    DeltaHeads,
    Packing,
    reference,
)
from trainready_kernels.delta_net.layer import DeltaNetLayer

AWKWARD = (67, 1, 2, 32)
only_fp32 = pytest.mark.parametrize("dtype", [torch.float32], ids=str)


def make_heads(key_heads=1, key_dim=128, value_dim=128, rates=(0.02, 1.0)):
    return DeltaHeads(key_heads, key_dim, value_dim, torch.tensor(rates), torch.randn(len(rates)))


def packing_of(lengths):
    return Packing(lengths, torch.tensor([0, *lengths]).cumsum(0).int())


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])


def noise(rows, width, dtype):
    """Returns columns of a wider matrix, as the engine passes them."""
    return torch.randn(rows, width + 16).to(dtype)[:, :width]


def rule_inputs(heads, lengths, dtype):
    qkv = noise(sum(lengths), sum(heads.widths), dtype)
    q_and_k = qkv[:, : 2 * heads.widths[0]].unflatten(1, (-1, heads.key_dim))
    q_and_k.copy_(normalize(q_and_k.float(), dim=2))
    return qkv, noise(sum(lengths), 2 * heads.value_heads, dtype)


def in_fp64(*tensors):
    return [x.double().requires_grad_() for x in tensors]


def exact_conv(x, weight, heads, lengths):
    windows = [pad(each, (0, 0, len(weight) - 1, 0)).unfold(0, len(weight), 1) for each in x.split(lengths)]
    q, k, v = silu((torch.cat(windows) * weight.T).sum(2)).split(heads.widths, 1)
    q_and_k = torch.cat([q, k], 1).unflatten(1, (-1, heads.key_dim))
    return torch.cat([(q_and_k / (q_and_k.square().sum(2, keepdim=True) + 1e-6).sqrt()).flatten(1), v], 1)


def split_heads(qkv, gates, heads):
    """Returns q, k, v, beta and the decay's logarithm, for each token and value head."""
    q, k, v = qkv.split(heads.widths, 1)
    group = heads.value_heads // heads.key_heads
    q, k = (x.unflatten(1, (-1, heads.key_dim)).repeat_interleave(group, 1) for x in (q, k))
    b, a = gates.chunk(2, 1)
    log_decay = -heads.decay_rate * softplus(a + heads.decay_bias)
    return q, k, v.unflatten(1, (-1, heads.value_dim)), b.sigmoid(), log_decay


def exact_rule(qkv, gates, heads, lengths, states=None):
    """Runs the rule token by token. Returns the output and each example's last state."""
    if states is None:
        states = qkv.new_zeros(len(lengths), heads.value_heads, heads.key_dim, heads.value_dim)
    tokens, out, last = zip(*split_heads(qkv, gates, heads), strict=True), [], []
    for length, first_state in zip(lengths, states, strict=True):
        state = first_state
        for _ in range(length):
            q, k, v, beta, log_decay = next(tokens)
            state = state * log_decay.exp()[:, None, None]
            update = beta[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
            state = state + torch.einsum("hk,hv->hkv", k, update)
            out.append(torch.einsum("hk,hkv->hv", q, state).flatten() / heads.key_dim**0.5)
        last.append(state)
    return torch.stack(out), torch.stack(last)


def assert_rule_matches(operations, qkv, gates, heads, lengths, tolerance):
    """Compares the output, and the gradients of q, k, v, b and a, each for itself."""
    wide = in_fp64(qkv, gates)
    expected, _ = exact_rule(*wide, heads, lengths)
    out, grad = (noise(len(qkv), heads.widths[2], qkv.dtype) for _ in range(2))
    expected.backward(grad.double())

    packing = packing_of(lengths)
    saved = operations.delta_net.delta_rule(qkv, gates, heads, packing, out, None, True)
    assert_close(out, expected, tolerance)
    operations.delta_net.delta_rule_backward(qkv, gates, heads, packing, saved, grad)
    actual = *qkv.split(heads.widths, 1), *gates.chunk(2, 1)
    wanted = *wide[0].grad.split(heads.widths, 1), *wide[1].grad.chunk(2, 1)
    for gradient, exact_gradient in zip(actual, wanted, strict=True):
        assert_close(gradient, exact_gradient, tolerance)


def test_conv_stays_within_each_example(operations, dtype, key_dim=128, taps=4):
    heads = make_heads(key_dim=key_dim, value_dim=56)
    x, out, grad = (noise(sum(AWKWARD), sum(heads.widths), dtype) for _ in range(3))
    weight, positions = torch.randn(taps, x.shape[1]).to(dtype), positions_of(AWKWARD)
    (wide,) = in_fp64(x)
    expected = exact_conv(wide, weight.double(), heads, AWKWARD)
    expected.backward(grad.double())

    operations.delta_net.conv(x, weight, heads, positions, out)
    operations.delta_net.conv_backward(x, weight, heads, positions, grad)
    for actual, wanted in (out, expected), (x, wide.grad):
        for part, exact_part in zip(
            actual.split(heads.widths, 1), wanted.split(heads.widths, 1), strict=True
        ):
            assert_close(part, exact_part, TOLERANCE[dtype])


def test_gated_norm(operations, dtype, dim=128):
    x, gate, out, grad = (noise(37, 3 * dim, dtype) for _ in range(4))
    x[0] *= 1e-3  # so that eps counts
    weight, (wide_x, wide_gate) = torch.randn(dim).to(dtype), in_fp64(x, gate)
    normalised = torch.rms_norm(wide_x.unflatten(1, (3, dim)), [dim], weight.double(), 1e-5)
    expected = normalised.flatten(1) * silu(wide_gate)
    expected.backward(grad.double())

    operations.delta_net.gated_norm(x, gate, weight, 1e-5, out)
    operations.delta_net.gated_norm_backward(x, gate, weight, 1e-5, grad)
    for actual, wanted in (out, expected), (grad, expected), (x, wide_x.grad), (gate, wide_gate.grad):
        assert_close(actual, wanted, TOLERANCE[dtype])


@only_fp32
def test_conv_and_norm_with_heads_that_are_no_power_of_two(operations, dtype):
    test_conv_stays_within_each_example(operations, dtype, key_dim=24, taps=3)
    test_gated_norm(operations, dtype, dim=24)


@pytest.mark.slow
def test_rule_on_packed_examples(operations, dtype):
    heads = make_heads()
    inputs = rule_inputs(heads, AWKWARD, dtype)
    assert_rule_matches(operations, *inputs, heads, AWKWARD, TOLERANCE[dtype])


@pytest.mark.slow
def test_rule_continues_from_given_states(operations, dtype):
    heads = make_heads()
    states = torch.randn(2, heads.value_heads, heads.key_dim, heads.value_dim)
    for lengths in (35, 2), (1, 1):
        qkv, gates = rule_inputs(heads, lengths, dtype)
        expected, last = exact_rule(qkv.double(), gates.double(), heads, lengths, states.double())
        out = noise(len(qkv), heads.widths[2], dtype)
        assert (
            operations.delta_net.delta_rule(qkv, gates, heads, packing_of(lengths), out, states, False) == []
        )
        assert_close(out, expected, TOLERANCE[dtype])
        assert_close(states, last, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize(("key_dim", "value_dim"), [(16, 64), (64, 16), (12, 20)])
def test_rule_with_other_heads(operations, key_dim, value_dim):
    heads = make_heads(2, key_dim, value_dim, rates=(0.01, 0.1, 0.3, 0.02, 0.5, 1.0))
    inputs = rule_inputs(heads, (40, 3), torch.float32)
    assert_rule_matches(operations, *inputs, heads, (40, 3), TOLERANCE[torch.float32])


def test_rule_when_one_key_repeats(operations):
    """Without decay and with full updates, a power series for the solver would have terms of 10⁸."""
    heads = make_heads(key_dim=16, value_dim=16, rates=(1e-3,))
    qkv, gates = rule_inputs(heads, (70,), torch.float32)
    qkv[:, 16:32] = normalize(qkv[:1, 16:32] + 0.2 * qkv[:, 16:32])
    gates[:, 0] += 4
    assert_rule_matches(operations, qkv, gates, heads, (70,), 1e-5)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # the interpreter's sigmoid of -200
def test_rule_with_saturated_gates(operations):
    heads = make_heads(key_dim=16, value_dim=16, rates=(16.0, 0.1))
    qkv, gates = rule_inputs(heads, (70,), torch.float32)
    gates[::5, :2], gates[1::7, :2], gates[::3, 2:] = -200, 200, -200
    # G reaches -1,000, where fp32's steps are 6e-5.
    assert_rule_matches(operations, qkv, gates, heads, (70,), 1e-4)


def test_the_reference_carries_on_from_segment_to_segment(monkeypatch):
    monkeypatch.setattr(reference, "SEGMENT", 24)
    monkeypatch.setattr(reference, "CHUNK", 8)
    test_rule_on_packed_examples(reference_operations(), torch.float32)
    test_conv_stays_within_each_example(reference_operations(), torch.float32, 24, 4)
    test_gated_norm(reference_operations(), torch.float32, 24)


@pytest.mark.slow
@only_fp32
def test_the_layer_has_the_output_and_all_gradients_of_transformers(operations, dtype):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

    sizes = {"num_key_heads": 1, "num_value_heads": 2, "key_head_dim": 16, "value_head_dim": 32}
    config = Qwen3_5TextConfig(hidden_size=32, **{f"linear_{name}": size for name, size in sizes.items()})
    module, hidden = Qwen3_5GatedDeltaNet(config, 0), torch.randn(sum(AWKWARD), 32)
    module.A_log.data -= 4
    module.norm.weight.data.normal_()
    expected = torch.cat([module(example[None])[0] for example in hidden.split(AWKWARD)])

    heads = DeltaHeads(1, 16, 32, module.A_log.exp(), module.dt_bias)
    conv_weight = module.conv1d.weight[:, 0].T
    layer = DeltaNetLayer(operations.delta_net, heads, conv_weight, module.norm.weight, config.rms_norm_eps)
    linears = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
    projected = torch.cat([linear(hidden) for linear in linears], 1)
    out = module.out_proj(layer.differentiable(projected, positions_of(AWKWARD), packing_of(AWKWARD)))

    grad, parameters = torch.randn_like(out), list(module.parameters())
    ours, theirs = ([y, *torch.autograd.grad(y, parameters, grad)] for y in (out, expected))
    for actual, wanted in zip(ours, theirs, strict=True):
        assert_close(actual, wanted.double(), 1e-5)  # both sides round in fp32
