"""The choices that only a GPU makes. A CPU has Triton's interpreter, and a formula for FlashAttention."""

from types import SimpleNamespace

import pytest
import torch

from tests.runtime.test_attention import DEVICE, inputs_of, worst_error
from tests.support.triton_mode import HAS_TRITON, choose_triton_mode
from trainready_runtime.bench.shapes import SHAPES
from trainready_runtime.core.devices import Compute
from trainready_runtime.models.families import describe
from trainready_runtime.models.loading import meta_model
from trainready_runtime.ops import attention, attention_autotune
from trainready_runtime.ops.attention import AttentionKernels, Heads, HeadShape
from trainready_runtime.ops.slice_softmax import FusedScoreGradient, TritonSoftmax

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")

FP16 = Compute(DEVICE, torch.float16, fused_attention=True)
FLASH = AttentionKernels(packed=True, packed_windows=True)
SHAPE = HeadShape(2, 1, 256)


def flash_by_formula(q, k, v, batch, heads):
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    hidden = (distance < 0) | (distance > batch.positions[:, None]) | (distance >= heads.window)
    scores = (q.float().transpose(0, 1) @ k[:, 0].float().T * heads.scale).masked_fill(hidden, -torch.inf)
    return (scores.softmax(2) @ v[:, 0].float()).transpose(0, 1).to(q.dtype), scores.logsumexp(2)


@pytest.fixture
def ours_is_faster(monkeypatch):
    """Returns a function that says whether our kernels win the timing from now on."""
    choose_triton_mode(monkeypatch)
    monkeypatch.setattr(attention_autotune, "_TIMED_SCORES_TOKENS", 40)
    monkeypatch.setattr(attention_autotune, "_CHECKED_LENGTHS", (30, 3))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(attention, "_packed", flash_by_formula)
        monkeypatch.setattr(attention_autotune, "architecture", lambda _: "gfx1100")

    def decide(faster):
        def seconds(case, kernels):
            is_ours = bool(kernels.banded_window) or kernels.slice_softmax is FusedScoreGradient
            return 1 if is_ours == faster else 2

        monkeypatch.setattr(attention_autotune._Case, "seconds", seconds)

    return decide


def spoil(monkeypatch, module, name):
    """Makes a kernel's last result a tenth too large."""
    real = getattr(module, name)

    def spoiled(*arguments):
        *others, last = real(*arguments)
        return *others, 1.1 * last

    monkeypatch.setattr(module, name, spoiled)


def test_the_banded_backward_pass_is_chosen_only_if_right_and_faster(ours_is_faster, monkeypatch):
    from trainready_kernels import window_gradient

    def chosen():
        return attention_autotune._with_banded_backward(FP16, SHAPE, FLASH, 20)

    ours_is_faster(False)
    assert chosen() == FLASH
    ours_is_faster(True)
    banded, inputs = chosen(), inputs_of(74, SHAPE, True, torch.float16)
    assert banded.banded_window == 20
    assert worst_error(banded, [70, 4], Heads(0, 1 / 16, 20), inputs) < 2e-3
    spoil(monkeypatch, window_gradient, "window_gradient")
    assert chosen() == FLASH


def test_the_fused_score_gradient_is_chosen_only_if_right_and_faster(ours_is_faster, monkeypatch):
    from trainready_kernels import score_gradient

    def chosen():
        return attention_autotune._choose_softmax(FP16, HeadShape(2, 1, 64))

    ours_is_faster(False)
    assert chosen() is TritonSoftmax
    ours_is_faster(True)
    assert chosen() is FusedScoreGradient
    spoil(monkeypatch, score_gradient, "score_gradient")
    assert chosen() is TritonSoftmax


@pytest.mark.parametrize(
    ("window", "triton", "expected"),
    [(512, True, 512), (None, True, None), (4096, True, None), (512, False, None)],
)
def test_the_banded_pass_is_tried_for_short_windows_on_heads_of_256(window, triton, expected, monkeypatch):
    monkeypatch.setattr(attention_autotune, "architecture", lambda _: "sm_90")
    monkeypatch.setattr(attention_autotune, "_choose_kernels", lambda *_: FLASH)
    agreeable = SimpleNamespace(precompile=lambda *_: None, agrees_and_is_faster=lambda *_: True)
    monkeypatch.setattr(attention_autotune, "_Case", lambda *_: agreeable)
    gpu, narrow = Compute(torch.device("cuda"), torch.bfloat16, fused_attention=True), HeadShape(2, 1, 128)
    chosen = attention_autotune.choose_attention(gpu, [SHAPE, narrow], triton=triton, window=window)
    assert (chosen.kernels(SHAPE).banded_window, chosen.kernels(narrow).banded_window) == (expected, None)


@pytest.mark.parametrize(("length", "uses_cudnn"), [(512, True), (513, False)])
def test_cudnn_is_not_tried_where_a_window_rules_it_out(length, uses_cudnn, monkeypatch):
    agreeable = SimpleNamespace(agrees=lambda *_: True, agrees_and_is_faster=lambda *_: True)
    monkeypatch.setattr(attention_autotune, "_Case", lambda *_, **__: agreeable)
    monkeypatch.setattr(torch.version, "hip", None)
    spec = describe(meta_model(SHAPES["Gemma-4-12B-6-layers"].config()))
    assert spec.always_windowed == {HeadShape(16, 8, 256)}
    gpu = Compute(torch.device("cuda"), torch.bfloat16, fused_attention=True)
    chosen = attention_autotune.choose_attention(
        gpu, spec.head_shapes, length, triton=False, window=512, always_windowed=spec.always_windowed
    )
    assert chosen.uses_cudnn == uses_cudnn
