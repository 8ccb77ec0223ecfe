"""Quantised checkpoints, and models that generate no text."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.runtime.architectures import load_named, logits, merged, run_printed_code, save_architecture
from tests.runtime.jobs import save_tiny_model
from tests.runtime.test_memory import planner
from tests.runtime.tiny import FP32
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.hub import find_model
from trainready_runtime.models.loading import load_model


def to_mxfp4(weights):
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(118, 122, blocks, dtype=torch.uint8)
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}


def to_fp8(weights):
    for name in [name for name in weights if "language_model" in name and name.endswith("_proj.weight")]:
        scale = weights[name].float().abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale.bfloat16()
    return {"quant_method": "fp8", "weight_block_size": None}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def quantize_checkpoint(folder, quantize):
    weights = load_file(folder / "model.safetensors")
    edit_config(folder, quantization_config=quantize(weights))
    (folder / "model.safetensors").unlink()  # it is still mapped
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "quantize"), [("gpt-oss", to_mxfp4), ("ministral3", to_fp8)])
def test_a_format_for_inference_trains_as_its_hint_says_and_merges(place, name, quantize):
    place.model = folder = save_architecture(place.folder / "model", name)
    shapes = {key: weight.shape for key, weight in load_named(folder, name).state_dict().items()}
    quantize_checkpoint(folder, quantize)

    with pytest.raises(Failure, match="already quantised") as caught:
        place.train(method="qlora", dropout=0.1, targets=("q_proj",))  # outside the engine
    assert "`--method lora`" in caught.value.hint
    run = place.train(method="lora", max_steps=4)
    assert run.plan["path"] == "fast"
    assert place.losses()[-1] < place.losses()[0]
    unpacked = any("unpacked to 16 bits" in notice["message"] for notice in run.of_kind("notice"))
    assert unpacked == (quantize is to_fp8)
    assert (run.plan["quantized_parameters"] == 0) == unpacked
    whole = load_named(merged(place, folder, place.folder / "out"), name)
    assert {key: weight.shape for key, weight in whole.state_dict().items()} == shapes
    printed = run_printed_code(place, run.plan)["model"].float()
    torch.testing.assert_close(logits(printed), logits(whole), atol=5e-3, rtol=0)


@pytest.mark.slow
def test_qlora_on_an_fp8_checkpoint_is_qlora_on_its_unpacked_weights(place):
    place.model = save_architecture(place.folder / "model", "ministral3")
    quantize_checkpoint(place.model, to_fp8)
    plan = place.train(method="qlora", max_steps=2).plan
    place.model = merged(place, place.model, None)
    unpacked = place.train("unpacked", method="qlora", max_steps=2).plan
    assert plan["quantized_parameters"] == unpacked["quantized_parameters"] > 0
    assert place.losses() == pytest.approx(place.losses("unpacked"), abs=1e-3)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_format_that_cannot_train_offers_no_other_method(place, method):
    place.model = save_architecture(place.folder / "model", "phi3")
    edit_config(place.model, quantization_config={"quant_method": "higgs"})
    with pytest.raises(Failure, match="quantised with higgs") as caught:
        place.train(method=method)
    assert "--method" not in caught.value.hint


@pytest.mark.parametrize("obstacle", [{"stored_quantized": True}, {"has_bitsandbytes": False}])
def test_qlora_is_not_advised_where_it_would_be_refused(obstacle):
    assert "--method qlora" in planner(12, engine=False).refusal().hint
    assert "qlora" not in planner(12, engine=False, **obstacle).refusal().hint


@pytest.mark.parametrize(
    ("asked", "advised"),
    [
        (Settings(parallel="fsdp"), "`--method qlora --parallel ddp`"),
        (Settings(fp8=True), "`--method qlora --no-fp8`"),
        (Settings(method="grpo", vllm=True), "`--four-bit --no-vllm`"),
    ],
)
def test_advice_takes_back_the_options_that_it_conflicts_with(asked, advised):
    assert advised in planner(12, engine=False, asked=asked).refusal().hint


def test_a_resumed_run_is_advised_nothing_that_is_fixed():
    assert "--method" not in replace(planner(12, engine=False), resumed=True).refusal().hint


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "is an encoder"),
        ({"model_type": "xlm-roberta"}, "is an encoder"),
        ({"model_type": "modernbert", "architectures": ["ModernBertForMaskedLM"]}, "is an encoder"),
        ({"model_type": "qwen3", "architectures": ["Qwen3ForSequenceClassification"]}, "a reranker"),
        ({"model_type": "mistral", "architectures": ["MistralModel"]}, "no language-model head"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "is an encoder-decoder"),
    ],
)
def test_a_model_that_generates_no_text_is_refused_as_what_it_is(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Failure, match=f"{words}.*only generative") as caught:
        find_model(str(tmp_path), print)
    assert caught.value.blame == "input"


def test_an_embedding_model_is_refused_though_it_names_a_causal_class(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}')
    assert find_model(str(tmp_path), print)
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling"}]')
    with pytest.raises(Failure, match="is an embedding model") as caught:
        find_model(str(tmp_path), print)
    assert "install --with sentence-transformers" in caught.value.hint
    assert find_model(str(tmp_path), print, already_trained=True)


def test_a_decoder_that_sees_later_tokens_is_refused(place):
    place.model = save_tiny_model(place.folder / "model", "gemma", use_bidirectional_attention=True)
    with pytest.raises(Failure, match="attends to later tokens"):
        place.train()


def test_a_merged_template_with_thinking_off_is_marked_and_renders_the_same(place):
    folder = save_tiny_model(place.folder / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}"
        "assistant:<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}"
    )
    before, after = map(AutoTokenizer.from_pretrained, (folder, merged(place, folder, None)))
    assert "trainready.thinking_is_off" in after.chat_template
    chat = [{"role": "user", "content": "Hello"}]
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)


def test_a_layer_that_bitsandbytes_would_get_wrong_stays_unquantised(tmp_path):
    folder = save_tiny_model(tmp_path / "odd", intermediate_size=96)
    mlp = load_model(folder, FP32, four_bit=True).model.layers[0].mlp
    assert (type(mlp.up_proj).__name__, type(mlp.down_proj).__name__) == ("Linear4bit", "Linear")
