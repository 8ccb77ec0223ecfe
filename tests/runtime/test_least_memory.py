import json

import pytest

from trainready_runtime.core.inspection import MemoryJob
from trainready_runtime.train.least_memory import least_memory

pytestmark = pytest.mark.slow

GIB = 2**30
LLAMA_2_7B = {"model_type": "llama"}  # transformers' defaults


def test_a_gpu_is_planned_for_without_being_there(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))
    job = MemoryJob(
        job="memory",
        models={"model": str(tmp_path)},
        device="cuda",
        unified_memory=False,
        disabled={},
        precision="bf16",
        device_bytes=8 * GIB,
        host_bytes=64 * GIB,
    )
    answer = least_memory("model", job, tmp_path)
    needs = {(way["method"], way["placement"]): way["bytes"] for way in answer["ways"]}
    assert list(needs)[:3] == [("lora", "device"), ("qlora", "device"), ("lora", "host")]
    weights = 2 * 6.74e9
    assert weights < needs["lora", "device"] < weights + 3 * GIB
    assert weights / 4 < needs["qlora", "device"] < answer["available_bytes"] < 8 * GIB
    assert needs["lora", "host"] < needs["qlora", "device"]

    without_four_bit = least_memory("model", job | {"disabled": {"four_bit": "it crashed"}}, tmp_path)
    assert {way["method"] for way in without_four_bit["ways"]} == {"lora"}
