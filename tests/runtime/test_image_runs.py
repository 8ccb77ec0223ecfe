"""Whole runs on pictures, with real processors. Their results are read back with transformers and PEFT."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from tests.runtime.image_models import save_image_model, save_picture
from tests.runtime.jobs import Place, sums
from tests.runtime.running import DEVICE
from trainready_runtime.backends.images.encoder import ImageEncoder
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.processor import Processor, saved_image_size
from trainready_runtime.models.vision import Vision
from trainready_runtime.train import model_plan, setup
from trainready_runtime.train.distributed import World
from trainready_runtime.train.inference import TrainedModel

pytestmark = pytest.mark.slow

QUICK = {"max_steps": 2, "batch_size": 3, "learning_rate": 1e-2}


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    folders = {}

    def saved(name):
        if name not in folders:
            folders[name] = save_image_model(tmp_path_factory.mktemp("image-model"), name)
        return folders[name]

    return saved


@pytest.fixture
def place_of(tmp_path, image_model, monkeypatch):
    # test_families.py runs this check.
    monkeypatch.setattr(model_plan, "find_mismatch", lambda config: None)
    return lambda name: Place(tmp_path, image_model(name))


def question(*pictures):
    parts = [{"type": "image", "image": picture} for picture in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Who?"}]}]


def answer(text):
    return [{"role": "assistant", "content": text}]


def chats(place):
    """Returns conversations with one picture, with none, and with two of different shapes."""
    wide, tall = (
        save_picture(place.folder / "wide.png", 0),
        save_picture(place.folder / "tall.png", 1, (64, 128)),
    )
    return [
        question(wide) + answer("Ada"),
        question() + answer("None"),
        question(tall, wide) + answer("Both"),
    ]


def data_of(place):
    return place.data({"messages": messages} for messages in chats(place))


def transformers_loss(model, folder, conversations):
    """Returns the mean loss of the answers, each conversation run alone with the processor in `folder`."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor, total, count = Processor(folder, tokenizer), 0, 0
    for messages in conversations:
        images = [Image.open(part["image"]) for part in messages[0]["content"] if part["type"] == "image"]
        tokens = torch.tensor(
            [processor.encode(tokenizer.apply_chat_template(messages, tokenize=False), images)]
        )
        inputs = processor.model_inputs(images) if images else {}
        if processor.token_type_key:
            inputs[processor.token_type_key] = (tokens == processor.image_token_id).long()
        trained = len(messages[1]["content"]) + 1
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - trained, -100)
        total += model(input_ids=tokens, labels=labels, **inputs).loss.item() * trained
        count += trained
    return total / count


def base_of(place):
    return AutoModelForImageTextToText.from_pretrained(place.model)


@pytest.mark.parametrize(
    ("name", "path", "towers"),
    [
        ("idefics3", "fast", ["vision_model", "connector"]),
        ("qwen3_5_moe", "fast", ["visual"]),
        ("gemma3", "fast", ["vision_tower", "multi_modal_projector"]),
        ("gemma4", "fast", ["vision_tower", "embed_vision"]),
        ("llava", "generic", ["vision_tower", "multi_modal_projector"]),
    ],
)
def test_an_adapter_with_its_tower_has_the_runs_loss_in_transformers_and_peft(place_of, name, path, towers):
    place = place_of(name)
    data, out = data_of(place), place.folder / "out"
    plan = place.train(data=data, validation_data=data, train_vision=True, image_size=96, **QUICK).plan
    assert (plan["path"], plan["trained_modules"][-len(towers) :]) == (path, towers)
    assert not set(towers) & set(plan["frozen_modules"])

    first, last = place.metrics()
    assert first["loss"] == pytest.approx(transformers_loss(base_of(place), out, chats(place)), rel=1e-4)
    tuned = PeftModel.from_pretrained(base_of(place), out)
    assert last["validation_loss"] == pytest.approx(transformers_loss(tuned, out, chats(place)), rel=1e-4)
    adapter = load_file(out / "adapter_model.safetensors")
    for tower in towers:
        assert any(value.any() for key, value in adapter.items() if f".{tower}." in key and "lora_B" in key)


def test_the_answer_comes_to_depend_on_the_picture_and_each_is_encoded_once(place_of, monkeypatch):
    place, calls, features = place_of("idefics3"), [], Vision.features
    monkeypatch.setattr(model_plan, "find_image_mismatch", lambda config: None)
    monkeypatch.setattr(Vision, "features", lambda *args: calls.append(1) or features(*args))
    names = {
        save_picture(place.folder / f"{name}.png", seed): name for seed, name in enumerate(["Ada", "Bo"])
    }
    data = place.data({"messages": question(picture) + answer(name)} for picture, name in names.items())
    options = {"data": data, "max_steps": 50, "batch_size": 2, "learning_rate": 1e-2, "rank": 8}
    plan, out = place.train(**options).plan, place.folder / "out"
    assert len(calls) == len(names)
    assert plan["frozen_modules"] == ["vision_model", "connector"]

    processor, tuned = AutoProcessor.from_pretrained(out), PeftModel.from_pretrained(base_of(place), out)
    settings = Settings.from_json(place.job(**options)["settings"])
    ours = TrainedModel(out, settings, plan, setup.Hardware(World.join(DEVICE)))
    for picture, name in names.items():
        inputs = processor.apply_chat_template(
            question(picture),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        tokens = tuned.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        assert processor.decode(tokens, skip_special_tokens=True) == name
        assert ours.generate(question(Path(picture)), 5, 0) == name
        assert ours.generate(question(Image.open(picture)), 5, 0) == name
    with pytest.raises(Failure, match=r"the prompt: the image `nowhere\.png` does not exist"):
        ours.generate(question("nowhere.png"), 5, 0)


def test_a_resumed_run_has_the_same_losses_and_refuses_a_changed_picture(place_of):
    place = place_of("qwen3_vl")
    options = {"data": data_of(place), "max_steps": 4, "batch_size": 2, "image_size": 64}
    place.train("whole", **options)
    place.train(stop_after=2, **options)
    original = (place.folder / "wide.png").read_bytes()
    save_picture(place.folder / "wide.png", 5)
    with pytest.raises(Failure, match="an image or its template has changed"):
        place.train(resume=True, **options)
    (place.folder / "wide.png").write_bytes(original)
    place.train(resume=True, **options)
    assert place.losses() == pytest.approx(place.losses("whole"), rel=1e-6)
    assert saved_image_size(place.folder / "out") == 64


@pytest.mark.parametrize("method", ["dpo", "orpo", "kto"])
def test_preferences_train_on_pictures(place_of, method, monkeypatch):
    place, seen, placed = place_of("idefics3"), [], ImageEncoder.place
    monkeypatch.setattr(model_plan, "find_image_mismatch", lambda config: None)
    monkeypatch.setattr(ImageEncoder, "place", lambda *args: seen.append(args[1].images) or placed(*args))
    rows = [{"prompt": chat[:1], "chosen": chat[1:], "rejected": answer("No")} for chat in chats(place)]
    if method == "kto":
        rows = [
            {"prompt": row["prompt"], "completion": row["chosen"], "label": index > 0}
            for index, row in enumerate(rows)
        ]
    place.train(data=place.data(rows), method=method, train_vision=True, **QUICK | {"max_steps": 3})
    assert place.losses()[-1] < place.losses()[0]
    assert {len(images) for batch in seen for images in batch} == {0, 1, 2}
    if method == "dpo":  # the reference is the base model, in the tower too
        assert place.losses()[0] == pytest.approx(0.693147, rel=1e-5)


@pytest.mark.parametrize("train_vision", [False, True])
def test_full_fine_tuning_changes_the_tower_only_if_asked(place_of, train_vision):
    place = place_of("idefics3")
    options = {"method": "full", "train_vision": train_vision, "weight_decay": 0.1}
    plan = place.train(data=data_of(place), **options, **QUICK).plan
    before, after = (load_file(each / "model.safetensors") for each in (place.model, place.folder / "out"))
    changed = [key for key in before if not torch.equal(before[key], after[key])]
    assert any("vision_model" in key for key in changed) == train_vision
    assert (plan["trained_parameters"] == plan["parameters"]) == train_vision
    assert saved_image_size(place.folder / "out")


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_qlora_keeps_the_tower_in_its_own_precision(place_of, dropout):
    """The tiny tower's rows are too short for NF4's blocks, so quantising it would ruin the loss."""
    place = place_of("idefics3")
    plan = place.train(data=data_of(place), method="qlora", dropout=dropout, **QUICK).plan
    decoder = base_of(place).get_decoder().layers.parameters()
    assert plan["quantized_parameters"] <= sum(each.numel() for each in decoder)
    expected = transformers_loss(base_of(place), place.folder / "out", chats(place))
    assert place.losses()[0] == pytest.approx(expected, rel=0.05)


def test_later_stages_keep_the_towers_adapters_and_the_image_size(place_of):
    place = place_of("idefics3")
    data, first = data_of(place), str(place.folder / "first")
    place.train("first", data=data, train_vision=True, image_size=16, **QUICK)
    plan = place.train("text", data=place.data(sums(3), "text.jsonl"), from_adapter=first, **QUICK).plan
    assert plan["path"] == "fast"
    assert saved_image_size(place.folder / "text") == 16
    before, after = (
        load_file(place.folder / name / "adapter_model.safetensors") for name in ("first", "text")
    )
    assert before.keys() == after.keys()

    place.train("frozen", data=data, **QUICK)
    with pytest.raises(
        Failure, match=r"`--train-vision` cannot apply: the adapter in .* does not cover the tower"
    ):
        place.train(data=data, from_adapter=str(place.folder / "frozen"), train_vision=True)


def test_fsdp_is_refused_by_name(place_of):
    place = place_of("llava")
    with pytest.raises(Failure, match="FSDP cannot train on images"):
        place.train(data=data_of(place), parallel="fsdp")


def test_the_plan_counts_the_tower_and_a_lack_of_memory_lowers_the_default_size(place_of, monkeypatch):
    place, measure = place_of("qwen3_vl"), setup.measure_budget
    areas = {"size": {"shortest_edge": 32**2, "longest_edge": 1024**2}}
    place.model = save_image_model(place.folder / "model", "qwen3_vl", image_processor=areas)
    monkeypatch.setattr(model_plan, "find_image_mismatch", lambda config: None)
    free = [2**40]
    monkeypatch.setattr(
        setup, "measure_budget", lambda *a, **k: replace(measure(*a, **k), free=free[0], used=0, link=0.0)
    )
    picture = save_picture(place.folder / "large.png", 0, (1024, 1024))
    data = place.data([{"messages": question(picture) + answer("Ada")}])

    def plan(**options):
        return place.train(dry_run=True, recompute=True, **{"data": data} | options).plan

    text, frozen, trained = plan(data=place.data(sums(3), "text.jsonl")), plan(), plan(train_vision=True)
    tower = sum(each.numel() for each in base_of(place).model.visual.parameters())
    assert frozen["memory"]["weights"] - text["memory"]["weights"] == 4 * tower
    assert "images" not in text["memory"]
    assert 0 < frozen["memory"]["images"] < trained["memory"]["images"]

    free[0] = sum(frozen["memory"].values()) - frozen["memory"]["images"] // 4
    assert plan()["data"]["image_size"] < frozen["data"]["image_size"]
    assert any("the free memory allows images of up to" in notice for notice in place.last.notices)
