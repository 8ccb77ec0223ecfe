"""Checkpoints that transformers converts as it loads: experts stored one by one, MXFP4 and FP8."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.export.parts import edit_json, logits, save_adapter, save_model
from tests.runtime.tiny import config_of
from trainready_runtime.export import streaming
from trainready_runtime.models.checkpoint import Checkpoint
from trainready_runtime.models.loading import load_config, meta_model
from trainready_runtime.models.weights import in_memory, read_model

EXPERTS = {"num_local_experts": 12, "num_experts_per_tok": 2}  # more than 10, so their order is not textual
ON_EXPERTS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    "alpha_pattern": {"down_proj": 2},
}


def edit_weights(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def as_mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, blocks, dtype=torch.uint8)


def as_fp8(grid):
    def edit(tensors):
        for name in [name for name in tensors if re.search(r"(_proj|w\d)\.weight$", name)]:
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = 0.005 + 0.01 * torch.rand(grid)
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)

    return edit


def unpacked_by_transformers(folder):
    config = load_config(folder)
    config.quantization_config["dequantize"] = True
    return AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.bfloat16).float()


def test_experts_that_are_stored_apart_are_merged_into_their_own_shards(exported, tmp_path):
    base = save_model(tmp_path / "base", "mixtral", shard="500KB", **EXPERTS)
    tuned = save_adapter(tmp_path / "tuned", base, **ON_EXPERTS)
    result = exported(tuned, "merged")
    assert result.warnings == []
    torch.testing.assert_close(logits(result.output), logits(base, tuned), atol=1e-4, rtol=0)
    before, after = (
        json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"]
        for folder in (base, result.output)
    )
    assert "model.layers.1.block_sparse_moe.experts.11.w3.weight" in after
    assert after == before


def test_the_reference_holds_no_experts_between_layers(tmp_path):
    base = save_model(tmp_path / "base", "mixtral", **EXPERTS)
    meta = meta_model(load_config(base))
    checkpoint = Checkpoint(read_model(base), meta)
    model = streaming.load_with_placeholders(meta, checkpoint, base)
    streaming.stream(model, streaming.sources_in(model, checkpoint.weights))
    with torch.no_grad():
        torch.testing.assert_close(model(input_ids=torch.arange(5, 25)[None]).logits, logits(base))
    experts = [each for name, each in model.named_parameters() if ".experts." in name]
    assert [each.untyped_storage().nbytes() for each in experts] == [4] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "edit", "quantization"),
    [
        ("gpt_oss", EXPERTS, as_mxfp4, {"quant_method": "mxfp4"}),
        ("llama", {}, as_fp8(()), {"quant_method": "fp8", "weight_block_size": None}),
        ("mixtral", EXPERTS, as_fp8((2, 4)), {"quant_method": "fp8"}),
    ],
    ids=["mxfp4", "fp8 with one scale", "fp8 with blocks"],
)
def test_a_quantised_base_is_unpacked_tensor_by_tensor(
    family, changes, edit, quantization, exported, tmp_path
):
    base = save_model(tmp_path / "base", family, dtype=torch.bfloat16, **changes)
    tuned = save_adapter(tmp_path / "tuned", base, **ON_EXPERTS if changes else {})
    edit_weights(base, edit)
    edit_json(base / "config.json", quantization_config=quantization)

    result = exported(tuned, "merged", "f32")
    assert [f"is stored as {quantization['quant_method']}" in each for each in result.warnings] == [True]
    assert "quantization_config" not in json.loads(Path(result.output, "config.json").read_text())
    with torch.no_grad():
        expected = PeftModel.from_pretrained(unpacked_by_transformers(base), tuned)(
            input_ids=torch.arange(5, 25)[None]
        )
    torch.testing.assert_close(logits(result.output), expected.logits, atol=1e-4, rtol=0)


def test_a_tensor_that_the_model_does_not_use_is_kept_or_named(exported, tmp_path):
    base = save_model(tmp_path / "base")
    edit_weights(base, lambda tensors: tensors.update({"draft.weight": torch.ones(2)}))
    assert "draft.weight" in load_file(f"{exported(base, 'merged').output}/model.safetensors")
    assert ["such as `draft.weight`" in each for each in exported(base, "gguf").warnings] == [True]


def test_a_head_that_differs_from_its_tied_embedding_is_kept(exported, tmp_path):
    base = save_model(tmp_path / "base")
    edit_json(base / "config.json", tie_word_embeddings=True)
    assert exported(base, "gguf", "f32").check.deviation < 0.01


def test_a_tower_is_not_mistaken_for_the_language_model():
    stored = {
        "language_model.model.layers.0.self_attn.q_proj.weight": in_memory(torch.zeros(1)),
        "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj.weight": in_memory(torch.zeros(1)),
        "language_model.model.layers.11.self_attn.q_proj.weight": in_memory(torch.zeros(1)),
    }
    text, tower, beyond_the_last_layer = stored
    checkpoint = Checkpoint(stored, meta_model(config_of("gemma3")))
    assert checkpoint.stored_names["model.language_model.layers.0.self_attn.q_proj.weight"] == text
    assert list(checkpoint.stored_names.values()) == [text, tower]
    assert checkpoint.unknown == [beyond_the_last_layer]
