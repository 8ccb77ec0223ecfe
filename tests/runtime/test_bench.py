"""The short benchmark."""

from types import SimpleNamespace

import pytest
import torch

from tests.runtime.running import DEVICE
from tests.runtime.tiny import FP32
from trainready_runtime.bench import contenders, shapes, short, subjects
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings

TINY_LLAMA = shapes.llama(1, 32, 64, 4, 2, 99, tied=True)
NARROW = {
    "qwen3.5": {"intermediate_size": 32, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "gemma4": {"intermediate_size": 32, "head_dim": 8, "global_head_dim": 16},
    "moe": {"moe_intermediate_size": 8, "head_dim": 8, "num_experts": 8},
}


def test_every_contender_trains_on_the_stated_number_of_tokens(tmp_path):
    model, data, cpu = tmp_path / "model", tmp_path / "data.jsonl", torch.device("cpu")
    subjects.write_model(TINY_LLAMA, model, cpu)
    subjects.write_data(TINY_LLAMA, data, "text", rows=3, tokens=40)
    settings = Settings(str(model), str(data), batch_size=3, max_length=40, max_steps=3)
    assert [len(row["input_ids"]) for row in contenders.tokenised(settings)] == [40, 40, 40]
    ours = contenders.ours(settings, contenders.Stopwatch(cpu), "cpu", {}, unified=False, progress=print)
    assert ours["tokens"] == 3 * 40


def test_a_full_disk_is_refused_before_the_model_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(short.shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * 10**8))
    with pytest.raises(Failure, match=r"needs 3.7 GB in .*, which has 0.3 GB free"):
        short.benchmark("moe", DEVICE, FP32, {}, tmp_path, print)
    assert not list(tmp_path.iterdir())


def test_a_peer_that_runs_out_of_memory_is_left_out(tmp_path, monkeypatch):
    def run_out(*arguments, **options):
        raise torch.OutOfMemoryError("HIP out of memory")

    monkeypatch.setattr(short, "SHAPES", dict.fromkeys(short.SHAPES, TINY_LLAMA))
    monkeypatch.setattr(contenders, "transformers_and_peft", run_out)
    timed = short.benchmark("llama", DEVICE, FP32, {}, tmp_path, print)["contenders"]
    assert list(timed) == ["trainready", "the limit"]
    assert timed["trainready"]["notices"] == ["transformers + PEFT ran out of memory, and is left out"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "moe"])
def test_each_family_is_timed_on_the_engine_beside_peft(tmp_path, monkeypatch, family):
    name = short.FAMILY_SHAPES[family]
    real = shapes.SHAPES[name]
    narrow = {"hidden_size": 32, "vocab_size": 99, "num_hidden_layers": 4} | NARROW[family]
    monkeypatch.setitem(short.SHAPES, name, shapes.Shape(real.model_type, real.sizes | narrow))
    monkeypatch.setattr(short, "STEPS", 3)
    result = short.benchmark(family, DEVICE, FP32, {}, tmp_path, print)
    ours, peft = result["contenders"].values()
    assert result["shape"] == name and "our own backward pass" in ours["path"]
    assert ours["losses"][0] == pytest.approx(peft["losses"][0], rel=1e-2)  # a GPU trains in bf16


@pytest.mark.parametrize("integrated", [0, 1])
def test_an_integrated_gpu_shares_its_memory(monkeypatch, integrated):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=integrated)
    )
    assert short._shares_memory(torch.device("cuda")) == integrated
