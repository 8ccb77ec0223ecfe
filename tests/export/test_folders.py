"""Merged models and adapters, against PEFT's own forward pass."""

import json
import weakref
from pathlib import Path

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
    GPT2Config,
    GPT2Model,
)

from tests.export.parts import VOCABULARY, edit_json, listing, logits, save_adapter, save_model, tokenizer_of
from tests.runtime.image_models import save_image_model
from tests.support.four_bit import save_packed_and_rounded
from trainready.core.errors import BadInput
from trainready.export.parity import Deviates
from trainready.llamacpp import provide
from trainready_runtime.export import adapters, folders

ADAPTERS = {
    "rsLoRA and patterns": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 8},
        "alpha_pattern": {"1.mlp.up_proj": 1},
    },
    "on a tied embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "on a tied head": {"target_modules": ["lm_head"]},
    "modules_to_save": {"modules_to_save": ["embed_tokens", "norm"]},
    "biases": {"bias": "all"},
    "new tokens": {"tokens": VOCABULARY + 32, "modules_to_save": ["embed_tokens", "lm_head"]},
    "DoRA": {"use_dora": True},
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, of tied weights


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), "llama with biases", shard="200KB")


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merged_model_computes_what_peft_does(name, exported, base, tmp_path):
    tuned = save_adapter(tmp_path / "tuned", base, **ADAPTERS[name])
    result = exported(tuned, "merged")
    expected = logits(base, tuned, ADAPTERS[name].get("tokens"))
    torch.testing.assert_close(logits(result.output), expected, atol=1e-4, rtol=0)
    assert ["held in memory" in warning for warning in result.warnings] == [True] * (name == "DoRA")


@pytest.mark.parametrize(("kind", "hint"), [("bf16", "`--format adapter` rounds nothing"), ("f32", "report")])
def test_a_wrong_merge_is_not_told_to_merge(kind, hint, exported, base, tmp_path, monkeypatch):
    tuned = save_adapter(tmp_path / "tuned", base)
    monkeypatch.setattr(adapters.Pair, "added_to", lambda _, weight: 2 * weight.load())
    with pytest.raises(Deviates) as caught:
        exported(tuned, "merged", kind=kind)
    assert hint in caught.value.hint and "merged" not in caught.value.hint


def test_gpt2s_transposed_matrices_under_other_names(exported, tmp_path):
    GPT2Model(GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=2)).save_pretrained(
        tmp_path / "base"
    )
    tokenizer_of().save_pretrained(tmp_path / "base")
    assert "h.0.attn.c_proj.weight" in load_file(tmp_path / "base/model.safetensors")
    tuned = save_adapter(tmp_path / "tuned", tmp_path / "base")
    result = exported(tuned, "merged")
    assert result.warnings == []
    torch.testing.assert_close(logits(result.output), logits(tmp_path / "base", tuned), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["LoRA", "DoRA"])
def test_an_adapter_of_the_text_class_is_merged_into_the_multimodal_model(options, exported, tmp_path):
    base = save_model(tmp_path / "base", "qwen3_5", num_hidden_layers=3)
    tuned = save_adapter(tmp_path / "tuned", base, text_only=True, **options)
    output = exported(tuned, "merged").output
    assert load_file(f"{output}/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    torch.testing.assert_close(logits(output), logits(base, tuned), atol=1e-3, rtol=0)


def test_memory_holds_one_shard(exported, base, tmp_path, monkeypatch):
    saved, save_file = [], folders.save_file

    def watched(tensors, *arguments, **options):
        assert not any(each() is not None for each in saved)
        saved.extend(map(weakref.ref, tensors.values()))
        save_file(tensors, *arguments, **options)

    monkeypatch.setattr(folders, "save_file", watched)
    output = Path(exported(save_adapter(tmp_path / "tuned", base), "merged").output)
    shards = [path.name for path in sorted(output.glob("*.safetensors"))]
    assert len(shards) > 2
    assert shards == [path.name for path in sorted(base.glob("*.safetensors"))]
    assert len({path.stat().st_mode for path in output.iterdir()}) == 1


@pytest.mark.slow
def test_an_adapter_too_faint_for_bf16_is_merged_in_f32(exported, tmp_path):
    base = save_model(tmp_path / "base", dtype=torch.bfloat16)
    assert exported(save_adapter(tmp_path / "strong", base), "merged").type is None
    assert {each.dtype for each in load_file("strong-merged/model.safetensors").values()} == {torch.bfloat16}
    result = exported(save_adapter(tmp_path / "faint", base, strength=1e-4), "merged")
    assert (result.type, "too small for 16 bits" in result.warnings[0]) == ("f32", True)
    assert AutoModelForCausalLM.from_pretrained(result.output).dtype == torch.float32


@pytest.mark.slow
def test_a_base_in_four_bits_is_unpacked_or_replaced(exported, tmp_path, monkeypatch):
    base, packed = save_model(tmp_path / "base", dtype=torch.bfloat16), tmp_path / "packed"
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, device_map="cpu").save_pretrained(
        packed
    )
    tokenizer_of().save_pretrained(packed)
    tuned = save_adapter(tmp_path / "tuned", base)
    edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(packed))

    result = exported(tuned, "merged")
    assert "is stored in 4 bits" in result.warnings[0]
    assert "quantization_config" not in json.loads(Path(result.output, "config.json").read_text())
    original = exported(tuned, "merged", "f32", "original", base=str(base))
    torch.testing.assert_close(logits(original.output), logits(base, tuned), atol=1e-4, rtol=0)
    assert 0.01 < (logits(result.output) - logits(base, tuned)).std() < 0.5
    monkeypatch.setattr(provide, "local_llama", lambda *_: None)
    assert exported(tuned).check.loaded_by == "gguf"


@pytest.mark.slow
@pytest.mark.parametrize("use_dora", [False, True], ids=["streamed", "in memory"])
def test_unaligned_four_bit_layers_merge_at_their_stored_values(exported, tmp_path, use_dora):
    packed, rounded = save_packed_and_rounded(save_model(tmp_path / "base", intermediate_size=96), tmp_path)
    tuned = save_adapter(tmp_path / "tuned", rounded, use_dora=use_dora)
    edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(packed))
    merged = exported(tuned, "merged", "f32").output
    torch.testing.assert_close(logits(merged), logits(rounded, tuned), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("text_only", [False, True], ids=["whole model", "text model"])
@pytest.mark.parametrize("use_dora", [False, True], ids=["streamed", "in memory"])
def test_a_four_bit_tower_is_exported_at_its_stored_values(exported, tmp_path, use_dora, text_only):
    packed, rounded = save_packed_and_rounded(save_image_model(tmp_path / "base", "qwen3_5"), tmp_path)
    options = {"use_dora": use_dora, "text_only": text_only, "target_modules": ["gate_proj"]}
    tuned = save_adapter(tmp_path / "tuned", rounded, **options)
    edit_json(tuned / "adapter_config.json", base_model_name_or_path=str(packed))
    merged = exported(tuned, "merged", "f32").output
    actual, expected = (AutoModelForImageTextToText.from_pretrained(each) for each in (merged, rounded))
    torch.testing.assert_close(actual.model.visual.state_dict(), expected.model.visual.state_dict())


def test_a_model_in_the_old_format(exported, base, tmp_path):
    old = save_model(tmp_path / "old")
    expected = logits(old)
    torch.save(load_file(old / "model.safetensors"), old / "pytorch_model.bin")
    (old / "model.safetensors").unlink()
    torch.testing.assert_close(logits(exported(old, "merged").output), expected)


def test_an_adapter_stands_alone(exported, base, tmp_path):
    output = Path(exported(save_adapter(tmp_path / "tuned", base), "adapter").output)
    assert listing(output) == [
        ".trainready-export.json", "README.md", "adapter_config.json", "adapter_model.safetensors",
        "chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json",
    ]  # fmt: skip
    ends = json.loads((output / "generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained(output).convert_ids_to_tokens(ends) == ["<eos>", "<|e|>"]
    assert str(tmp_path.parent) not in (output / "README.md").read_text()


def test_a_wrong_merge_fails(exported, base, tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "merge", lambda weights, *_: weights)
    with pytest.raises(Exception, match="answers like the base model"):
        exported(save_adapter(tmp_path / "tuned", base), "merged")
    assert listing(tmp_path) == ["tuned"]


@pytest.mark.parametrize("changes", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_of_another_model_is_refused(changes, exported, base, tmp_path):
    tuned = save_adapter(tmp_path / "tuned", base, target_modules=["q_proj"])
    with pytest.raises(BadInput, match="the adapter does not fit"):
        exported(tuned, "merged", base=str(save_model(tmp_path / "other", **changes)))


def test_a_cut_file_is_named(exported, base, tmp_path):
    file = save_adapter(tmp_path / "tuned", base) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    for kind in "merged", "adapter", "gguf":
        with pytest.raises(BadInput, match="tuned` cannot be loaded"):
            exported(file.parent, kind)


def test_a_prompt_has_no_weights_to_merge_into(exported, base, tmp_path):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(tmp_path / "tuned")
    with pytest.raises(BadInput, match="cannot be merged"):
        exported(tmp_path / "tuned", "merged")
    assert exported(tmp_path / "tuned", "adapter").check.deviation == 0
