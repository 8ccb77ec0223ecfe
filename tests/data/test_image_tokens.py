"""Rows with images get the tokens and the pixels that transformers' own processor gives them."""

import json
import re
from functools import cache

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer, ProcessorMixin

from tests.data.test_real_templates import CONTROL, FOLDER
from tests.runtime.image_models import byte_tokenizer, save_image_model, save_picture
from trainready_runtime.data.image_rows import ImageOptions
from trainready_runtime.data.processor import Processor, saved_image_size

pytestmark = pytest.mark.slow

# By the template's name in TRL's wheel: the family, an `--image-size`, and the token that ends an answer.
FAMILIES = {
    "smolvlm": ("idefics3", 48, "<end_of_utterance>"),
    "qwen3_5_nothink": ("qwen3_5", 128, "<|im_end|>"),
    "qwen3_vl": ("qwen3_vl", 128, "<|im_end|>"),
    "gemma3": ("gemma3", 48, "<end_of_turn>"),
    "gemma4": ("gemma4", 140, "<turn|>"),
    "llava_next": ("llava", 16, "</s>"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def model(template):
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text(encoding="utf-8")
        tokenizer.add_tokens(sorted(set(re.findall(CONTROL, tokenizer.chat_template))), special_tokens=True)
        tokenizer.add_special_tokens({"bos_token": "<bos>"})
        tokenizer.init_kwargs |= {
            "boa_token": "<bos>",
            "eoa_token": "<bos>",
        }  # Gemma 4 needs them
        return save_image_model(tmp_path_factory.mktemp(template), FAMILIES[template][0], tokenizer=tokenizer)

    return model


def plain_processor(folder, monkeypatch):
    """Builds transformers' processor from a folder. Its video part would need torchvision."""
    config = json.loads((folder / "processor_config.json").read_text())
    processor_class = getattr(transformers, config.pop("processor_class"))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    parts = {"tokenizer": tokenizer, "image_processor": AutoImageProcessor.from_pretrained(folder)}
    monkeypatch.setattr(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
    parts = dict.fromkeys(processor_class.get_attributes()) | parts
    return processor_class(**parts, **config, chat_template=tokenizer.chat_template)


def text(words):
    return {"type": "text", "text": words}


def assert_equals_the_processor(corpus, processor, messages, stop):
    """Each example must be the processor's prompt for an answer, and then that answer alone, trained."""
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    examples = [corpus[index].examples[0] for index in range(len(corpus))]
    for index in answers:
        expected = processor.apply_chat_template(
            messages[:index], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        prompt = expected.pop("input_ids")[0].tolist()
        example = next(
            e for e in examples if e.tokens[: len(prompt)].tolist() == prompt and e.trained[len(prompt)]
        )
        answer = example.tokens[len(prompt) :][example.trained[len(prompt) :].cumprod().astype(bool)]
        assert (
            processor.decode(answer).strip().removesuffix(stop).strip()
            == messages[index]["content"][0]["text"]
        )
        assert processor.decode(answer).endswith(stop)

    is_image = example.tokens == corpus.processor.image_token_id
    assert not (is_image & example.trained).any()
    assert sum(is_image[start:end].sum() for start, end in example.image_spans) == is_image.sum()
    if key := corpus.processor.token_type_key:
        assert expected.pop(key)[0].tolist() == is_image[: len(prompt)].tolist()
    del expected["attention_mask"]
    torch.testing.assert_close(corpus.processor.model_inputs(example.images), dict(expected), rtol=0, atol=0)


def conversation(first, second, third):
    images = [{"type": "image", "path": path} for path in (first, second, third)]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [images[0], text("What is this?")]},
        {"role": "assistant", "content": [text("A fox.")]},
        {"role": "user", "content": [text("Compare"), images[1], text("with"), images[2]]},
        {"role": "assistant", "content": [text("One is red.")]},
    ]


@pytest.mark.parametrize("template", FAMILIES)
def test_the_saved_processor_gives_what_was_trained(load, model, template, tmp_path, monkeypatch):
    _, size, stop = FAMILIES[template]
    sizes = [(300, 200), (200, 300), (40, 70)]
    messages = conversation(*(save_picture(tmp_path / f"{n}.png", n, each) for n, each in enumerate(sizes)))
    tokenizer = AutoTokenizer.from_pretrained(model(template))
    vocabulary = len(tokenizer)
    options = ImageOptions(model(template), tmp_path / "images", size)
    corpus = load([{"messages": messages}], tokenizer=tokenizer, images=options, max_length=2048)

    assert len(tokenizer) == vocabulary
    tokenizer.save_pretrained(tmp_path / "saved")
    corpus.processor.save(tmp_path / "saved")
    assert_equals_the_processor(corpus, plain_processor(tmp_path / "saved", monkeypatch), messages, stop)

    again = Processor(tmp_path / "saved", tokenizer)
    assert again.image_size == saved_image_size(tmp_path / "saved") == corpus.report["image_size"]
    images = corpus[-1].examples[0].images
    torch.testing.assert_close(
        again.model_inputs(images), corpus.processor.model_inputs(images), rtol=0, atol=0
    )


@pytest.mark.parametrize("sides", [(1500, 1000), (333, 1000), (900, 900), (150, 90)])
def test_the_guides_area_makes_qwens_saved_processor_match_training(model, sides, tmp_path, monkeypatch):
    tokenizer, size = AutoTokenizer.from_pretrained(model("qwen3_vl")), 512
    ours, image = Processor(model("qwen3_vl"), tokenizer, size), Image.effect_noise(sides, 50).convert("RGB")
    tokenizer.save_pretrained(tmp_path)
    ours.save(tmp_path)
    processor = plain_processor(tmp_path, monkeypatch)
    processor.image_processor.size["longest_edge"] = size * size * min(sides) // max(sides) + 1
    theirs = processor.image_processor([image], return_tensors="pt")
    torch.testing.assert_close(ours.model_inputs([image]), dict(theirs), rtol=0, atol=0)


def test_the_real_smolvlm_loads_and_agrees_in_plain_transformers(load, tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = tmp_path.joinpath(snapshot_download(name, allow_patterns=["*.json", "*.txt"]))
    sizes = [(1200, 500), (90, 120), (64, 20)]
    messages = conversation(*(save_picture(tmp_path / f"{n}.png", n, each) for n, each in enumerate(sizes)))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    options = ImageOptions(folder, tmp_path / "images", 1100)
    corpus = load([{"messages": messages}], tokenizer=tokenizer, images=options, max_length=2048)

    tokenizer.save_pretrained(tmp_path / "saved")
    corpus.processor.save(tmp_path / "saved")
    processor = AutoProcessor.from_pretrained(tmp_path / "saved")
    assert processor.image_processor.size["longest_edge"] == corpus.report["image_size"] == 1024
    assert_equals_the_processor(corpus, processor, messages, "<end_of_utterance>")


@pytest.mark.parametrize(
    ("template", "size", "picture", "tokens"),
    [
        ("smolvlm", 16, (8, 8), 4),  # one tile
        ("smolvlm", 16, (900, 500), 4),
        ("smolvlm", 40, (8, 8), 20),  # scaled up to two tiles a side, and the whole image once more
        ("smolvlm", 40, (900, 300), 12),
        ("qwen3_vl", 128, (900, 900), 16),
        ("qwen3_vl", 128, (1000, 500), 8),  # 128 x 64
        ("qwen3_vl", 140, (333, 1000), 4),  # 32 x 128
        ("qwen3_vl", 128, (64, 64), 4),  # not scaled up
        ("qwen3_vl", 512, (900, 900), 256),  # beyond the area that its config has
        ("gemma4", 100, (900, 900), 64),
        ("gemma4", 200, (20, 20), 256),
        ("gemma3", 16, (900, 500), 9),  # a fixed size
    ],
)
def test_the_size_bounds_the_tokens(model, template, size, picture, tokens):
    processor = Processor(model(template), AutoTokenizer.from_pretrained(model(template)), size)
    encoded = processor.encode(processor.placeholder, [Image.new("RGB", picture)])
    assert encoded.count(processor.image_token_id) == tokens


def test_a_size_that_the_model_cannot_take_is_reported(load, model, tmp_path):
    row = {"image": save_picture(tmp_path / "a.png", 0), "question": "q", "answer": "a"}
    tokenizer, options = (
        AutoTokenizer.from_pretrained(model("gemma3")),
        ImageOptions(model("gemma3"), tmp_path, 16),
    )
    corpus = load([row], tokenizer=tokenizer, images=options, image_size=16)
    assert corpus.notices == ["`--image-size 16` cannot apply: this model takes images at 48 pixels or more"]


def test_an_image_that_the_processor_rejects_is_a_bad_row(refused, model, tmp_path):
    row = {"image": save_picture(tmp_path / "a.png", 0, (900, 4)), "question": "q", "answer": "a"}
    folder = model("qwen3_vl")
    said = refused(
        [row], tokenizer=AutoTokenizer.from_pretrained(folder), images=ImageOptions(folder, tmp_path)
    )
    assert "line 1: the model's processor rejects" in said
    assert "--skip-bad-rows" in said
