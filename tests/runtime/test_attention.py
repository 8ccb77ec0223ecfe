"""Attention on packed examples against its definition, with whichever kernels this device gets."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.runtime.tiny import FP32
from tests.support.triton_mode import HAS_TRITON, choose_triton_mode
from trainready_runtime.core.devices import Compute
from trainready_runtime.ops import slice_softmax
from trainready_runtime.ops.attention import AttentionKernels, Heads, HeadShape
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.batches import continued, pack
from trainready_runtime.ops.cache import Cache
from trainready_runtime.ops.slice_softmax import FusedScoreGradient, SliceSoftmax, TritonSoftmax
from trainready_runtime.ops.slices import LONGEST_SLICE, SHORTEST_SLICE, slices

DEVICE = FP32.device


def batch_of(lengths):
    return pack([continued([0], [0] * length) for length in lengths]).to(DEVICE)


def inputs_of(tokens, shape, sinks, dtype=torch.float32):
    torch.manual_seed(0)
    counts = shape.query_heads, shape.kv_heads, shape.kv_heads
    inputs = [torch.randn(tokens, count, shape.dim) for count in counts]
    if sinks:
        inputs.append(2 + torch.randn(shape.query_heads))
    return [x.to(DEVICE, dtype).requires_grad_() for x in inputs]


def by_definition(batch, heads, q, k, v, sinks=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * heads.scale
    if heads.softcap:
        scores = heads.softcap * torch.tanh(scores / heads.softcap)
    index = torch.arange(len(q), device=DEVICE)
    distance = index[:, None] - index
    visible = (distance >= 0) & (distance <= batch.positions[:, None]) & (distance < (heads.window or len(q)))
    weights = scores.masked_fill(~visible, -torch.inf).exp()
    totals = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / totals, v)


def worst_error(attention, lengths, heads, inputs):
    batch, exact = batch_of(lengths), [x.detach().double().requires_grad_() for x in inputs]
    out, expected = attention(batch, heads, *inputs), by_definition(batch, heads, *exact)
    grad = torch.randn_like(out)
    pairs = zip(
        [out, *torch.autograd.grad(out, inputs, grad)],
        [expected, *torch.autograd.grad(expected, exact, grad.double())],
        strict=True,
    )
    return max(float((ours - theirs).detach().norm() / theirs.detach().norm()) for ours, theirs in pairs)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (11, None), (40, 2.0)])
@pytest.mark.parametrize("lengths", [[5], [64], [77, 1, 3, 30, 50]])
def test_slices_give_the_definition(lengths, window, softcap, sinks, monkeypatch):
    monkeypatch.setattr(slice_softmax, "SHORTEST_SLICE", 8)
    monkeypatch.setattr(slice_softmax, "LONGEST_SLICE", 32)
    inputs = inputs_of(sum(lengths), HeadShape(6, 2, 8), sinks)
    assert worst_error(AttentionKernels(fused=False), lengths, Heads(0, 0.4, window, softcap), inputs) < 1e-5


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@pytest.mark.parametrize(("kv_heads", "window"), [(1, None), (2, 11)])
@pytest.mark.parametrize(
    ("softmax", "dtype", "tolerance"),
    [(TritonSoftmax, torch.float32, 1e-5), (FusedScoreGradient, torch.float16, 2e-3)],
)
def test_slices_with_the_triton_kernels_give_it(softmax, dtype, tolerance, kv_heads, window, monkeypatch):
    choose_triton_mode(monkeypatch)
    monkeypatch.setattr(slice_softmax, "SHORTEST_SLICE", 8)
    monkeypatch.setattr(slice_softmax, "LONGEST_SLICE", 16)
    kernels = AttentionKernels(fused=False, slice_softmax=softmax)
    inputs = inputs_of(37, HeadShape(4, kv_heads, 32), False, dtype)
    assert worst_error(kernels, [21, 1, 15], Heads(0, 0.2, window), inputs) < tolerance


@pytest.mark.parametrize(
    ("shape", "window", "sinks"),
    [
        (HeadShape(4, 1, 512), None, False),
        (HeadShape(4, 2, 256), 100, False),
        (HeadShape(4, 2, 256), None, False),
        (HeadShape(8, 2, 64), 100, True),
        (HeadShape(8, 2, 64), None, True),
    ],
)
def test_the_chosen_kernels_give_it_in_bf16(shape, window, sinks):
    attention = choose_attention(Compute(DEVICE, torch.bfloat16, fused_attention=True), [shape], triton=True)
    uses_triton = attention.kernels(shape).slice_softmax is not SliceSoftmax
    assert uses_triton == (DEVICE.type == "cuda" and shape.dim > 256)
    lengths = [150, 3, 77] if DEVICE.type == "cpu" else [1031, 3, 700]
    inputs = inputs_of(sum(lengths), shape, sinks, torch.bfloat16)
    heads = Heads(0, shape.dim**-0.5, window)
    assert worst_error(attention, lengths, heads, inputs) < 2**-6

    kept = []
    with torch.no_grad():
        first = attention(batch_of(lengths), heads, *inputs, kept=kept)
    assert bool(kept) == attention.kernels(shape).can_keep_output(heads, shape.dim, max(lengths), sinks=sinks)
    assert worst_error(partial(attention, kept=kept), lengths, heads, inputs) < 2**-6
    if kept:
        assert attention(batch_of(lengths), heads, *inputs, kept=kept).data_ptr() == first.data_ptr()


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(("kv_heads", "sinks"), [(1, False), (3, True)])
def test_the_banded_backward_pass_gives_it_after_flash_attention(kv_heads, sinks, monkeypatch):
    monkeypatch.setattr("trainready_runtime.ops.attention.BANDED_TOKENS", 4000)
    shape, compute = HeadShape(6, kv_heads, 256), Compute(DEVICE, torch.bfloat16, fused_attention=True)
    kernels = replace(choose_attention(compute, [shape], triton=True).kernels(shape), banded_window=300)
    inputs = inputs_of(1734, shape, sinks, torch.bfloat16)
    assert worst_error(kernels, [1031, 3, 700], Heads(0, 1 / 16, 300), inputs) < 2**-6


@pytest.mark.parametrize("lengths", [[16384], [2047] * 8, [3, 9000, 1, 500], [100] * 50])
def test_no_slice_has_more_scores_than_the_plan_counts(lengths):
    for part in slices(lengths, None, SHORTEST_SLICE, LONGEST_SLICE):
        queries, keys = (each.stop - each.start for each in (part.queries, part.keys))
        assert queries * keys <= SHORTEST_SLICE * (sum(lengths) + 8)


@pytest.mark.parametrize(("dim", "sinks"), [(8, False), (8, True), (512, False)])
@torch.no_grad()
def test_decoding_gives_the_definition(dim, sinks):
    heads, cache = Heads(0, dim**-0.5, window=4), Cache([0], 9, DEVICE)
    q, k, v, *sink = inputs_of(9, HeadShape(6, 2, dim), sinks)
    steps = []
    for token in range(9):
        keys, values = cache.store(heads, k[token, None], v[token, None])
        steps.append(
            cache.attend(heads, q[token, None], keys, values, sink[0] if sinks else None, fused=True)
        )
        cache.advance()
    torch.testing.assert_close(torch.cat(steps), by_definition(batch_of([9]), heads, q, k, v, *sink))
