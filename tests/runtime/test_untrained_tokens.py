"""A base model whose chat tokens were never trained learns to write them, and so to stop."""

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runtime.architectures import exporter_of, logits, merged
from tests.runtime.jobs import save_tiny_model
from trainready_runtime.core.errors import Failure
from trainready_runtime.models.untrained_tokens import Usage, find_untrained

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a:{% endif %}"
)
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
TURN, END = 257, 258


def use_base_model(place, kind="llama", *, tied=True, untrained=True):
    """It has eight added tokens. Untrained, their head rows are alike, and untied embedding rows are zero."""
    sizes = {"vocab_size": 265, "pad_token_id": None, "tie_word_embeddings": tied}
    place.model = folder = save_tiny_model(place.folder / "base", kind, **sizes)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<turn>", "<end>", *(f"<spare{n}>" for n in range(6))], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    for name, table in weights.items():
        if untrained and len(table) == 265:
            table[TURN:] = table[-1].clone() if tied or name == "lm_head.weight" else 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return {"data": place.data([{"messages": CHAT}] * 2), "batch_size": 2, "learning_rate": 1e-2}


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("llama", False), ("olmo2", True)])
def test_the_model_learns_to_stop_and_its_exports_agree(place, kind, tied):
    changes = use_base_model(place, kind, tied=tied)
    plan, output = place.train(max_steps=30, **changes).plan, place.folder / "out"
    assert plan["trained_token_rows"] == ["<turn>", "<end>"]
    assert ("our own backward pass" in plan["path_reason"]) == (kind == "llama")
    stored = load_file(output / "adapter_model.safetensors")
    assert sum(weight.numel() for weight in stored.values()) == plan["trained_parameters"]

    tuned = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(place.model, dtype="float32"), output
    )
    tokens = AutoTokenizer.from_pretrained(output).apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    assert tokens[0, -1] == END
    assert tuned(input_ids=tokens[:, :-1]).logits[0, -1].softmax(0)[END] > 0.6  # as one of 8 alike, 1/8

    whole = AutoModelForCausalLM.from_pretrained(merged(place, place.model, output))
    torch.testing.assert_close(logits(whole), logits(tuned), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        whole(input_ids=tokens).logits, tuned(input_ids=tokens).logits, atol=1e-4, rtol=0
    )
    assert whole.config.tie_word_embeddings == tied
    if kind == "llama":
        exporter, file = exporter_of(place.model, output), str(place.folder / "tuned.gguf")
        exporter.write_gguf(file, "f32", "tuned")
        assert exporter.compare_gguf(file)["deviation"] < 1e-3
        with pytest.raises(Failure, match="GGUF adapter cannot hold"):
            exporter.write_gguf_adapter(file, "f32", "tuned")


@pytest.mark.parametrize("way", [{}, {"method": "qlora", "precision": "bf16"}])
def test_a_run_that_trains_token_rows_resumes(place, way):
    options = use_base_model(place, tied=False) | way
    unbroken = place.train("unbroken", **options).plan
    place.train(stop_after=2, **options)
    resumed = place.train(resume=True, **options).plan
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=1e-5)
    for field in "trained_token_rows", "trained_parameters", "path_reason":
        assert resumed[field] == unbroken[field]


def test_dpo_says_that_it_cannot_teach_them(place):
    use_base_model(place)
    data = place.data([{"prompt": "Hello", "chosen": "Hi", "rejected": "Hi there"}])
    run = place.train(method="dpo", data=data, dry_run=True)
    assert not run.plan["trained_token_rows"]
    assert any("has never learnt `<end>`" in notice["message"] for notice in run.of_kind("notice"))


def test_a_model_that_knows_its_tokens_trains_no_rows(place):
    plan = place.train(dry_run=True, **use_base_model(place, untrained=False)).plan
    assert not plan["trained_token_rows"]


@pytest.mark.parametrize(
    ("written_apart", "read_apart", "expected"),
    [(0.03, 0.03, (0, 1)), (0.07, 0.03, ()), (0.07, 0.0, (1,)), (0.0, 0.5, (0,))],
)
def test_similarity_counts_only_once_a_token_cannot_be_written(written_apart, read_apart, expected):
    table = torch.randn(500, 256, generator=torch.Generator().manual_seed(0))
    table[:2] = table[2] + torch.tensor([[written_apart], [read_apart]]) * table[:2]
    assert find_untrained(table, table, Usage(frozenset({1}), frozenset({0})), range(8)) == expected


def test_a_token_beyond_the_embedding_is_refused_only_where_the_data_has_it(place):
    options = use_base_model(place, untrained=False)
    tokenizer = AutoTokenizer.from_pretrained(place.model)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(place.model)
    notices = place.train(dry_run=True, **options).of_kind("notice")
    assert any("266 tokens against 265 rows" in notice["message"] for notice in notices)
    with pytest.raises(Failure, match=r"larger than the model's embedding.*`<new>`") as caught:
        place.train(data=place.data([{"prompt": "Hello", "completion": "<new>"}]))
    assert caught.value.blame == "input"
