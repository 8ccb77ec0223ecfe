"""The short benchmark, where not all goes well."""

from types import SimpleNamespace

import pytest
import torch

from tests.runtime.running import DEVICE
from tests.runtime.tiny import FP32
from trainready_runtime.bench import contenders, shapes, short, subjects
from trainready_runtime.core.settings import Settings

TINY_LLAMA = shapes.llama(1, 32, 64, 4, 2, 99, tied=True)


def test_every_contender_trains_on_the_stated_number_of_tokens(tmp_path):
    model, data, cpu = tmp_path / "model", tmp_path / "data.jsonl", torch.device("cpu")
    subjects.write_model(TINY_LLAMA, model, cpu)
    subjects.write_data(TINY_LLAMA, data, "text", rows=3, tokens=40)
    settings = Settings(str(model), str(data), batch_size=3, max_length=40, max_steps=3)
    assert [len(row["input_ids"]) for row in contenders.tokenised(settings)] == [40, 40, 40]
    ours = contenders.ours(settings, contenders.Stopwatch(cpu), "cpu", {}, unified=False, progress=print)
    assert ours["tokens"] == 3 * 40


def test_a_peer_that_runs_out_of_memory_is_left_out(tmp_path, monkeypatch):
    def run_out(*arguments, **options):
        raise torch.OutOfMemoryError("HIP out of memory")

    monkeypatch.setattr(short, "SHAPES", dict.fromkeys(short.SHAPES, TINY_LLAMA))
    monkeypatch.setattr(contenders, "transformers_and_peft", run_out)
    timed = short.benchmark(DEVICE, FP32, {}, tmp_path, print)["contenders"]
    assert list(timed) == ["trainready", "the limit"]
    assert timed["trainready"]["notices"] == ["transformers + PEFT ran out of memory, and is left out"]


@pytest.mark.parametrize("integrated", [0, 1])
def test_an_integrated_gpu_shares_its_memory(monkeypatch, integrated):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=integrated)
    )
    assert short._shares_memory(torch.device("cuda")) == integrated
