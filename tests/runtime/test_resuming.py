"""What a resumed run refuses, and what it never deletes."""

import json
import os
import shutil
import time
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load, save_file
from transformers import AutoTokenizer, BitsAndBytesConfig

from tests.runtime.architectures import ARCHITECTURES, save_architecture
from tests.runtime.jobs import sums
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.run_files import saved_steps
from trainready_runtime.train.trainer import Diverged, Trainer

pytestmark = pytest.mark.slow


def change_base(place, value):
    place.model = shutil.copytree(place.model, place.folder / "changed")
    file = place.model / "model.safetensors"
    tensors = load(file.read_bytes())
    tensors["model.norm.weight"][0] = value
    save_file(tensors, file, metadata={"format": "pt"})


def as_of_the_first_release(place, **changes):
    for file in place.folder.glob("out/checkpoints/*/checkpoint.json"):
        values = json.loads(file.read_text()) | changes
        newer = ("max_length", "model_fingerprint", "columns", "tokenisation", "linears_only")
        file.write_text(json.dumps({name: value for name, value in values.items() if name not in newer}))


def test_a_copied_base_resumes_and_a_changed_one_is_refused(place):
    place.train(stop_after=2)
    place.model = shutil.copytree(place.model, place.folder / "copy", copy_function=shutil.copyfile)
    place.train(resume=True, stop_after=3)
    change_base(place, 0.5)
    with pytest.raises(Failure, match="the base model has changed") as caught:
        place.train(resume=True)
    assert "`--model`" in caught.value.hint


@pytest.mark.parametrize(
    ("name", "targets", "quantized_then"),
    [("granite-moe", ("q_proj",), "q_proj"), ("qwen3.5-moe", ("q_proj", "lm_head"), "shared_expert_gate")],
)
def test_a_qlora_run_of_the_first_release_keeps_its_four_bit_base(place, name, targets, quantized_then):
    """That release gave the model to bitsandbytes, which quantises every linear layer and no experts."""
    place.model = save_architecture(place.folder / "model", name)
    options = {"method": "qlora", "targets": targets, "learning_rate": 0.0, "batch_size": 1}
    options["data"] = place.data([{"prompt": "1+1", "completion": "two"}])
    place.train(stop_after=1, **options)
    as_of_the_first_release(place)
    place.train(resume=True, stop_after=2, **options)
    run = place.train(resume=True, stop_after=3, **options)  # from a checkpoint of this release

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    named = getattr(transformers, ARCHITECTURES[name][0])
    base = named.from_pretrained(place.model, dtype=torch.float32, quantization_config=nf4, device_map="cpu")
    assert any(quantized_then in key and each.dtype == torch.uint8 for key, each in base.named_parameters())
    tokens = AutoTokenizer.from_pretrained(place.model)("u:1+1</s>a:two</s>", return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[:, :-4] = -100  # the prompt
    expected = base.train()(input_ids=tokens, labels=labels).loss.item()
    new_run, *resumed = place.losses()
    assert resumed == pytest.approx([expected] * 2, abs=2e-6)
    assert new_run != pytest.approx(expected, abs=2e-6)
    assert "began with its experts in 16 bits" in str(run.notices)


def test_a_broken_base_is_named_and_costs_no_checkpoint(place):
    place.train(save_every=1, stop_after=2)
    as_of_the_first_release(place)
    change_base(place, torch.nan)
    with pytest.raises(Failure, match=r"NaN or infinite values in `model\.norm\.weight`") as caught:
        place.train(resume=True)
    assert "learning rate" not in caught.value.hint
    assert saved_steps(place.folder / "out") == [1, 2]


def test_the_only_checkpoint_stays_though_it_has_diverged(place):
    place.train(stop_after=2)
    place.train(resume=True, learning_rate=1e30, stop_after=3)
    shutil.rmtree(place.folder / "out/checkpoints/step-000002")
    with pytest.raises(Failure, match="at step 4") as caught:
        place.train(resume=True)
    assert "step-000003 has diverged" in caught.value.hint
    assert saved_steps(place.folder / "out") == [3]


def test_a_first_checkpoint_that_diverges_stays_and_the_hint_is_to_overwrite(place):
    step = Trainer.step

    def failing(trainer, number, *arguments):
        if number == 3:
            raise Diverged("nan")
        return step(trainer, number, *arguments)

    with mock.patch.object(Trainer, "step", failing), pytest.raises(Failure):
        place.train(save_every=2)
    assert place.last.events[-1]["cure"][0] == "--overwrite"
    assert saved_steps(place.folder / "out") == [2]


def test_a_resumed_run_keeps_a_users_note_in_the_metrics(place):
    place.train(stop_after=2)
    with (file := place.folder / "out/metrics.jsonl").open("a") as metrics:
        metrics.write('# paused here\n{"step": 3, "lo')
    for stop_after in 3, 4:
        place.train(resume=True, stop_after=stop_after)
    lines = file.read_text().splitlines()
    assert lines.pop(2) == "# paused here"
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]


def test_pruning_spares_what_the_user_added_or_changed(place):
    checkpoints = place.folder / "out/checkpoints"
    place.train(save_every=1, stop_after=2)
    (checkpoints / "step-000001/adapter_config.json").write_text("edited")
    (checkpoints / "step-000002/notes.txt").write_text("added")
    shutil.copytree(checkpoints / "step-000002", checkpoints / "step-2")
    place.train(resume=True, save_every=1)
    assert saved_steps(place.folder / "out") == [1, 6]
    assert [path.name for path in (checkpoints / "step-000002").iterdir()] == ["notes.txt"]
    assert (checkpoints / "step-2/optimizer.pt").exists()


def test_the_result_does_not_replace_a_users_file(place):
    place.train(stop_after=5)
    (theirs := place.folder / "out/adapter_config.json").write_text("theirs")
    with pytest.raises(Failure, match=r"adapter_config\.json would be replaced"):
        place.train(resume=True)
    assert theirs.rename(place.folder / "moved").read_text() == "theirs"
    assert place.train(resume=True).of_kind("saved")[-1]["final"]


def test_grpo_refuses_a_change_to_a_column_that_a_reward_reads(place):
    def train(answer, note, **options):
        data = place.data({"prompt": f"{number}+1", "answer": answer, "note": note} for number in range(4))
        return place.train(
            method="grpo", reward=("exact",), max_new_tokens=2, generations=2, data=data, **options
        )

    train("1", "a", stop_after=1)
    train("1", "b", resume=True, stop_after=2)
    with pytest.raises(Failure, match="`answer` column has changed"):
        train("2", "b", resume=True)


def test_an_earlier_releases_checkpoint_accepts_new_tokenization_only_from_untouched_files(place):
    data = place.data(sums(21))
    plan = place.train(stop_after=2, data=data).plan
    as_of_the_first_release(place, fingerprint="made another way")
    started = time.time() + 3600
    job = place.job(resume=True, data=data)
    record = {"attempt": "ours", "settings": job["settings"], "plan": plan}
    record["started"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
    (place.folder / "out/run.json").write_text(json.dumps(record))

    os.utime(data, (started + 5, started + 5))
    with pytest.raises(Failure, match="was written after the run began"):
        place.train(resume=True, data=data)
    with pytest.raises(Failure, match="has changed since the checkpoint"):
        place.train(resume=True, data=place.data(sums(22)))
    assert "tokenizes it differently" in str(place.train(resume=True, data=place.data(sums(21))).notices)
