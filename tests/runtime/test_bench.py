"""The short benchmark, where not all goes well."""

from types import SimpleNamespace

import pytest
import torch

from tests.runtime.running import DEVICE
from tests.runtime.tiny import FP32
from trainready_runtime.bench import contenders, short
from trainready_runtime.bench.subjects import Shape


def test_a_peer_that_runs_out_of_memory_is_left_out(tmp_path, monkeypatch):
    def run_out(*arguments, **options):
        raise torch.OutOfMemoryError("HIP out of memory")

    monkeypatch.setattr(short, "SHAPES", dict.fromkeys(short.SHAPES, Shape(1, 32, 64, 4, 2, 99, tied=True)))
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
