"""`eval` on rows with images, checked against plain transformers and PEFT."""

import shutil

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.runtime.image_models import save_image_model, save_picture
from tests.runtime.jobs import Place
from tests.runtime.stages import train_stage
from tests.runtime.test_evaluation import report_of
from trainready.cli.render.evaluation import show_report
from trainready_runtime.core.errors import Failure

pytestmark = pytest.mark.slow

QUESTION = "What is it?"


def row(image, answer, question=QUESTION):
    return {"image": image, "prompt": question, "completion": answer}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The run `run`, on the first two of four pictures, at a smaller size than the model's own."""
    folder = tmp_path_factory.mktemp("images")
    place = Place(folder, save_image_model(folder / "model"))
    for seed in range(4):
        save_picture(folder / f"{seed}.png", seed)
    train_stage(place, "run", place.model, rows=[row("0.png", "zero"), row("1.png", "one")], image_size=32)
    return place


@torch.no_grad()
def plain_results(model, processor, folder, rows):
    """Returns the loss per answer token over all rows, and each row's greedy answer."""
    total, count, answers = 0, 0, []
    for each in rows:
        parts = [{"type": "text", "text": each["prompt"]}]
        if each["image"]:
            parts.insert(0, {"type": "image", "image": Image.open(folder / each["image"])})
        question = [{"role": "user", "content": parts}]
        answer = {"role": "assistant", "content": [{"type": "text", "text": each["completion"]}]}
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        prompt = processor.apply_chat_template(question, add_generation_prompt=True, **options)
        whole, start = (
            processor.apply_chat_template([*question, answer], **options),
            prompt.input_ids.shape[1],
        )
        labels = whole.input_ids.clone()
        labels[:, :start] = -100
        total += float(model(**whole, labels=labels).loss) * (labels.shape[1] - start)
        count += labels.shape[1] - start
        tokens = model.generate(**prompt, max_new_tokens=6, do_sample=False)
        answers.append(processor.decode(tokens[0, start:], skip_special_tokens=True))
    return total / count, answers


@pytest.mark.parametrize("backend", ["engine", "generic"])
def test_losses_and_answers_are_those_of_transformers(trained, backend, monkeypatch, capsys):
    monkeypatch.setattr("trainready_runtime.train.setup.choose_backend", lambda *_, **__: backend)
    rows, run = [row("2.png", "two"), row(None, "nothing"), row("3.png", "three")], trained.folder / "run"
    report = report_of(trained, run, rows, samples=3)
    model, processor = (
        AutoModelForImageTextToText.from_pretrained(trained.model),
        AutoProcessor.from_pretrained(run),
    )
    for side in ("base", "tuned"):
        model = PeftModel.from_pretrained(model, run) if side == "tuned" else model
        loss, answers = plain_results(model, processor, trained.folder, rows)
        assert report[side]["loss"] == pytest.approx(loss, rel=1e-4)
        assert [each[side] for each in report["samples"]] == answers
        assert answers[0] != answers[2]  # so the pictures count
    shown = [(each["prompt"], each["images"]) for each in report["samples"]]
    assert shown == [(QUESTION, ["2.png"]), (QUESTION, []), (QUESTION, ["3.png"])]
    assert (report["overlap"], report["unchecked_stages"]) == ([], [])
    show_report(report)
    assert f"{QUESTION}\nimages: 2.png\nexpected: two\n" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"image_size": 64}])
def test_overlap_counts_the_picture_under_any_name_and_size(trained, options):
    shutil.copy(trained.folder / "0.png", trained.folder / "copy.png")
    rows = [
        row("2.png", "zero"),
        row("copy.png", "zero"),
        row("1.png", "uno"),
        row("1.png", "red", "Colour?"),
    ]
    report = report_of(trained, trained.folder / "run", rows, **options)
    assert [(each["where"], each["same"], each["trained_as"]) for each in report["overlap"]] == [
        ("held.jsonl, line 2", "row", "run.jsonl, line 1"),
        ("held.jsonl, line 3", "prompt", "run.jsonl, line 2"),
    ]
    assert report["unchecked_stages"] == []
    assert (
        "an image of 1 of the rows, with another prompt; the first is held.jsonl, line 4"
        in report["warnings"][0]
    )


def test_a_sample_shows_the_text_of_a_message_with_parts(trained):
    parts = [{"type": "image", "image": "2.png"}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "two"}]
    (sample,) = report_of(trained, trained.folder / "run", [{"messages": messages}], samples=1)["samples"]
    assert (sample["prompt"], sample["images"], sample["expected"]) == (
        f"<image>{QUESTION}",
        ["2.png"],
        "two",
    )


def test_a_text_model_is_refused_images(trained, tiny_model):
    train_stage(trained, "text-run", tiny_model)
    with pytest.raises(Failure, match="takes only text"):
        report_of(trained, trained.folder / "text-run", [row("2.png", "two")])
