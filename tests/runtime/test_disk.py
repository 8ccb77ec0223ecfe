"""The engine with weights that stay on disk: the same results as in memory, through a small buffer."""

import copy
from dataclasses import replace

import pytest
import torch

from tests.runtime.tiny import BATCH, FP32, MODELS, gradients, model_of, operations_here
from trainready_runtime.backends import disk, offload
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.loading import load_model
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.ops.attention import Attention

ALL = frozenset(range(8))
ON_DISK = MemoryPlan(offloaded_layers=ALL, disk_layers=ALL)
MIXED = MemoryPlan(
    checkpointed_blocks=frozenset({1, 2}),
    offloaded_layers=ALL - {0},
    disk_layers=frozenset({1, 3}),
    activation_budget=0,
)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 6000)


def saved(folder, name="llama", **changes):
    model_of(name, Settings(method="full"), **changes).bfloat16().save_pretrained(folder / "model")
    return folder


def engine_of(folder, plan, compute=FP32, edit=None, **options):
    model = add_adapters(
        load_model(folder / "model", compute, as_stored=True, lazy_experts=True), Settings(rank=4)
    )
    parameters = trained_parameters(model)
    for parameter in parameters.values():
        torch.nn.init.normal_(parameter, std=0.1)
    if edit:
        edit(model)
    files = disk.Disk(model, folder / "model", folder / "scratch", compute.device)
    return Engine(model, compute, operations_here(), Attention(), plan, disk=files, **options), parameters


def two_steps(engine, parameters):
    """Returns the losses and gradients of two steps, with a pass for validation in between."""
    results = []
    for _ in range(2):
        loss = engine.losses(BATCH)
        results += [loss.detach().cpu(), *copy.deepcopy(gradients(loss, parameters)).values()]
        with torch.no_grad():
            for parameter in parameters.values():
                parameter.mul_(0.9)
            engine.updated()
            results.append(engine.losses(BATCH).cpu())
    return results


def assert_same(actual, expected):
    # A GPU adds some gradients with atomics, in an order that varies.
    exact = {"rtol": 0, "atol": 0} if FP32.device.type == "cpu" else {"rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(actual, expected, **exact)


def scratch_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("scratch/*"))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_family_gives_the_same_results_from_disk(tmp_path, name):
    saved(tmp_path, name)
    assert_same(two_steps(*engine_of(tmp_path, ON_DISK)), two_steps(*engine_of(tmp_path, MemoryPlan())))


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("name", ["llama with biases", "gemma3", "qwen3_moe"])
def test_only_what_differs_from_the_checkpoint_is_written(tmp_path, name, quantize):
    saved(tmp_path, name)
    in_memory = replace(MIXED, offloaded_layers=frozenset(), disk_layers=frozenset())
    expected = two_steps(*engine_of(tmp_path, in_memory, quantize=quantize))
    assert_same(two_steps(*engine_of(tmp_path, MIXED, quantize=quantize)), expected)
    assert bool(scratch_bytes(tmp_path)) == (quantize or name == "qwen3_moe")


def test_a_weight_that_changed_on_loading_is_not_read_from_the_checkpoint(tmp_path):
    def edit(model):
        weight = model.get_base_model().model.layers[1].mlp.down_proj.base_layer.weight
        weight.data = weight.data.clone()
        weight.data[-1, -1] += 1

    saved(tmp_path)
    expected = two_steps(*engine_of(tmp_path, MemoryPlan(), edit=edit))
    assert_same(two_steps(*engine_of(tmp_path, ON_DISK, edit=edit)), expected)
    assert len(list(tmp_path.glob("scratch/*"))) == 1


def test_a_new_plan_moves_weights_between_disk_host_and_device(tmp_path):
    engine, _ = engine_of(saved(tmp_path, num_hidden_layers=4), MemoryPlan(), quantize=True)
    with torch.no_grad():
        expected = engine.losses(BATCH)
        for plan in MIXED, ON_DISK, MIXED, MemoryPlan():
            engine.arrange(plan)
            assert engine.losses(BATCH) == expected
    assert scratch_bytes(tmp_path) == 0


def test_the_buffer_does_not_grow_with_the_model_and_no_pass_reads_more_than_the_model(tmp_path, monkeypatch):
    pages, reads = [], []
    take, read_into = offload.CopyStreams.pages, disk.FileRange.read_into
    monkeypatch.setattr(offload.CopyStreams, "pages", lambda own, n: pages.extend(range(n)) or take(own, n))
    monkeypatch.setattr(
        disk.FileRange, "read_into", lambda own, to: reads.append(own.bytes) or read_into(own, to)
    )
    engine, parameters = engine_of(saved(tmp_path, num_hidden_layers=8), ON_DISK)
    two_steps(engine, parameters)
    mlp, attention = 2 * 3 * 64 * 128, 2 * 64 * (2 * 32 + 2 * 16)
    assert len(pages) * offload.PAGE_BYTES <= disk.buffer_bytes([mlp, attention] * 8) < 3 * mlp

    engine.losses(BATCH).backward()
    disk.read_ahead([], engine.stack.offloaded_weights.values())  # waits for the threads
    reads.clear()
    engine.losses(BATCH).backward()
    disk.read_ahead([], engine.stack.offloaded_weights.values())
    assert 1.5 < sum(reads) / (8 * (mlp + attention)) <= 2


@pytest.mark.parametrize("fault", ["deleted", "replaced"])
def test_a_checkpoint_that_changes_during_the_run_stops_it(tmp_path, fault):
    engine, _ = engine_of(saved(tmp_path), ON_DISK)
    file = tmp_path / "model" / "model.safetensors"
    other = tmp_path / "other"
    other.write_bytes(file.read_bytes() + b" ")
    if fault == "replaced":
        other.replace(file)
    else:
        file.unlink()
    with pytest.raises(Failure, match=r"model\.safetensors") as caught:
        engine.losses(BATCH)
    # `train` adds its own command to resume with, and `eval` has none.
    assert caught.value.hint == "leave the model's files in place until the run ends"


def test_the_drive_is_measured_before_the_weights_are_there_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_MEASURED_SCRATCH_BYTES", 60_000)
    assert 0 < disk.measure_read_rates(tmp_path / "absent", tmp_path / "scratch").drive < float("inf")
    assert not list(tmp_path.glob("scratch/*"))
    assert disk.measure_read_rates(saved(tmp_path) / "model", tmp_path / "unused").drive > 0
    assert not (tmp_path / "unused").exists()
