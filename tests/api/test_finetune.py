"""`trainready.finetune` on a tiny model."""

import csv
import functools
import json
import os
import random
import re
import signal
import sys
import threading
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

import trainready
from tests.runtime.jobs import sums
from trainready.api.arguments import with_keywords
from trainready.core.home import Home
from trainready.train import index
from trainready.train.folder import Folder
from trainready.train.options import SPECS
from trainready.train.request import make_request
from trainready_runtime.core.errors import Failure
from trainready_runtime.train.objectives.rewards import load_rewards

ROWS = list(sums(16))


@pytest.fixture
def finetune(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINREADY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("trainready_runtime.train.model_plan.find_mismatch", lambda config: None)
    defaults = {"model": tiny_model, "data": ROWS, "output": tmp_path / "run", "precision": "fp32"}
    return functools.partial(trainready.finetune, **defaults, max_steps=4, learning_rate=3e-3, batch_size=4)


def losses(result):
    return [line["loss"] for line in result.metrics]


class AtStep(trainready.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, metrics):
        if metrics["step"] == self.step:
            self.action()


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_it_learns_leaves_a_run_and_generates(finetune, tmp_path, capsys):
    Home.locate().root.mkdir()
    Home.locate().marker.touch()
    rows = [{"prompt": "hi", "completion": "hello"}] * 4
    result = finetune(data=rows, max_steps=40, learning_rate=1e-2, validation_data=rows[:1])

    assert (result.status, result.steps, os.fspath(result)) == ("finished", 40, str(tmp_path / "run"))
    assert result.loss == result.metrics[-1]["loss"] < 0.5 * result.metrics[0]["loss"]
    assert re.search(r"40 steps on 4 examples.*40/40.*validation_loss=", capsys.readouterr().err, re.DOTALL)
    record = Folder(result.output).record()
    assert (record.status, record.step, record.settings.data) == (
        "finished",
        40,
        str(result.output / "data.jsonl"),
    )
    assert f"--data {result.output / 'data.jsonl'}" in record.command
    assert {"adapter_model.safetensors", "loss.svg", "train.log"} < {
        path.name for path in result.output.iterdir()
    }
    assert index.noted(Home.locate()) == [result.output]

    assert result.generate("hi") == result.generate([{"role": "user", "content": "hi"}]) == "hello"
    result.unload()
    assert result.generate("hi", max_new_tokens=2) == "he"


@pytest.mark.slow
def test_every_form_of_the_same_data_trains_alike(finetune, tmp_path):
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    backwards = datasets.Dataset.from_list(ROWS[::-1])
    renamed = datasets.Dataset.from_list(ROWS).rename_column("prompt", "question")
    forms = [
        file,
        iter(ROWS),
        backwards.select(range(15, -1, -1)),
        renamed.with_transform(lambda rows: {"prompt": rows["question"], "completion": rows["completion"]}),
        [ROWS[:5], datasets.Dataset.from_list(ROWS[5:])],
    ]
    results = [finetune(data=data, max_steps=1, overwrite=True) for data in forms]
    assert len({(each.plan["data"]["fingerprint"], each.loss) for each in results}) == 1
    assert sorted(path.name for path in results[0].output.glob("data*")) == ["data-1.jsonl", "data-2.parquet"]


@pytest.mark.slow
def test_an_interrupt_saves_a_checkpoint_from_which_the_run_resumes_exactly(finetune, tmp_path, capsys):
    whole = finetune(output=tmp_path / "whole", progress=False)
    assert not re.search(r"step|%\|", capsys.readouterr().err)  # nor transformers' bars
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        finetune(callbacks=[AtStep(2, interrupt)])
    assert (
        "The checkpoint of step 2 is kept. To go on, call it with `resume=True`." in capsys.readouterr().err
    )
    assert signal.getsignal(signal.SIGINT) is handler
    record = Folder(tmp_path / "run").record()
    assert (record.status, record.saved_step) == ("interrupted", 2)
    assert make_request({"output": str(tmp_path / "run"), "resume": True}).continues  # as the command asks

    assert losses(trainready.finetune(output=tmp_path / "run", resume=True)) == losses(whole)
    assert losses(finetune(resume=True)) == losses(whole)  # nothing is left to do


def test_a_second_interrupt_stops_at_once(finetune, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        finetune(callbacks=[AtStep(2, interrupt), AtStep(2, interrupt)])
    record = Folder(tmp_path / "run").record()
    assert (record.status, record.saved_step) == ("interrupted", 0)


def test_callbacks_see_the_run_and_can_stop_it_in_any_thread(finetune):
    class Recorder(trainready.Callback):
        def __init__(self):
            self.steps, self.saves, self.warnings = [], [], []
            self.on_step, self.on_warning = self.steps.append, self.warnings.append

        def on_save(self, step, folder):
            self.saves.append((step, folder.name))

        def should_stop(self):
            return len(self.steps) == 3

    recorder, results = Recorder(), []
    thread = threading.Thread(target=lambda: results.append(finetune(callbacks=[recorder], max_length=30)))
    thread.start()
    thread.join()
    (result,) = results
    assert (result.status, result.steps, recorder.saves) == ("stopped", 3, [(3, "step-000003")])
    assert recorder.steps == result.metrics
    assert recorder.warnings == result.warnings
    assert "`max_length" in result.warnings[0]
    assert isinstance(result.generate("1+1", max_new_tokens=2, temperature=1.0), str)


def test_an_error_in_a_callback_loses_no_step(finetune, tmp_path):
    with pytest.raises(ZeroDivisionError):
        finetune(callbacks=AtStep(3, lambda: 1 / 0))
    assert Folder(tmp_path / "run").saved_step() == 3


def test_rewards_may_be_functions(finetune):
    def longer(completions, answer, weight):
        assert set(answer) == {"7"}
        return [weight * len(str(each)) for each in completions]

    rewards = [functools.partial(longer, weight=0.1), lambda completions: [1] * len(completions), "short"]
    data = [{"prompt": "3+4", "answer": "7"}] * 4
    result = finetune(data=data, method="grpo", reward=rewards, generations=2, max_new_tokens=4, max_steps=1)
    assert {name for name in result.metrics[0] if re.search("longer|lambda|short", name)} == {
        "reward/longer",
        "reward/lambda",
        "reward/short",
    }
    with pytest.raises(Failure, match="`longer` was a Python function"):  # what `train --resume` says
        load_rewards(Folder(result.output).record().settings.reward)


def test_an_earlier_run_and_the_users_files_are_protected(finetune, tmp_path):
    output = finetune(max_steps=1).output
    before = (output / "adapter_model.safetensors").read_bytes()
    with pytest.raises(
        trainready.TrainreadyError, match="add `resume=True` to continue it or `overwrite=True`"
    ):
        finetune()
    with pytest.raises(trainready.TrainreadyError, match="a resumed run cannot change this: `rank` was 16"):
        finetune(resume=True, rank=4)
    with pytest.raises(trainready.TrainreadyError, match="has changed since the checkpoint"):
        finetune(resume=True, data=ROWS[1:])
    with pytest.raises(trainready.TrainreadyError, match=r"The earlier run in .* is untouched"):
        finetune(overwrite=True, data=[{"nothing": "useful", "to": "learn"}])
    assert (output / "adapter_model.safetensors").read_bytes() == before
    assert len((output / "data.jsonl").read_text().splitlines()) == len(ROWS)

    (output / "data.jsonl").write_text("mine")
    with pytest.raises(trainready.TrainreadyError, match=r"would replace data\.jsonl"):
        finetune(overwrite=True)
    assert (output / "data.jsonl").read_text() == "mine"


@pytest.mark.slow
def test_a_result_starts_the_next_stage_and_is_evaluated(finetune, tmp_path, capsys):
    first = finetune(max_steps=12)
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS]
    second = finetune(model=first, data=pairs, output=tmp_path / "dpo", method="dpo", max_steps=1)
    assert [stage["folder"] for stage in second.plan["stages"]] == [str(first.output)]

    def letters(completions):
        return [each.count("so") for each in completions]

    held_out = list(sums(22))[15:]
    report = trainready.evaluate(second, held_out, reward=letters, max_new_tokens=3, samples=1)
    assert report["difference"]["loss"]["high"] < 0
    assert report["tuned"]["reward"] > report["base"]["reward"]
    assert (report["rows"], len(report["samples"])) == (7, 1)
    assert {each["stage"] for each in report["overlap"]} == {str(first.output), str(second.output)}
    assert "warning: the confidence intervals are only rough" in capsys.readouterr().err
    assert trainready.evaluate(first, held_out, against=first, samples=0)["difference"]["loss"]["value"] == 0

    mistakes = {
        "`evaluate` does not use `rank`": {"rank": 4},
        "`against` names": {"against": "/no/where"},
        "`against` cannot be a `int`": {"against": 3},
        "`samples` takes a whole number": {"samples": -1},
    }
    for words, arguments in mistakes.items():
        with pytest.raises(trainready.TrainreadyError, match=words):
            trainready.evaluate(first, held_out, **arguments)


def test_a_dry_run_writes_nothing(finetune, tmp_path):
    result = finetune(
        dry_run=True, rank=np.int64(4), columns={"prompt": "prompt", "completion": "completion"}
    )
    assert (result.status, result.plan["steps"], result.loss) == ("planned", 4, None)
    assert not (tmp_path / "run").exists()
    with pytest.raises(trainready.TrainreadyError, match="leave out `dry_run=True`"):
        result.generate("hi")
    for name, wrong in ("prompt", ["a", "b"]), ("prompt", []), ("max_new_tokens", 0), ("temperature", -1):
        with pytest.raises(trainready.TrainreadyError, match=f"`{name}` (is|takes)"):
            result.generate(**{"prompt": "hi", name: wrong})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"rank": 0}, "`rank` takes a whole number from 1 to 4096, not `0`"),
        ({"rank": True}, "`rank` takes a whole number"),
        ({"rank": object()}, "`rank` cannot be a `object`"),
        ({"num_train_epochs": 2}, "did you mean `epochs`?"),
        ({"load_in_4bit": True}, 'use `method="qlora"`, or `four_bit=True`'),
        ({"method": "grpo"}, '`method="grpo"` needs a reward'),
        ({"fp8": True}, '`fp8=True` cannot be combined with `precision="fp32"`\nhint: pass `fp8=False`'),
        ({"processes": 2}, "trains on one device"),
        ({"output": None}, "needs `output`"),
        ({"model": torch.nn.Linear(1, 1)}, "use `trainready.accelerate`"),
        ({"callbacks": [print]}, "instances of `trainready.Callback`"),
        ({"callbacks": trainready.Callback}, "pass an instance"),
        ({"add_tokens": ["<a>", "a,b"]}, "`add_tokens` cannot add 'a,b'"),
        ({"add_tokens": ["\n"]}, "`add_tokens` cannot add '\\n'"),
        ({"data_weights": [1, 2]}, 'as in `data_weights="3,1"`'),
        ({"data": "missing.jsonl"}, "`data` names"),
        ({"data": []}, "has no row to train on"),
        ({"data": 3}, "`data` cannot be a `int`"),
        ({"data": datasets.DatasetDict()}, 'as in `data=dataset["train"]`'),
        ({"data": [ROWS[0], "text"]}, "`data[1]` is a `str`, and not a dict"),
        ({"data": [{"prompt": b"1"}]}, "`data[0]` cannot be stored as JSON: it holds a `bytes`"),
        ({"split": "test"}, '`split="test"` cannot apply'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_an_error_that_names_keyword_arguments(finetune, tmp_path, arguments, words):
    with pytest.raises(trainready.TrainreadyError, match=re.escape(words)) as caught:
        finetune(**arguments)
    assert "`--" not in str(caught.value)
    assert caught.value.__context__ is None  # whose frames would keep a model in memory
    assert not (tmp_path / "run").exists()


def test_every_option_that_a_message_quotes_is_respelled():
    source = Path(trainready.__file__).parents[1]
    packages = ["trainready/train", *(f"trainready_runtime/{name}" for name in ("data", "models", "train"))]
    texts = [path.read_text() for package in packages for path in (source / package).rglob("*.py")]
    quoted = {each for text in texts for each in re.findall(r"`--[a-z][^`\n{]*`", text)}
    assert len(quoted) > 50
    left = {each for each in quoted if "--" in with_keywords(each)}
    assert {each for each in left if each.strip("`-").split()[0].replace("-", "_") in SPECS} == set()


def test_it_leaves_the_process_as_it_found_it(finetune, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt\n" + "1+1\n" * 4)
    (tmp_path / "mine.py").write_text("def one(completions):\n    return [1] * len(completions)\n")
    datasets.Dataset.from_list([{"prompt": "2+2"}]).save_to_disk(tmp_path / "saved")
    datasets.enable_progress_bars()
    csv.field_size_limit(1000)

    def state():
        return (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.is_grad_enabled(),
            torch.backends.cuda.cudnn_sdp_enabled(),
            csv.field_size_limit(),
            list(sys.path),
            datasets.is_progress_bar_enabled(),
            [name for name, module in sys.modules.items() if module is None],
            {
                name: value
                for name, value in os.environ.items()
                if name.startswith(("PYTORCH", "TORCHDYNAMO", "HF"))
            },
        )

    with torch.no_grad():
        before = state()
        sources = [tmp_path / "rows.csv", tmp_path / "saved"]
        options = {"generations": 2, "max_new_tokens": 2, "max_steps": 1}
        finetune(data=sources, method="grpo", reward=tmp_path / "mine.py", **options).generate(
            "1", max_new_tokens=1
        )
        after = state()
    csv.field_size_limit(131072)
    assert after == before
