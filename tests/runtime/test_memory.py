"""Plans for memory, and what happens when it runs out all the same."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig

from tests.runtime.jobs import sums
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.memory import DeviceBudget, Workload
from trainready_runtime.core import devices
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.families import describe
from trainready_runtime.models.loading import meta_model
from trainready_runtime.ops.attention import Attention, AttentionKernels
from trainready_runtime.ops.slice_softmax import FusedScoreGradient
from trainready_runtime.train import setup
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.memory_planner import MemoryPlanner, describe_model

GIB = 2**30
MODEL = meta_model(LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256))
LLAMA_8B = Workload(
    **describe_model(MODEL, trained_parameters=41_943_040),
    spec=describe(MODEL),
    longest=2048,
    step_tokens=16384,
    repetitive=True,
    triton=True,
)
FLASH = Attention(
    AttentionKernels(
        packed=True,
        packed_windows=True,
        packed_sinks=True,
        banded_window=1024,
        slice_softmax=FusedScoreGradient,
    )
)
CARD = DeviceBudget(
    0, host=64 * GIB, flops=7e14, link=5e10, launch_seconds=2e-3, attention=FLASH, cuda_graphs=True
)


def planner(free, *, engine=True, budget=CARD, asked=Settings(), **changes):  # noqa: B008
    return MemoryPlanner(replace(LLAMA_8B, **changes), replace(budget, free=int(free * GIB)), asked, engine)


def test_with_memory_to_spare_nothing_is_offloaded_or_checkpointed():
    plan = planner(76).plan()
    assert (plan.tokens, plan.describe(LLAMA_8B)) == (2048, "no gradient checkpointing and no offloading")


@pytest.mark.parametrize(("free", "four_bit"), [(16, False), (6, False), (7, True), (3, True)])
def test_an_8b_model_fits_small_cards(free, four_bit):
    assert planner(free, four_bit=four_bit).fits()


def test_under_a_cap_a_larger_micro_batch_costs_nothing():
    """With 4,096 tokens the host could not queue the work as fast as an H100 does it."""
    assert planner(7, four_bit=True).plan().tokens > 4096


def test_streamed_weights_are_not_copied_for_a_small_remainder():
    plan = planner(8, repetitive=False, step_tokens=30000, usual_step_tokens=18000).plan()
    assert plan.offloaded_layers and 9000 <= plan.tokens < 9500


@pytest.mark.slow
@settings(max_examples=25)
@given(st.floats(1, 100), st.floats(0, 64), st.booleans(), st.booleans(), st.sampled_from([100, 2048, 32768]))
def test_a_plan_keeps_within_the_device_and_the_host(free, host, linked, four_bit, longest):
    budget = replace(CARD, host=int(host * GIB), link=CARD.link * linked)
    chosen = planner(free, budget=budget, four_bit=four_bit, longest=longest)
    plan = chosen.plan()
    assert plan.tokens >= longest
    if not linked:
        assert (plan.offloaded_layers, plan.activation_budget, plan.embedding_on_host) == (set(), None, False)
    if plan.bytes <= chosen.budget.free:
        on_host = (
            len(plan.offloaded_layers) * (0.11 if four_bit else 0.4) * GIB
            + plan.saved_token_bytes * plan.tokens
            - plan.parts["activations"]
        )
        assert on_host <= budget.host
        assert replace(chosen, budget=replace(chosen.budget, free=2 * chosen.budget.free)).fits()


@pytest.mark.parametrize(("four_bit", "card"), [(False, 8), (True, 6)])
def test_a_model_without_a_family_fits_a_small_card_by_offloading(four_bit, card):
    def plan(free, **changes):
        return planner(free, engine=False, spec=None, four_bit=four_bit, **changes).plan()

    roomy, small = plan(79), plan(card)
    assert (roomy.offloaded_layers, roomy.activation_budget, roomy.host_bytes) == (set(), None, 0)
    assert small.bytes <= card * GIB and small.offloaded_layers
    assert small.parts["weights"] + small.host_bytes > roomy.parts["weights"]
    assert not plan(6, trained_parameters=0).offloaded_layers
    no_host = MemoryPlanner(
        replace(LLAMA_8B, spec=None), replace(CARD, free=6 * GIB, host=GIB), Settings(), False
    )
    assert not no_host.fits()


def test_the_plan_counts_the_host_memory_that_offloading_takes():
    resident, small = planner(76).plan(), planner(6).plan()
    assert resident.host_bytes == 2 * 128256 * 4096  # only the embedding table
    assert len(small.offloaded_layers) * 0.4 * GIB < small.host_bytes - resident.host_bytes < CARD.host


def test_advice_names_only_what_would_fit():
    unified = replace(CARD, link=0.0, host=0)
    assert planner(12, budget=unified).refusal().hint == "this would fit: `--method qlora`"
    assert planner(12, budget=unified, four_bit=True).fits()
    long = planner(12, budget=unified, four_bit=True, longest=32768)
    assert long.refusal().hint == "this would fit: `--max-length 8192`"
    fits = [planner(12, budget=unified, four_bit=True, longest=each).fits() for each in (8192, 16384)]
    assert fits == [True, False]
    full = planner(24, engine=False, asked=Settings(method="full"), trained_parameters=0)
    assert full.refusal().hint == "this would fit: `--method lora`, or `--method qlora`"
    assert "smaller model" in planner(1, budget=unified).refusal().hint


def test_advice_adds_another_method_only_if_that_keeps_longer_rows():
    def hint(free):
        return planner(free, budget=replace(CARD, link=0.0, host=0), longest=2**17).refusal().hint

    assert hint(60) == "this would fit: `--max-length 65536`"
    assert hint(20) == "this would fit: `--max-length 4096`, or `--method qlora --max-length 16384`"


def test_the_8_bit_optimizer_is_advised_for_adapters_on_many_experts():
    many = {"trained_parameters": 700_000_000, "adapted_expert_parameters": 10**9}
    assert "`--optimizer adamw-8bit`" in planner(11, four_bit=True, **many).refusal().hint


def test_a_refusal_tells_the_need_from_the_cap_and_names_a_cap_that_fits():
    def capped(cap):
        own = planner(0, four_bit=True, longest=128, asked=Settings(max_memory=cap))
        return replace(own, budget=replace(own.budget, free=cap))

    refusal = capped(capped(1).plan().bytes - 1).refusal()
    needed, allowed = map(float, re.findall(r"([\d.]+) GiB", refusal.cause))
    assert needed == pytest.approx(allowed + 0.01)
    assert capped(int(float(re.search(r"to ([\d.]+)GiB", refusal.hint)[1]) * GIB)).fits()


def test_a_higher_cap_is_advised_as_enough_only_if_the_card_has_that_memory():
    def hint(cap, card):
        budget = replace(CARD, link=0.0, host=0, uncapped=card * GIB)
        return planner(cap, budget=budget, asked=Settings(max_memory=cap * GIB)).refusal().hint

    assert hint(12, card=24).startswith("this would fit: `--method qlora`; or raise `--max-memory` to 1")
    assert hint(12, card=13) == "this would fit: `--method qlora`"
    assert "close other programs" not in hint(1, card=24)
    assert "GiB and close other programs" in hint(1, card=13)


def test_the_way_around_the_disk_says_that_it_changes_the_result(tmp_path):
    from_disk = planner(12, budget=replace(CARD, link=0.0, host=0, disk=3e9))
    notice = from_disk.disk_notice(from_disk.plan(), tmp_path)
    assert notice.endswith("`--method qlora` would fit without that, but changes the result")


def test_unified_memory_is_what_the_host_has_free(monkeypatch):
    class Gpu:
        total_memory = 4 * GIB
        get_device_properties = staticmethod(lambda device: Gpu)
        mem_get_info = staticmethod(lambda device: (1 * GIB, Gpu.total_memory))
        memory_reserved = staticmethod(lambda device: 0)

    monkeypatch.setattr(torch, "get_device_module", lambda device: Gpu)
    monkeypatch.setattr(devices, "free_host_memory_bytes", lambda: 3 * GIB)
    device = torch.device("cuda")
    assert [devices.free_memory_bytes(device, unified=each) for each in (False, True)] == [1 * GIB, 3 * GIB]
    Gpu.total_memory = 2**50  # more than the host has, so it was set aside
    assert devices.free_memory_bytes(device, unified=True) == 1 * GIB


def test_the_cap_holds_while_the_lora_kernels_are_autotuned(place, monkeypatch):
    calls = []
    monkeypatch.setattr(Callbacks, "on_memory_budget", lambda self, device, limit: calls.append(limit))
    monkeypatch.setattr(setup, "choose_lora_ops", lambda *_: calls.append("autotune"))
    monkeypatch.setattr(devices, "process_memory_bytes", lambda: 0)
    place.train(max_memory=GIB, max_steps=1)
    assert calls == [GIB, "autotune"]


def run_out_beyond(monkeypatch, tokens):
    losses = Engine.losses

    def limited(self, batch, **options):
        loss = losses(self, batch, **options)
        if len(batch.tokens) > tokens:
            loss.backward()  # half a step's gradients are in place
            raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2 GiB")
        return loss

    monkeypatch.setattr(Engine, "losses", limited)


@pytest.mark.slow
def test_running_out_leads_to_a_smaller_micro_batch_and_the_same_step(place, monkeypatch):
    place.train("roomy")
    run_out_beyond(monkeypatch, 120)
    assert "memory ran out, so this step starts again with" in place.train().notices[0]
    assert place.losses() == pytest.approx(place.losses("roomy"), rel=1e-4)


def test_running_out_for_good_ends_in_advice(place, monkeypatch):
    run_out_beyond(monkeypatch, 0)
    with pytest.raises(Failure, match="memory ran out at") as caught:
        place.train(data=place.data(sums(3)))
    assert caught.value.blame == "machine" and caught.value.hint
