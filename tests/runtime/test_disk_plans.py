"""When the planner leaves weights on disk, and whole runs that do."""

import re
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.runtime.jobs import save_tiny_model, sums
from tests.runtime.test_evaluation import report_of
from tests.runtime.test_memory import CARD, GIB, planner
from trainready_runtime.backends import memory, offload
from trainready_runtime.core import devices
from trainready_runtime.core.errors import Failure
from trainready_runtime.evaluation.planning import plan_inference
from trainready_runtime.train import memory_planner
from trainready_runtime.train.builder import ModelBuilder

# A consumer card with an NVMe drive.
DESKTOP = replace(
    CARD, separate_host=True, strict_host=True, flops=8e13, link=2e10, disk=3e9, cuda_graphs=False
)


@settings(max_examples=12)
@given(st.floats(4, 20), st.floats(0, 20), st.booleans(), st.booleans())
def test_a_plan_keeps_within_vram_and_the_host_limit(free, host, pinned, four_bit):
    budget = replace(DESKTOP, host=int(host * GIB), link=DESKTOP.link * pinned)
    chosen = planner(free, budget=budget, four_bit=four_bit)
    plan = chosen.plan()
    assert plan.disk_layers <= plan.offloaded_layers
    if not pinned:
        assert (plan.disk_layers, plan.activation_budget) == (plan.offloaded_layers, None)
    if plan.bytes <= chosen.budget.free:
        table = 2 * 128256 * 4096 * plan.embedding_on_host  # it is mapped, so the system can drop it
        assert plan.host_bytes <= max(budget.host, table)


def test_only_what_the_host_cannot_hold_is_on_disk_and_a_slow_drive_shows_in_the_time():
    def plan(host, disk=DESKTOP.disk):
        return planner(6, budget=replace(DESKTOP, host=host * GIB, disk=disk)).plan()

    assert not planner(6, budget=replace(DESKTOP, host=8 * GIB, disk=0)).fits()
    assert plan(64).disk_bytes == 0
    some = plan(12)
    reserve, layer = 64 * offload.PAGE_BYTES, 0.42 * GIB
    assert some.disk_layers and 12 * GIB - reserve - layer < some.host_bytes <= 12 * GIB
    slow = plan(8, disk=1e8)
    assert slow.step_seconds >= 2 * slow.disk_bytes / 1e8 > 5 * plan(8).step_seconds


def test_weights_that_spare_ram_can_cache_are_not_priced_at_the_drives_rate():
    def seconds(free_ram):
        budget = replace(DESKTOP, host=8 * GIB, disk=1e8, cached_disk=1e10, free_ram=free_ram * GIB)
        return planner(6, budget=budget).plan().step_seconds

    assert seconds(0) > seconds(14) > 5 * seconds(64)


@pytest.fixture
def deep(place, monkeypatch):
    """A model whose layers are most of the plan, on a CPU whose process takes no memory."""
    place.model = save_tiny_model(place.folder / "deep", num_hidden_layers=12, intermediate_size=1024)
    monkeypatch.setattr("tests.runtime.jobs.DEVICE", "cpu")  # there the host limit binds the whole plan
    monkeypatch.setattr(devices, "process_memory_bytes", lambda: 0)
    monkeypatch.setattr(memory_planner, "_CPU_CACHES", 0)
    monkeypatch.setattr(memory, "_LIBRARY_WORKSPACE", 0)
    monkeypatch.setattr(offload, "PAGE_BYTES", 2**14)
    return place


def least_in_memory(place, **options):
    """Returns the bytes of the leanest plan that keeps all weights in memory."""
    plan = place.train(dry_run=True, recompute=True, micro_batch_tokens=1, **options).plan
    assert (plan["disk_bytes"], plan["expected_step_seconds"]) == (0, None)
    return sum(plan["memory"].values())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora", "dpo"])
def test_a_run_from_disk_has_the_losses_of_a_run_in_memory_and_resumes(deep, method):
    options = {"method": method, "max_steps": 3, "max_length": 64, "batch_size": 2, "rank": 2}
    if method == "dpo":
        pairs = ({"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in sums(6))
        options["data"] = deep.data(pairs)
    deep.train("resident", **options)
    options["max_host_memory"] = least_in_memory(deep, **options) - 2**19
    run = deep.train(stop_after=2, **options)
    assert run.plan["disk_bytes"] and run.plan["expected_step_seconds"]
    assert sum(run.plan["memory"].values()) <= options["max_host_memory"]
    assert "read from disk" in run.plan["memory_strategy"] and "of its weights from disk" in run.notices[0]
    deep.train(resume=True, **options)
    assert deep.losses() == pytest.approx(deep.losses("resident"), rel=1e-5)


def test_the_bytes_read_follow_the_checkpoints_dtype_and_not_the_runs(deep):
    def read_for_a_layer(precision):
        options = {"max_length": 64, "batch_size": 2, "rank": 2, "precision": precision}
        options["max_host_memory"] = least_in_memory(deep, **options) - 2**19
        plan = deep.train(dry_run=True, **options).plan
        return plan["disk_bytes"] / int(re.search(r"(\d+) of 12 layers are read", plan["memory_strategy"])[1])

    assert read_for_a_layer("fp32") == read_for_a_layer("bf16")


def test_a_limit_that_not_even_disk_can_meet_is_named(deep):
    with pytest.raises(Failure, match="`--max-host-memory` allows") as caught:
        deep.train(max_host_memory=2**20)
    assert caught.value.blame == "input" and "raise `--max-host-memory`" in caught.value.hint
    assert caught.value.hint.startswith("raise `--max-host-memory` to 0.")


def test_two_low_limits_are_both_named_with_a_size_that_fits(deep):
    with pytest.raises(Failure) as caught:
        deep.train(max_memory=2**20, max_host_memory=2**21)
    size = re.match(r"raise `--max-memory` and `--max-host-memory` to ([\d.]+)GiB", caught.value.hint)[1]
    limit = int(float(size) * GIB)
    plan = deep.train(dry_run=True, max_memory=limit, max_host_memory=limit).plan
    assert sum(plan["memory"].values()) <= limit


def test_a_run_that_only_its_dropout_keeps_from_disk_is_told_so(deep):
    options = {"max_length": 64, "batch_size": 2, "rank": 2}
    needs = [least_in_memory(deep, dropout=dropout, **options) for dropout in (0.0, 0.05)]
    options["max_host_memory"] = min(needs) - 2**19
    with pytest.raises(Failure) as caught:
        deep.train(dropout=0.05, **options)
    assert caught.value.hint.startswith("this would fit: `--dropout 0`")
    assert deep.train(dry_run=True, **options).plan["disk_bytes"]

    with pytest.raises(Failure) as caught:
        deep.train(dropout=0.05, **options | {"max_host_memory": 2**20})
    assert "--dropout" not in caught.value.hint


@pytest.mark.slow
def test_full_fine_tuning_is_told_of_lora_where_that_fits_only_from_disk(deep):
    options = {"max_length": 64, "batch_size": 2, "rank": 2}
    options["max_host_memory"] = least_in_memory(deep, **options) - 2**19
    with pytest.raises(Failure) as caught:
        deep.train(method="full", **options)
    assert "`--method lora`" in caught.value.hint
    assert deep.train(dry_run=True, **options).plan["disk_bytes"]

    with pytest.raises(Failure) as caught:
        deep.train(method="full", **options | {"max_host_memory": 2**20})
    assert "--method" not in caught.value.hint


@pytest.mark.slow
def test_eval_within_a_host_limit_reads_from_disk_and_gives_the_same_losses(deep, monkeypatch):
    monkeypatch.setattr("tests.runtime.test_evaluation.DEVICE", "cpu")
    deep.train("tuned", max_steps=2, max_length=64, batch_size=2, rank=2)
    plans = []

    def recorded(*arguments):
        builder, plan = plan_inference(*arguments)
        plans.append(plan)
        return builder, plan

    def losses(**options):
        report = report_of(deep, deep.folder / "tuned", list(sums(12))[8:], **options)
        assert sum("from disk" in warning for warning in report["warnings"]) == bool(options)
        return report["base"]["loss"], report["tuned"]["loss"]

    monkeypatch.setattr("trainready_runtime.evaluation.scoring.plan_inference", recorded)
    in_memory = losses()
    limit = plans[0].parts["weights"]
    assert losses(max_host_memory=limit) == pytest.approx(in_memory, rel=1e-5)
    assert [bool(plan.disk_bytes) for plan in plans] == [False, False, True, True]

    with pytest.raises(Failure, match="`--max-host-memory` allows") as caught:
        losses(max_host_memory=2**20)
    assert caught.value.blame == "input"
    advised = float(re.match(r"raise `--max-host-memory` to ([\d.]+)GiB", caught.value.hint)[1])
    assert report_of(deep, deep.folder / "tuned", list(sums(12))[8:], max_host_memory=int(advised * GIB))


@pytest.mark.slow
def test_eval_advises_only_options_that_then_fit(deep, monkeypatch):
    monkeypatch.setattr("tests.runtime.test_evaluation.DEVICE", "cpu")
    deep.train("tuned", max_steps=1, max_length=64, batch_size=2, rank=2)
    short = list(sums(12))[8:]
    long = [{"prompt": "1 + 1", "completion": "2 " * 900}, *short]

    def evaluate(rows, **options):
        return report_of(deep, deep.folder / "tuned", rows, **options)

    def hint(rows, **options):
        with pytest.raises(Failure, match="`--max-host-memory` allows") as caught:
            evaluate(rows, **options)
        return caught.value.hint

    hopeless = hint(long, samples=2, max_host_memory=2**20)
    assert "--samples" not in hopeless and "--max-length" not in hopeless

    limit = least_in_memory(deep, max_length=64, batch_size=2, rank=2) - 2**20
    assert hint(short, samples=2, max_host_memory=limit).startswith("this would fit: `--samples 0`; or raise")
    assert evaluate(short, max_host_memory=limit)["rows"] == 4

    advice = hint(long, samples=2, max_host_memory=2 * limit)
    length = int(re.match(r"this would fit: `--samples 0 --max-length (\d+)`", advice)[1])
    assert evaluate(long, max_host_memory=2 * limit, max_length=length)["rows"] == 5
    assert hint(long, max_host_memory=2 * limit, max_length=length + 128)


def test_what_the_first_model_leaves_in_memory_does_not_get_the_second_refused(deep, monkeypatch):
    monkeypatch.setattr("tests.runtime.test_evaluation.DEVICE", "cpu")
    deep.train("tuned", max_steps=1, max_length=64, batch_size=2, rank=2)
    load = ModelBuilder.load

    def load_and_grow(builder, **options):
        monkeypatch.setattr(devices, "process_memory_bytes", lambda: GIB)
        return load(builder, **options)

    monkeypatch.setattr(ModelBuilder, "load", load_and_grow)
    report = report_of(deep, deep.folder / "tuned", list(sums(12))[8:], max_host_memory=GIB)
    assert report["base"]["loss"] > 0


def test_weights_that_need_scratch_space_are_named_and_refused_without_it(deep, monkeypatch):
    options = {"method": "qlora", "max_length": 64, "batch_size": 2, "rank": 2}
    options["max_host_memory"] = least_in_memory(deep, **options) - 2**19
    assert "MiB are first written to" in deep.train(dry_run=True, **options).notices[0]
    usage = shutil.disk_usage(deep.folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.raises(Failure, match=r"read from disk need .* MB in .*, which has 0.1 MB free") as caught:
        deep.train(**options)
    assert "TRAINREADY_HOME" in caught.value.hint


def test_on_a_cpu_moving_the_weights_adds_to_the_computing():
    cpu = replace(DESKTOP, link=0.0, flops=1e12, cached_disk=1e10, launch_seconds=0.0)
    overlapped, added = (planner(9, budget=replace(cpu, cpu_copy=rate)).plan() for rate in (0.0, 1e9))
    assert added.step_seconds > overlapped.step_seconds + 2 * added.disk_bytes / 1e9
