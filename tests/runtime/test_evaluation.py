"""`eval` on tiny models, checked against plain transformers and PEFT."""

import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.runtime.jobs import Place, save_tiny_model, sums
from tests.runtime.running import DEVICE
from tests.runtime.stages import PAIRS, plain_loss, plain_losses, plain_model, train_stage
from tests.stored.test_format_1 import copy_into
from trainready.cli.render.evaluation import show_report, verdict
from trainready.core.errors import BadInput
from trainready.evaluation.request import make_request
from trainready_runtime.core.errors import Failure
from trainready_runtime.evaluation.run import evaluate
from trainready_runtime.evaluation.statistics import Measure, difference
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.distributed import World
from trainready_runtime.train.setup import Hardware

HELD_OUT = list(sums(48))[8:]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    """The runs `sft`, and `dpo` after it, on other prompts."""
    place = Place(tmp_path_factory.mktemp("runs"), tiny_model)
    train_stage(place, "sft", tiny_model, max_steps=4)
    pairs = [pair | {"prompt": f"{pair['prompt']}?"} for pair in PAIRS]
    train_stage(place, "dpo", place.folder / "sft", rows=pairs, method="dpo")
    return place.folder


def report_of(place, run, rows, *, against=None, samples=0, **given):
    given = {"data": place.data(rows, "held.jsonl"), "max_new_tokens": 6, "precision": "fp32"} | given
    request = make_request(str(run), given, against=against and str(against), samples=samples)
    report = evaluate(request, Callbacks(), hardware=Hardware(World.join(DEVICE)))
    return json.loads(json.dumps(report, allow_nan=False))


def greedy(folder, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor([tokenizer.encode(f"u:{prompt}</s>a:")])
    answer = plain_model(folder).generate(input_ids=tokens, max_new_tokens=6, do_sample=False, pad_token_id=0)
    return tokenizer.decode(answer[0, tokens.shape[1] :], skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["engine", "generic"])
def test_losses_and_answers_are_those_of_transformers(place, runs, backend, monkeypatch):
    monkeypatch.setattr("trainready_runtime.train.setup.choose_backend", lambda *_, **__: backend)
    report = report_of(place, runs / "sft", HELD_OUT, samples=2)
    for side, folder in (("base", place.model), ("tuned", runs / "sft")):
        loss = plain_loss(folder, HELD_OUT)
        assert (report[side]["loss"], report[side]["perplexity"]) == pytest.approx(
            (loss, math.exp(loss)), 1e-4
        )
        assert [each[side] for each in report["samples"]] == [
            greedy(folder, row["prompt"]) for row in HELD_OUT[:2]
        ]
    change = report["difference"]["loss"]
    assert change["low"] < change["value"] < change["high"] < 0
    assert (report["rows"], report["overlap"], report["warnings"]) == (40, [], [])


@pytest.mark.slow
def test_pairs_have_an_accuracy_and_another_run_can_be_the_baseline(place, runs):
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "x" * (3 * number + 1)}
        for number, row in enumerate(HELD_OUT[:10])
    ]
    report, margins = report_of(place, runs / "dpo", pairs, against=runs / "sft"), {}
    for side, folder in (("base", runs / "sft"), ("tuned", runs / "dpo")):
        margins[side] = plain_losses(folder, pairs, "rejected")[0] - plain_losses(folder, pairs, "chosen")[0]
        assert 0 < report[side]["accuracy"] == int((margins[side] > 0).sum()) / 10 < 1
        assert report[side]["loss"] == pytest.approx(plain_loss(folder, pairs, "chosen"), rel=1e-4)
    assert report["pairs_improved"] == int((margins["tuned"] > margins["base"]).sum()) / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "column", "good", "bad"),
    [("lora", "label", True, False), ("kto", "label", 1, 0), ("kto", "feedback", "good", "👎")],
)
def test_undesirable_answers_are_neither_scored_nor_expected(place, method, column, good, bad):
    rows = [row | {"completion": "no idea", column: bad} for row in HELD_OUT[:2]]
    rows += [row | {column: good} for row in HELD_OUT[:2]]
    run = place.folder / "run"
    train_stage(place, run.name, place.model, rows=rows, method=method, max_steps=1)
    report = report_of(place, run, rows, reward=("exact",), samples=4, max_new_tokens=1)
    assert report["tuned"]["loss"] == pytest.approx(plain_loss(run, HELD_OUT[:2]), rel=1e-4)
    assert [each["expected"] for each in report["samples"]] == [row["completion"] for row in HELD_OUT[:2]]
    assert report_of(place, run, HELD_OUT[:2])["tuned"]["loss"] == report["tuned"]["loss"]  # with no labels


@pytest.mark.slow
def test_a_reward_scores_every_generated_answer_and_bare_prompts_need_one(place, runs):
    rows = [{"prompt": row["prompt"], "bonus": number} for number, row in enumerate(HELD_OUT[:3])]
    with pytest.raises(Failure, match="prompts but no answers"):
        report_of(place, runs / "sft", rows)
    with pytest.raises(Failure, match="no row to evaluate on"):
        report_of(place, runs / "sft", [])
    (file := place.folder / "mine.py").write_text(
        "def spaces(completions, bonus):\n    return [c.count(' ') + b for c, b in zip(completions, bonus)]\n"
    )
    report = report_of(place, runs / "sft", rows, reward=(str(file),), samples=1)
    for side, folder in (("base", place.model), ("tuned", runs / "sft")):
        expected = np.mean([greedy(folder, row["prompt"]).count(" ") + row["bonus"] for row in rows])
        assert (report[side]["reward"], report[side]["loss"]) == (pytest.approx(expected), None)
    assert len(report["samples"]) == 1 and list(report["difference"]) == ["reward"]


def test_rows_that_any_stage_was_trained_on_are_named(place, runs, capsys):
    trained = list(sums(8))
    rows = [HELD_OUT[0], trained[2], {"prompt": f"{trained[5]['prompt']}?", "completion": "another answer"}]
    report = report_of(place, runs / "dpo", rows, samples=1)
    show_report(report)
    shown = capsys.readouterr().out
    assert "held.jsonl, line 2 is sft.jsonl, line 3 (sft)" in shown
    assert "held.jsonl, line 3 has the prompt of dpo.jsonl, line 6 (dpo)" in shown
    assert (len(report["overlap"]), report["unchecked_stages"]) == (2, [])


@pytest.mark.slow
def test_a_full_fine_tune_keeps_its_columns_and_its_validation_rows_count_as_unseen(place):
    rows = [{"a": row["prompt"], "b": row["completion"]} for row in sums(8)]
    options = {"columns": ("prompt=a", "completion=b"), "validation": 2.0, "max_steps": 1}
    train_stage(place, "full", place.model, rows=rows, method="full", **options)
    report = report_of(place, place.folder / "full", rows)
    for side, folder in (("base", place.model), ("tuned", place.folder / "full")):
        assert report[side]["loss"] == pytest.approx(plain_loss(folder, sums(8)), rel=1e-4)
    assert len(report["overlap"]) == 6

    place.data(rows[1:], "full.jsonl")
    assert "its data has changed" in report_of(place, place.folder / "full", rows)["warnings"][0]
    (place.folder / "full.jsonl").unlink()
    report = report_of(place, place.folder / "full", rows)
    assert "full.jsonl is gone" in report["warnings"][0]
    assert report["unchecked_stages"] == [str(place.folder / "full")]


@pytest.mark.slow
def test_the_base_model_gets_added_tokens_as_they_were_before_training(place):
    train_stage(place, "added", place.model, add_tokens=("so",))
    report = report_of(place, place.folder / "added", list(sums(8)))
    assert (
        report["tuned"]["loss"] < report["base"]["loss"] == pytest.approx(place.losses("added")[0], rel=1e-4)
    )
    assert "added tokens such as `so`" in report["warnings"][0]


def test_a_checkpoint_of_the_first_release_is_evaluated_on_raw_text(place):
    copy_into(place.folder)
    (text := place.folder / "held.txt").write_text("one two three")
    report = report_of(
        place, place.folder / "lora-run/checkpoints/step-000003", [], data=str(text), samples=3
    )
    assert report["tuned"]["loss"] != report["base"]["loss"]
    assert (report["samples"], report["difference"]["loss"]["low"]) == ([], None)


def test_the_interval_is_paired_seeded_and_as_wide_as_theory_says():
    generator, ones = np.random.default_rng(0), np.ones(400)
    difficulty, gain = generator.normal(5, 10, 400), generator.normal(0.5, 1, 400)
    measures = Measure(difficulty, ones), Measure(difficulty + gain, ones)
    change = difference(*measures, 1)
    assert change["high"] - change["low"] == pytest.approx(2 * 1.96 * gain.std() / 20, rel=0.1)
    assert change == difference(*measures, 1) != difference(*measures, 2)
    assert (verdict("reward", change), verdict("loss", change)) == ("better", "worse")
    assert verdict("loss", {"value": -1, "low": -2, "high": 0.1}) == "no clear change"


def test_what_cannot_be_compared_is_refused(place, runs):
    with pytest.raises(BadInput, match="holds no model and no adapter"):
        report_of(place, place.folder, HELD_OUT)
    with pytest.raises(BadInput, match="does not say which model"):
        report_of(place, place.model, HELD_OUT)
    with pytest.raises(Failure, match="match no known row format"):
        report_of(place, runs / "sft", [{"x": 1}])
    other = save_tiny_model(place.folder / "other", initializer_range=0.2)
    with pytest.raises(BadInput, match="are not those that"):
        make_request(str(runs / "sft"), {"data": place.data(HELD_OUT)}, base=str(other))
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    with pytest.raises(Failure, match="has another tokenizer"):
        report_of(place, runs / "sft", HELD_OUT, against=other)
