"""Every family against transformers and PEFT in fp32. A new family's tiny configurations join by themselves.

`pytest tests/runtime/test_families.py -k NAME` runs one configuration.
"""

from dataclasses import replace

import pytest

from tests.runtime.tiny import (
    MODELS,
    assert_generates_as_transformers,
    assert_matches_transformers,
    config_of,
    lean_plan,
    model_of,
)
from trainready_runtime.backends import offload
from trainready_runtime.backends.engine.planner import plan_engine
from trainready_runtime.backends.family_check import find_mismatch
from trainready_runtime.backends.memory import DeviceBudget, MemoryPlan, Workload
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.families import all_families, describe, find_spec
from trainready_runtime.models.loading import meta_model
from trainready_runtime.train.memory_planner import describe_model

each_model = pytest.mark.parametrize("name", MODELS)


def test_every_family_has_a_tiny_configuration_with_a_name_of_its_own():
    counts = [len(family.tiny) for family in all_families().values()]
    assert all(counts) and sum(counts) == len(MODELS)


@each_model
def test_the_spec_claims_every_weight_and_can_be_planned_on_the_meta_device(name):
    model = meta_model(config_of(name))
    describe(model)  # shows a mistake in the family's file with its traceback
    spec, why_generic = find_spec(model)
    assert why_generic is None
    work = Workload(**describe_model(model, 1000), spec=spec, longest=64, step_tokens=64)
    roomy, lean = (plan_engine(work, DeviceBudget(free), None, None) for free in (2**40, 0))
    assert 0 < lean.parts["activations"] < roomy.parts["activations"]


@each_model
@pytest.mark.parametrize("backend", ["engine", "patched"])
def test_lora_has_transformers_loss_and_gradients(backend, name):
    assert_matches_transformers(backend, model_of(name))


@each_model
def test_full_fine_tuning_has_them_with_gradient_checkpointing(name):
    plan = MemoryPlan(checkpointed_blocks=frozenset({0}))
    assert_matches_transformers("patched", model_of(name, Settings(method="full")), plan=plan)


@pytest.mark.slow
@each_model
def test_checkpointing_and_offloading_change_nothing(name, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 5000)
    model = model_of(name)
    lean = lean_plan(model)
    blocks = frozenset(range(len(describe(model.get_base_model()).blocks)))
    everything_offloaded = MemoryPlan(offloaded_layers=lean.offloaded_layers | {0}, activation_budget=0)
    all_checkpointed = replace(lean, checkpointed_blocks=blocks, activation_budget=None)
    keeping = replace(
        lean, checkpointed_blocks=blocks, kept=dict.fromkeys(blocks, frozenset({"attention", "branch"}))
    )
    for plan in lean, replace(everything_offloaded, chunk_tokens=13), all_checkpointed, keeping:
        assert_matches_transformers("engine", model, plan=plan)


@each_model
def test_the_check_at_start_up_passes(name):
    assert find_mismatch(config_of(name)) is None


@pytest.mark.slow
@each_model
def test_generation_gives_transformers_greedy_completions(name):
    assert_generates_as_transformers("engine", model_of(name))
