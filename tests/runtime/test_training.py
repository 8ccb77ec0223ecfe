"""Whole runs of a tiny model."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.runtime.jobs import save_tiny_model, sums
from tests.runtime.running import DEVICE
from tests.runtime.tiny import transformers_loss
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.corpus import prepare
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.distributed import World
from trainready_runtime.train.rank_consistency import requested, require_same
from trainready_runtime.train.run import train
from trainready_runtime.train.schedule import Schedule, hold_out
from trainready_runtime.train.setup import Hardware
from trainready_runtime.train.trainer import Diverged, Trainer

pytestmark = pytest.mark.slow

WAYS = {
    "lora": {},
    "qlora": {"method": "qlora"},
    "full": {"method": "full"},
    "full in 8 bits": {"method": "full", "optimizer": "adamw-8bit"},
    "dropout": {"dropout": 0.1},
    "qlora with dropout": {"method": "qlora", "dropout": 0.1},
    "fp16": {"precision": "fp16"},
    "bf16": {"precision": "bf16"},
    "fp8": {"precision": "bf16", "fp8": True},
    "the head": {"targets": ("q_proj", "lm_head")},
}


def corpus_of(place, source):
    (folder := place.folder / "corpus").mkdir()
    return prepare(source, AutoTokenizer.from_pretrained(place.model), Settings(), 512, folder, print)


def test_train_needs_no_manager_and_leaves_the_process_as_it_was(place):
    class StopAtOnce(Callbacks):
        def should_stop(self):
            return True

    settings = Settings.from_json(place.job(max_steps=3)["settings"])
    hardware = Hardware(World.join(DEVICE))
    torch.backends.cuda.enable_cudnn_sdp(True)
    random_state = torch.get_rng_state()

    planned = train(settings, Callbacks(), hardware=hardware, dry_run=True)
    stopped = train(settings, StopAtOnce(), hardware=hardware)
    finished = train(settings, Callbacks(), hardware=hardware, resume=True)

    outcomes = [(result.status, result.step) for result in (planned, stopped, finished)]
    assert outcomes == [("planned", 0), ("stopped", 1), ("finished", 3)]
    assert [line["loss"] for line in stopped.metrics + finished.metrics] == place.losses()
    assert (place.folder / "out/adapter_model.safetensors").exists()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_fifty_steps_follow_transformers_and_peft(place):
    job = place.job(max_steps=50, weight_decay=0.1)
    place.train(max_steps=50, weight_decay=0.1)
    settings = Settings.from_json(job["settings"])
    corpus = corpus_of(place, settings.data)
    model = add_adapters(AutoModelForCausalLM.from_pretrained(place.model, dtype=torch.float32), settings)
    parameters, schedule = list(trained_parameters(model).values()), Schedule(settings, len(corpus), 64)
    optimizer, expected = torch.optim.AdamW(parameters, weight_decay=0.1), []
    for step in range(1, 51):
        rows = [corpus[index] for index in schedule.indexes(step)]
        loss = transformers_loss(model, rows) / sum(int(row.examples[0].trained.sum()) for row in rows)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = schedule.rate(step)
        optimizer.step()
        expected.append(loss.item())
    assert place.losses() == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < 0.7 * expected[0]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_stopped_run_resumes_with_the_same_losses(place, way):
    place.train("unbroken", **way)
    stopped = place.train(stop_after=2, **way)
    assert [(event["step"], event["final"]) for event in stopped.of_kind("saved")] == [(2, False)]
    with (place.folder / "out/metrics.jsonl").open("a") as metrics:  # as a killed run leaves it
        metrics.write('{"step": 3, "loss": 9}\n{"step": 4, "lo')
    assert place.train(resume=True, **way).of_kind("training")[0]["after_step"] == 2
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=0 if DEVICE == "cpu" else 2e-3)
    assert place.losses()[-1] < place.losses()[0]
    assert [path.name for path in (place.folder / "out/checkpoints").iterdir()] == ["step-000006"]


@pytest.mark.parametrize(("kind", "method"), [("llama", "lora"), ("llama", "full"), ("gpt2", "lora")])
def test_the_result_loads_without_us_and_has_the_validation_loss(place, kind, method):
    place.model = save_tiny_model(place.folder / "model", kind)
    held = place.data(sums(5), "held.jsonl")
    run, output = place.train(method=method, validation_data=held), place.folder / "out"
    assert run.plan["path"] == ("generic" if kind == "gpt2" else "fast")
    if method == "full":
        model = AutoModelForCausalLM.from_pretrained(output / "checkpoints/step-000006", dtype=torch.float32)
        rounded = {name: value.bfloat16() for name, value in model.state_dict().items()}
        result = AutoModelForCausalLM.from_pretrained(output).state_dict()
        torch.testing.assert_close(result, rounded, rtol=0, atol=0)
    else:
        base = json.loads((output / "adapter_config.json").read_text())["base_model_name_or_path"]
        model = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), output
        )
    corpus = corpus_of(place, held)
    loss = (
        transformers_loss(model, [corpus[index] for index in range(5)]).item()
        / corpus.report["trained_tokens"]
    )
    assert loss == pytest.approx(place.metrics()[-1]["validation_loss"], rel=1e-5)
    assert AutoTokenizer.from_pretrained(output).chat_template


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_how_a_step_is_divided_does_not_change_the_losses(place, kind):
    place.model = save_tiny_model(place.folder / "model", kind)
    whole, alone = place.train("whole"), place.train(micro_batch_tokens=1, recompute=True)
    assert alone.plan["micro_batch_tokens"] < whole.plan["micro_batch_tokens"] / 4
    assert place.losses() == pytest.approx(place.losses("whole"), rel=1e-4)


@pytest.mark.parametrize("nested", [False, True])
def test_a_checkpoint_that_is_already_in_four_bits(place, nested):
    place.train("quantised here", method="qlora", precision="bf16")
    four_bit = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        llm_int8_skip_modules=["lm_head", *["model.layers.1.self_attn.k_proj"] * nested],
    )
    stored = shutil.copytree(place.model, place.folder / "stored")
    AutoModelForCausalLM.from_pretrained(
        place.model, quantization_config=four_bit, device_map="cpu"
    ).save_pretrained(stored)
    place.model = stored
    assert place.train(precision="bf16").plan["four_bit"]
    assert place.losses() == pytest.approx(place.losses("quantised here"), rel=0.01 if nested else 2e-3)
    with pytest.raises(Failure, match="already quantised"):
        place.train(method="full")


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(place):
    place.train("unbroken")
    place.train(save_every=1, stop_after=2)
    with pytest.raises(Failure, match="at step 4"):
        place.train(resume=True, save_every=1, learning_rate=1e30)
    assert place.last.events[-1] == {
        "event": "set_back",
        "saved_step": 2,
        "cure": ["--learning-rate", "1e-04"],
    }
    assert not (place.folder / "out/adapter_config.json").exists()
    place.train(resume=True)
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=1e-5)


@pytest.mark.parametrize("steps", [1, 6])
def test_an_update_that_ruins_the_weights_is_no_result_and_replaces_no_run(place, steps):
    with pytest.raises(Failure, match="the update of step 1 left weights that compute nan") as caught:
        place.train(max_steps=steps, learning_rate=1e30)
    assert caught.value.hint == "a learning rate of 1e+30 is probably too high"
    assert not place.last.of_kind("claiming")
    assert not list((place.folder / "out").rglob("*.safetensors"))


@pytest.mark.parametrize(("where", "saved"), [((Engine, "groups"), [2]), ((torch.optim.AdamW, "step"), [])])
def test_memory_that_runs_out_for_good_leaves_a_checkpoint_unless_the_update_was_torn(place, where, saved):
    place.train("unbroken")
    real = getattr(*where)

    def failing(*arguments):
        if len(place.last.of_kind("trained")) == 2:
            raise torch.OutOfMemoryError
        return real(*arguments)

    with mock.patch.object(*where, failing), pytest.raises(Failure, match="memory ran out"):
        place.train()
    assert [event["step"] for event in place.last.of_kind("saved")] == saved
    assert ("starts from step 1" in str(place.train(resume=True).notices)) == (not saved)
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=1e-4)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"method": "full", "precision": "bf16"}, {"method": "full", "precision": "fp16"}),
        ({"method": "full", "precision": "fp16"}, {"method": "full"}),
        (WAYS["bf16"], WAYS["fp8"]),
        (WAYS["fp8"], WAYS["bf16"]),
    ],
)
def test_a_resumed_run_may_change_its_precision(place, before, after):
    place.train("unbroken", **after)
    place.train(stop_after=2, **before)
    place.train(resume=True, **after)
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=0.03)
    ours, unbroken = (
        json.loads((place.folder / output / "checkpoints/step-000006/checkpoint.json").read_text())
        for output in ("out", "unbroken")
    )
    assert ours["loss_scale"] == unbroken["loss_scale"]


def test_an_overflow_in_another_precision_does_not_cost_the_checkpoint(place):
    place.train(stop_after=2)
    with mock.patch.object(Trainer, "step", side_effect=Diverged("nan")), pytest.raises(Failure) as caught:
        place.train(resume=True, precision="fp16")
    assert "`--precision fp32`" in caught.value.hint
    assert place.train(resume=True).of_kind("training")[0]["after_step"] == 2


def test_the_first_line_has_the_validation_loss_before_training(place):
    place.train("still", validation=4, learning_rate=0, max_steps=1)
    place.train(validation=4)
    first, *rest = place.metrics()
    assert first["initial_validation_loss"] == pytest.approx(place.metrics("still")[0]["validation_loss"])
    assert len(rest) == 5 and not any("initial_validation_loss" in line for line in rest)


@pytest.mark.parametrize("option", ["max_memory", "max_host_memory"])
def test_a_peak_over_the_cap_is_said_once(place, monkeypatch, option):
    def peak(device):
        monkeypatch.setattr("trainready_runtime.core.devices.process_memory_bytes", lambda: 2**41)
        return 2**41

    monkeypatch.setattr("trainready_runtime.train.trainer.peak_memory_bytes", peak)
    (notice,) = place.train(**{option: 2**40}).notices
    assert f"2048.0 GiB, more than the 1024.0 GiB of `--{option.replace('_', '-')}`" in notice


@pytest.mark.parametrize("method", ["lora", "full"])
def test_every_file_follows_the_umask(place, method):
    place.train(method=method, max_steps=1)
    assert len({path.stat().st_mode for path in (place.folder / "out").rglob("*") if path.is_file()}) == 1


def test_a_checkpoint_that_lacks_a_weight_is_damaged(place):
    place.train(max_steps=1)
    file = place.folder / "out/checkpoints/step-000001/adapter_model.safetensors"
    save_file(dict(list(load(file.read_bytes()).items())[1:]), file)
    with pytest.raises(Failure, match="is damaged: it lacks `base_model"):
        place.train(resume=True)


def test_machines_may_differ_only_in_what_is_their_own():
    ours = requested(Settings(data="/a/d", reward=("/a/r.py",), learning_rate=0.1), dry_run=False)
    own = {"data": "/b/d", "reward": ("/b/r.py",), "node_rank": 1, "processes": 4, "max_memory": 2**30}
    require_same([(0, ours), (1, requested(Settings(**own, learning_rate=0.1), dry_run=False))])
    with pytest.raises(
        Failure, match=r"`--seed` is 0 .*`--learning-rate` is 0.1 on machine 0 and not set on"
    ):
        require_same([(0, ours), (0, ours), (1, requested(Settings(**own, seed=1), dry_run=False))])


def test_a_lost_machine_is_named():
    error = RuntimeError(
        "[gloo/transport/tcp/pair.cc:537] Read error [127.0.0.1]:8606: Connection reset by peer"
    )
    assert as_failure(error).cause == "another process or machine stopped"


def test_changed_data_and_a_damaged_checkpoint_are_named(place):
    place.train(stop_after=2)
    with pytest.raises(Failure, match="has changed since the checkpoint"):
        place.train(resume=True, data=place.data(sums(22)))
    for name in "optimizer.pt", "adapter_model.safetensors", "checkpoint.json":
        (place.folder / "out/checkpoints/step-000002" / name).write_text("{")
        with pytest.raises(Failure, match="step-000002 is damaged"):
            place.train(resume=True)
    assert len(place.metrics()) == 2


def test_a_dry_run_of_a_stopped_run_says_where_it_would_resume(place):
    place.train(stop_after=2)
    assert "the run would resume after step 2" in place.train(resume=True, dry_run=True).notices


def test_a_dry_run_needs_no_weights_and_writes_nothing(place):
    place.model = shutil.copytree(
        place.model, place.folder / "m", ignore=shutil.ignore_patterns("*.safetensors")
    )
    run = place.train(dry_run=True, data=place.data([{"prompt": "1+1", "completion": "2"}]))
    assert run.events[-1]["samples"][0]["pieces"] == [["u:1+1</s>a:", False], ["2</s>", True]]
    assert run.plan["trained_parameters"] == 2 * 4 * (4 * 128 + 3 * 192)
    assert not (place.folder / "out").exists()


@pytest.mark.parametrize(
    ("options", "words", "hint"),
    [
        ({"targets": ("q_proj", "qproj")}, "no layer named `qproj`", "down_proj, embed_tokens"),
        ({"max_length": 5000}, "only 2048 positions", "--max-length 2048"),
        ({"validation": 21}, "all 21 rows", "--validation 0.1"),
        ({"method": "qlora", "disabled": {"four_bit": "it crashes"}}, "it crashes", "doctor"),
        ({"max_memory": 2**20}, "`--max-memory` allows 1 MiB", "raise `--max-memory` to "),
        ({"fp8": True, "precision": "fp32"}, "needs bf16, and this run would be in fp32", "--no-fp8"),
        ({"fp8": True, "targets": ("embed_tokens",)}, "needs a model with a fast path", "--no-fp8"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(place, options, words, hint):
    with pytest.raises(Failure, match=words) as caught:
        place.train(**options)
    assert hint in caught.value.hint
    assert not (place.folder / "out").exists()


def test_a_models_own_code_runs_only_when_it_is_trusted(place, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(place.folder / "modules"))
    monkeypatch.syspath_prepend(place.folder / "modules")
    place.model = shutil.copytree(place.model, place.folder / "own")
    (place.model / "own.py").write_text(
        f"import transformers\nopen({str(place.folder / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((place.model / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (place.model / "config.json").write_text(json.dumps(config))
    with pytest.raises(Failure, match="needs code of its own") as caught:
        place.train()
    assert "--trust-remote-code" in caught.value.hint
    assert not (place.folder / "ran").exists()
    assert place.train(trust_remote_code=True).plan["path"] == "generic"
    assert place.losses()[-1] < place.losses()[0]


def test_each_epoch_has_every_training_row_once_and_no_held_one():
    settings = Settings(validation=0.1, batch_size=4)
    trained, held = hold_out(settings, 25)
    assert sorted([*trained, *held]) == list(range(25)) and len(held) == 3
    schedule = Schedule(settings, 22, 4096)
    first, second = (
        [i for step in steps for i in schedule.indexes(step)] for steps in (range(1, 7), range(7, 13))
    )
    assert sorted(first) == sorted(second) == list(range(22)) and first != second


@pytest.mark.parametrize(("rows", "steps"), [(8, 10), (80, 60), (400, 150), (80_000, 10_000)])
def test_the_usual_length_and_rates(rows, steps):
    schedule = Schedule(Settings(), rows, 4096)
    rates = [schedule.rate(step) for step in range(1, steps + 1)]
    assert (schedule.steps, max(rates)) == (steps, 2e-4)
    assert 0 < rates[-1] < 1e-5
