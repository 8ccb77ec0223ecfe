"""Against the real llama.cpp. The product's own check is the measure, and the last tests try it."""

from dataclasses import replace

import pytest
from gguf import GGUFReader
from tokenizers import AddedToken

from tests.export.parts import edit_json, listing, save_adapter, save_model, save_tuned, tokenizer_of
from tests.runtime.tiny import config_of
from tests.support.llama import real_llama
from trainready.core.errors import BadInput, TrainreadyError
from trainready.export import parity
from trainready.llamacpp import provide
from trainready.llamacpp.server import running
from trainready_runtime.export import adapters, gguf_mapping, vocabulary
from trainready_runtime.export.parity_prompts import TRICKY_TEXTS
from trainready_runtime.export.steps import Exporter
from trainready_runtime.models.gguf import GgufMapping

pytestmark = pytest.mark.slow

SLIDING = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
SHORT = {"original_max_position_embeddings": 32, "rope_theta": 500.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SHORT
GEMMA3 = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
MINISTRAL3 = SHORT | {
    "rope_type": "yarn",
    "factor": 8.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "Llama 2": ("llama", ("llama 2", "chatml"), {}),
    "Llama 3": ("llama", ("llama-bpe", "llama3"), {"rope_parameters": LLAMA3}),
    "SmolLM 2": ("llama with biases", ("smollm", "chatml"), {}),
    "Mistral": ("mistral", ("first", "mistral"), {"sliding_window": None}),
    "Mistral Nemo": ("mistral", ("tekken", "mistral"), {"sliding_window": 64}),
    "Qwen 2": ("qwen2", ("qwen2", "qwen2"), SLIDING | {"sliding_window": 64, "hidden_size": 128}),
    "Qwen 3": (
        "qwen3",
        ("qwen2", "chatml"),
        {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SHORT},
    ),
    "Gemma": ("gemma", ("gemma, normalised", "gemma"), {"hidden_act": "gelu_pytorch_tanh"}),
    "Gemma 2": ("gemma2", ("gemma", "gemma"), {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 3.0}),
    "Gemma 3 text": ("gemma3_text", ("gemma", "gemma"), SLIDING | {"rope_parameters": GEMMA3}),
    "Gemma 3": ("gemma3", ("gemma", "gemma"), SLIDING),
    "SmolLM 3": (
        "smollm3",
        ("smaug-bpe", "chatml"),
        {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
    ),
    "Qwen3.5": ("qwen3_5", ("qwen35", "chatml"), {"num_hidden_layers": 3, "linear_value_head_dim": 32}),
    "Gemma 4": ("gemma4_unified_text", ("gemma", "gemma"), {"num_hidden_layers": 3}),
    "Qwen3-VL": ("qwen3_vl", ("qwen2", "chatml"), {"rope_parameters": {"rope_theta": 100.0}}),
    "Ministral 3": ("ministral3", ("tekken", "mistral"), {"rope_parameters": MINISTRAL3}),
    "Phi-4-mini": ("phi3", ("gpt-4o", "chatml"), {"hidden_size": 128, "sliding_window": None}),
    # Every prompt is longer than its original context, so both programs take the long factors.
    "Phi-3 128k": (
        "phi3 with longrope",
        ("first", "chatml"),
        {"head_dim": 16, "original_max_position_embeddings": 4},
    ),
}
# llama.cpp's own: it has no window for these, and its Tekken and o200k end a word at a combining mark.
LIMITS = {
    "Qwen 2": ["context is set to the 64"],
    "Mistral Nemo": ["context is set to the 64", "splits 2 of 11"],
    "Ministral 3": ["splits 2 of 11"],
    "Phi-4-mini": ["splits 2 of 11"],
}
# These are saved here without an image processor.
LIMITS |= dict.fromkeys(["Gemma 3", "Qwen3.5", "Qwen3-VL"], ("has no projector for images",))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), tokenizer=("qwen2",))


@pytest.fixture(scope="module")
def adapter(tmp_path_factory, base):
    options = {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 1}}
    return save_adapter(tmp_path_factory.mktemp("adapter") / "tuned", base, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_llama_cpp_computes_each_family_as_transformers_does(name, exported, tmp_path):
    family, tokenizer, changes = FAMILIES[name]
    model = save_model(tmp_path / "base", family, tokenizer, **changes)
    targets = r"(?!.*vis(ion|ual)).*_proj"
    result = exported(save_adapter(tmp_path / "tuned", model, target_modules=targets), "gguf", "f32")
    assert result.check.loaded_by == "llama.cpp"
    assert result.check.deviation < 0.01
    assert result.check.same_tokens >= result.check.positions - 1 == 63
    assert len(result.warnings) == len(LIMITS.get(name, ())), result.warnings
    assert all(map(str.__contains__, result.warnings, LIMITS.get(name, ())))


def test_gemmas_spaces_come_back_as_spaces(exported, tmp_path):
    result = exported(save_model(tmp_path / "base", "gemma", ("gemma", "gemma")), "gguf", "f16")
    tokens = tokenizer_of("gemma").encode(TRICKY_TEXTS[2], add_special_tokens=False)
    with running(real_llama(), ["--model", result.output]) as server:
        assert server.client.post("/detokenize", json={"tokens": tokens}).json()["content"] == TRICKY_TEXTS[2]


@pytest.mark.parametrize(("given", "kind"), [(None, "Q8_0"), ("BF16", "BF16"), (" Q5_K-M", "Q5_1")])
def test_types(given, kind, exported, adapter, tmp_path):
    """Rows this short have no room for a K block, so llama-quantize takes the next type."""
    result = exported(adapter, "gguf", given)
    stored = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(result.output).tensors}
    assert (stored["blk.0.attn_q.weight"], stored["output_norm.weight"]) == (kind, "F32")
    assert listing(tmp_path) == [f"tuned-{result.type}.Modelfile", f"tuned-{result.type}.gguf"]


def test_a_type_that_this_llama_cpp_lacks_is_refused_with_those_it_has(exported, adapter):
    with pytest.raises(BadInput, match="has no type 'q7_k'") as caught:
        exported(adapter, "gguf", "q7_k")
    assert "q4_k_m" in caught.value.hint


def test_the_adapter_alone(exported, base, tmp_path):
    targets = ["q_proj", "k_proj", "down_proj", "embed_tokens", "lm_head"]
    tuned = save_adapter(tmp_path / "tuned", base, target_modules=targets, rank_pattern={"k_proj": 2})
    result = exported(tuned, "gguf-adapter", output="a, b/lora.GGUF")
    assert listing(tmp_path / "a, b") == [".lora.GGUF.trainready-export.json", "lora.GGUF"]
    assert len(GGUFReader(result.output).tensors) == 2 * (2 * 3 + 2)
    assert (result.check.loaded_by, result.warnings) == ("llama.cpp", [])


@pytest.mark.parametrize("name", ["qwen3_5_moe", "granitemoe", "gpt_oss", "gemma4 with experts"])
def test_the_adapter_alone_follows_the_layout_of_its_family(name, exported, tmp_path, monkeypatch):
    """The base model is written in f32, since q8_0 makes a random router choose other experts."""
    write = Exporter.write_gguf
    monkeypatch.setattr(Exporter, "write_gguf", lambda self, **given: write(self, **given | {"kind": "f32"}))
    check = exported(save_tuned(tmp_path, name), "gguf-adapter").check
    assert check.loaded_by == "llama.cpp"
    assert check.deviation < 0.01


@pytest.mark.parametrize(
    ("changes", "names", "reason"),
    [
        ({}, [], "keys and values of different sizes"),
        ({"layer_types": ["full_attention", "linear_attention", "full_attention"]}, [], "not evenly spaced"),
        ({"linear_value_head_dim": 32}, ["model.layers.0.mlp.new.weight"], "`model.layers.0.mlp.new.weight`"),
    ],
)
def test_what_a_mapping_cannot_describe_goes_to_the_converter(changes, names, reason):
    assert reason in gguf_mapping.why_needs_converter(config_of("qwen3_5_text", **changes), names)


def test_the_name_does_not_change_how_llama_cpp_tokenizes(exported, tmp_path):
    assert exported(save_model(tmp_path / "like-phi3")).warnings == []

    phi3 = save_model(tmp_path / "plain", tokenizer=("first", "chatml"))
    tokenizer = tokenizer_of("first")
    stripping = [AddedToken(text, rstrip=True, special=True) for text in ("</s>", "<|user|>")]
    tokenizer.add_tokens(["<s>", "<|endoftext|>", *stripping], special_tokens=True)
    tokenizer.save_pretrained(phi3)
    text = "<|user|>\nThe"
    with running(real_llama(), ["--model", exported(phi3).output]) as server:
        tokens = server.client.post("/tokenize", json={"content": text}).json()["tokens"]
    assert tokens == tokenizer.encode(text, add_special_tokens=False)


def test_what_a_gguf_adapter_cannot_hold_is_refused(exported, base, tmp_path):
    with pytest.raises(BadInput, match=r"changes `lm_head\.weight`"):
        exported(save_adapter(tmp_path / "tuned", base, modules_to_save=["lm_head"]), "gguf-adapter")


def test_every_end_token_ends_an_answer_or_is_named(exported, tmp_path):
    model = save_model(tmp_path / "model")
    edit_json(model / "generation_config.json", eos_token_id=[70, 71])
    result = exported(model)  # with the tokenizer's and the template's, four; GGUF has three places
    last = tokenizer_of().decode([71])
    assert [f"stop at the end token `{last}`" in warning for warning in result.warnings] == [True]
    modelfile = (tmp_path / "model-q8_0.Modelfile").read_text()
    assert modelfile.startswith('FROM "./model-q8_0.gguf"\nTEMPLATE """')
    assert '{{ "<|e|>\\n<|s|>assistant\\n" }}{{ .Content }}' in modelfile
    assert modelfile.count("PARAMETER stop") == 4


def test_a_template_that_thinks_only_on_request_is_checked_as_it_is_served(exported, tmp_path):
    assert exported(save_model(tmp_path / "model", tokenizer=("gpt-2", "thinks on request"))).warnings == []


def test_a_template_that_llama_cpp_cannot_read_is_named(exported, tmp_path):
    result = exported(save_model(tmp_path / "model", tokenizer=("gpt-2", "unreadable")))
    assert ["cannot read the model's chat template" in warning for warning in result.warnings] == [True]


@pytest.mark.parametrize("family", ["llama with biases", "gemma3_text"])
def test_without_llama_cpp_the_file_is_read_back(family, exported, tmp_path, monkeypatch):
    monkeypatch.setattr(provide, "local_llama", lambda *_: None)
    model = save_model(tmp_path / "base", family, **SLIDING if "gemma" in family else {})
    tuned = save_adapter(tmp_path / "tuned", model, modules_to_save=["lm_head"])
    result = exported(tuned)
    assert result.check.loaded_by == "gguf"
    assert "llama.cpp has not loaded this file" in result.warnings[0]
    monkeypatch.setattr(adapters.Pair, "added_to", lambda _, weight: 2 * weight.load())
    with pytest.raises(TrainreadyError, match="does not answer like"):
        exported(tuned, overwrite=True)


def unpermuted(monkeypatch):
    monkeypatch.setattr(GgufMapping, "transforms", lambda *_: [])


def adapter_left_out(monkeypatch):
    monkeypatch.setattr(adapters, "merge", lambda weights, *_: weights)


def adapter_halved(monkeypatch):
    added_to = adapters.Pair.added_to
    monkeypatch.setattr(
        adapters.Pair,
        "added_to",
        lambda pair, *a, **k: added_to(replace(pair, scale=pair.scale / 2), *a, **k),
    )


def wrong_splitter(monkeypatch):
    monkeypatch.setattr(vocabulary.Vocabulary, "kind", "gpt-2")


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (unpermuted, "q8_0", "does not answer like the trained model"),
        (unpermuted, "q4_0", "does not answer like the trained model"),
        (adapter_halved, "q8_0", "does not answer like the trained model"),
        (adapter_left_out, "q4_0", "answers like the base model"),
        (wrong_splitter, "q8_0", "test texts otherwise than the model's tokenizer"),
    ],
)
def test_a_broken_conversion_fails_and_leaves_nothing(
    fault, kind, words, exported, adapter, tmp_path, monkeypatch
):
    fault(monkeypatch)
    with pytest.raises(TrainreadyError, match=words):
        exported(adapter, "gguf", kind, "new/folder")
    assert listing(tmp_path) == []


def test_experts_that_q8_0_disturbs_are_checked_in_f16(exported, tmp_path, monkeypatch):
    tuned = save_tuned(tmp_path, "granitemoe", num_experts_per_tok=5)  # all of them, so that f16 is exact
    monkeypatch.setitem(parity.TOLERANCE, "q8_0", 1e-4)
    assert exported(tuned).check.tolerance == parity.QUANTISED_TOLERANCE
    assert listing(tmp_path) == ["base", "tuned", "tuned-q8_0.Modelfile", "tuned-q8_0.gguf"]
    assert exported(tuned, "gguf-adapter").check.tolerance == parity.TOLERANCE["f16"]
    adapter_halved(monkeypatch)
    with pytest.raises(TrainreadyError, match="does not answer like"):
        exported(tuned, overwrite=True)


def test_a_faint_adapter_is_missed_though_the_logits_are_within_tolerance(
    exported, base, tmp_path, monkeypatch
):
    faint = save_adapter(tmp_path / "faint", base, strength=0.0005)
    assert exported(faint, "gguf", "f16").warnings == []
    assert "less than rounding to q8_0 does" in exported(faint, "gguf", "q8_0").warnings[0]
    adapter_left_out(monkeypatch)
    with pytest.raises(TrainreadyError, match="answers like the base model") as caught:
        exported(faint, "gguf", "f16", overwrite=True)
    assert "off by 0.0" in caught.value.details


def test_weights_too_large_for_f16_are_refused(exported, base, tmp_path):
    with pytest.raises(BadInput, match="values that f16 cannot hold"):
        exported(save_adapter(tmp_path / "tuned", base, strength=1000), "gguf", "f16")
