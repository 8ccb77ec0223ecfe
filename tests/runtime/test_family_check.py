"""A change in transformers' maths sends a run to the generic path, with a notice."""

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.runtime.tiny import config_of
from trainready_runtime.backends.family_check import find_mismatch


def scale_the_mlp(monkeypatch, factor_of):
    forward = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        modeling_llama.LlamaMLP, "forward", lambda self, x: forward(self, x) * factor_of(self.config)
    )


def test_a_change_of_one_percent_is_found_and_the_run_follows_transformers(place, monkeypatch):
    assert place.train(dry_run=True).plan["path"] == "fast"
    scale_the_mlp(monkeypatch, lambda config: 1.01)
    run = place.train(max_steps=1)
    assert run.plan["path"] == "generic" and "disagrees with" in run.plan["path_reason"]
    assert "`llama` trains on the slower generic path" in run.notices[0]


def test_a_new_option_counts_only_for_a_model_that_uses_it(monkeypatch):
    scale_the_mlp(monkeypatch, lambda config: getattr(config, "mlp_multiplier", 1.0))
    assert find_mismatch(config_of("llama")) is None
    assert "disagrees" in find_mismatch(config_of("llama", mlp_multiplier=0.5))


def test_a_model_that_does_not_run_on_the_cpu_keeps_the_fast_path_with_a_notice(place, monkeypatch):
    def refuse(config):
        raise RuntimeError("this kernel needs a GPU")

    scale_the_mlp(monkeypatch, refuse)
    run = place.train(dry_run=True)
    assert run.plan["path"] == "fast"
    assert "could not be checked" in run.notices[0] and "needs a GPU" in run.notices[0]


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_the_random_state_is_left_alone(name):
    before = torch.get_rng_state()
    find_mismatch(config_of(name))
    assert torch.equal(torch.get_rng_state(), before)
