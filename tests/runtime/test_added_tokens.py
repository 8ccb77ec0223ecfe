"""`--add-tokens`: the new rows start well, train, load in PEFT and survive export."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.runtime.architectures import exporter_of, merged, run_printed_code
from tests.runtime.jobs import save_tiny_model
from tests.runtime.tiny import config_of
from trainready_runtime.core.errors import Failure
from trainready_runtime.models import added_tokens
from trainready_runtime.models.loading import meta_model

TOKENS = ("<q>", "<sql>")
CHAT = [{"role": "user", "content": "<q>Hello"}, {"role": "assistant", "content": "<sql>1"}]


def options_of(place, **changes):
    data = place.data([{"messages": CHAT}] * 2)
    return {
        "data": data,
        "add_tokens": TOKENS,
        "batch_size": 2,
        "learning_rate": 2e-2,
        "max_steps": 12,
    } | changes


def next_logits(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    assert 257 in prompt["input_ids"] and tokenizer.decode([258], skip_special_tokens=True) == "<sql>"
    return model.eval()(input_ids=prompt["input_ids"]).logits[0, -1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tied", "rows"),
    [("llama", True, 257), ("llama", False, 258), ("llama", False, 320), ("olmo2", True, 257)],
)
def test_the_model_learns_to_write_them_and_its_exports_agree(place, kind, tied, rows):
    sizes = {"vocab_size": rows, "tie_word_embeddings": tied, "pad_token_id": None}
    place.model, output = save_tiny_model(place.folder / "base", kind, **sizes), place.folder / "out"
    place.train(stop_after=2, **options_of(place))
    plan = place.train(resume=True, **options_of(place)).plan
    assert plan["trained_token_rows"] == plan["added_tokens"] == list(TOKENS)
    assert plan["resized_vocabulary"] == (259 if rows < 259 else None)
    assert ("our own backward pass" in plan["path_reason"]) == (kind == "llama")

    expected = next_logits(run_printed_code(place, plan)["model"].float(), output)
    assert expected.argmax() == 258
    whole = AutoModelForCausalLM.from_pretrained(merged(place, place.model, output))
    torch.testing.assert_close(next_logits(whole, output), expected, atol=1e-4, rtol=0)
    if kind == "llama":
        exporter, file = exporter_of(place.model, output), str(place.folder / "tuned.gguf")
        exporter.write_gguf(file, "f32", "tuned")
        assert exporter.compare_gguf(file)["deviation"] < 1e-3


def test_full_fine_tuning_and_later_stages_keep_them(place):
    place.train("first", **options_of(place))
    stage = options_of(place, from_adapter=str(place.folder / "first"), add_tokens=(), max_steps=2)
    assert place.train("second", **stage).plan["resized_vocabulary"] == 259
    assert place.losses("second")[0] < place.losses("first")[-1]
    stage |= {"method": "full", "add_tokens": ("<third>",), "learning_rate": 1e-4}
    place.train(stop_after=1, **stage)
    place.train(resume=True, **stage)
    logits = next_logits(AutoModelForCausalLM.from_pretrained(place.folder / "out"), place.folder / "out")
    assert (len(logits), logits.argmax()) == (260, 258)


def test_a_new_token_starts_at_the_mean_of_its_pieces_and_a_known_one_stays(place):
    folder = save_tiny_model(place.folder / "base", tie_word_embeddings=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    before = [layer.weight.clone() for layer in (model.get_input_embeddings(), model.lm_head)]
    pieces = tokenizer.convert_tokens_to_ids(list("<q>"))
    added_tokens.initialize(model, added_tokens.add_to_tokenizer(tokenizer, ["</s>", "<q>"]))
    for layer, table in zip((model.get_input_embeddings(), model.lm_head), before, strict=True):
        torch.testing.assert_close(layer.weight, torch.cat([table, table[pieces].mean(0, keepdim=True)]))
    with pytest.raises(Failure, match="`é` cannot be added"):
        added_tokens.add_to_tokenizer(tokenizer, ["é"])


@pytest.mark.parametrize(
    ("name", "words"), [("gemma4_text", "per-layer embedding"), ("phi", "bias of its head")]
)
def test_a_model_that_cannot_grow_is_refused_by_name(name, words):
    with pytest.raises(Failure, match=words):
        added_tokens.require_growable(meta_model(config_of(name)), name)
