"""Each profile's check can fail."""

import pkgutil
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.planning import manifests
from trainready_runtime.core.errors import Failure
from trainready_runtime.profiles import attention, engines, judging

CPU = torch.device("cpu")


def test_every_row_names_a_check_that_exists():
    assert all(callable(pkgutil.resolve_name(row.check)) for row in manifests().profile if not row.image)


def test_attention_that_sees_the_future_fails(monkeypatch):
    def library(masks):
        def attend(*qkv, causal):
            q, k, v = (each.transpose(1, 2) for each in qkv)
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=masks).transpose(1, 2)

        monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=attend))

    library(masks=True)
    assert "is within" in attention.flash_attn(CPU)
    library(masks=False)
    with pytest.raises(Failure, match="is off by"):
        attention.flash_attn(CPU)


def test_an_engine_that_chooses_other_tokens_fails(tmp_path):
    model, tokens = judging.tiny_model(tmp_path), list(engines.PROMPT)
    for _ in range(engines.NEW_TOKENS):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    answer = tokens[len(engines.PROMPT) :]
    assert "agrees" in engines._require_agreement(model, answer)
    with pytest.raises(Failure, match="short of"):
        engines._require_agreement(model, [*answer[:-1], (answer[-1] + 1) % 256])


@pytest.mark.parametrize("last", [4.5, float("nan"), 0.0])
def test_a_loss_that_does_not_fall_fails(last):
    with pytest.raises(Failure):
        judging.require_falling_loss("it", [5.0, last])
