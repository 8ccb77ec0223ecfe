"""The trainer beside profiles. vLLM is a stand-in here: its makers' builds need a GPU or their own hosts."""

import json
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.runtime.conftest import one_thread, place, tiny_model  # noqa: F401
from tests.runtime.jobs import save_tiny_model
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import VLLM

# ruff: noqa: F811
GRPO = {"method": "grpo", "reward": ("short",), "max_new_tokens": 5, "max_steps": 3, "batch_size": 2}
STAND_IN = """import os, shutil, sys
from types import SimpleNamespace as Thing

SamplingParams = Thing
sys.modules["vllm.lora.request"] = Thing(LoRARequest=lambda name, number, path: (number, path))

class LLM:
    def __init__(self, model, enable_lora, **options):
        print("chatter, which must not be taken for a reply")
        self.seen = os.environ["SEEN"]

    def generate(self, prompts, settings, lora_request, **options):
        number, path = lora_request
        shutil.copytree(path, f"{self.seen}/{number}")
        if str(number) == os.environ.get("DIES_AT"):
            os._exit(9)
        if str(number) == os.environ.get("HANGS_AT"):
            __import__("time").sleep(600)
        answers = ([70] * (n % 2 * 2) + each.stop_token_ids for n, each in enumerate(settings))
        return [Thing(outputs=[Thing(token_ids=answer)]) for answer in answers]
"""


@pytest.fixture
def seen(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text(STAND_IN)
    command = [sys.executable, "-m", "trainready_runtime.profiles.vllm_worker"]
    variables = {"PYTHONPATH": str(tmp_path), "SEEN": str(tmp_path / "seen")}
    monkeypatch.setenv(VLLM, json.dumps({"command": command, "variables": variables}))
    monkeypatch.setattr("trainready_runtime.train.objectives.vllm._OVERHEAD", 2**20)
    return tmp_path / "seen"


@pytest.mark.linux
def test_vllm_gets_each_steps_adapter_and_never_a_merged_weight(place, seen):
    run = place.train(**GRPO)
    assert "vLLM generates" in run.plan["path_reason"]
    assert [line["answer_tokens"] for line in place.metrics()] == [2, 2, 2]
    first, _, third = (load_file(seen / f"{n}/adapter_model.safetensors") for n in (1, 2, 3))
    assert all("lora_" in name for name in third)
    assert all(third[name].any() and not first[name].any() for name in third if "lora_B" in name)
    assert len(list(seen.iterdir())) == 3


@pytest.mark.linux
def test_a_vllm_that_dies_ends_only_a_run_that_required_it(place, seen, monkeypatch):
    monkeypatch.setenv("DIES_AT", "2")
    assert "from here on: it ended with status 9" in " ".join(place.train(**GRPO).notices)
    assert len(place.metrics()) == 3
    seen.rename(seen.with_name("before"))
    with pytest.raises(Failure, match="vLLM failed"):
        place.train("demanded", **GRPO, vllm=True)
    assert list(place.folder.glob("demanded/checkpoints/step-*"))


@pytest.mark.slow
@pytest.mark.linux
def test_a_vllm_that_hangs_is_stopped_and_the_trainer_continues(place, seen, monkeypatch):
    monkeypatch.setenv("HANGS_AT", "1")
    monkeypatch.setattr("trainready_runtime.train.objectives.vllm.TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("trainready_runtime.train.objectives.vllm.SECONDS_PER_TOKEN", 0)
    assert "it gave no answer in 1 s, and was stopped" in " ".join(place.train(**GRPO).notices)
    assert len(place.metrics()) == 3


def test_vllm_is_skipped_with_the_reason(place, seen, monkeypatch):
    assert "4-bit" in place.train(**GRPO, dry_run=True, four_bit=True).notices[0]
    assert "vLLM" not in place.train(**GRPO, dry_run=True, vllm=False).plan["path_reason"]
    monkeypatch.setattr("trainready_runtime.train.objectives.vllm._OVERHEAD", 2**50)
    assert "do not fit" in place.train(**GRPO, dry_run=True).notices[0]
    monkeypatch.delenv(VLLM)
    with pytest.raises(Failure, match="no environment has"):
        place.train(**GRPO, dry_run=True, vllm=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_model_that_asks_for_flash_attention_trains_on_pytorchs(place, kind):
    place.model = save_tiny_model(place.folder / "model", kind)
    config = Path(place.model, "config.json")
    asking = dict.fromkeys(["attn_implementation", "_attn_implementation"], "flash_attention_2")
    config.write_text(json.dumps(json.loads(config.read_text()) | asking))
    place.train(max_steps=4)
    assert place.losses()[-1] < place.losses()[0]
