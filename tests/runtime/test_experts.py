"""What test_families.py does not cover of mixtures of experts: 4-bit weights, and how they are loaded."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.runtime.architectures import save_architecture
from tests.runtime.jobs import sums
from tests.runtime.test_model_kinds import edit_config, quantize_checkpoint, to_mxfp4
from tests.runtime.tiny import (
    BATCH,
    FP32,
    assert_matches_transformers,
    gradients,
    lean_plan,
    model_of,
    network_of,
    transformers_loss,
    worst_error,
)
from trainready_runtime.backends.offload import OffloadedTensors
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.blocks import experts
from trainready_runtime.models.blocks.cost import Sizing
from trainready_runtime.models.loading import load_model
from trainready_runtime.models.lora import WEIGHTS, add_adapters, trained_parameters
from trainready_runtime.ops.attention import Attention

ON_CPU = replace(FP32, device=torch.device("cpu"), fused_attention=False)
SIZING = Sizing(itemsize=4, rank=4, four_bit=False, longest=64, attention=Attention())
FULL, LORA = Settings(method="full"), Settings(rank=4, alpha=6)


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    for name in ("PIECE_WEIGHTS", "_REFERENCE_PIECE_WEIGHTS"):
        monkeypatch.setattr(experts, name, 25_000)


def assert_engine_computes(model, trusted, **options):
    """The engine on `model` must give the loss and the gradients that transformers gives on `trusted`."""
    backend, parameters = network_of("engine", model, plan=lean_plan(model), **options)
    actual, expected = backend.losses(BATCH), transformers_loss(trusted)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(trusted))) < 1e-3
    return [part for part in backend.spec.parts if isinstance(part, experts.Experts)]


def assert_weight_bytes_are_planned(parts, *, four_bit):
    sizing = replace(SIZING, four_bit=four_bit)
    for part in parts:
        assert sum(tensor.nbytes for tensor in part.frozen_tensors()) == part.cost(sizing).weight_bytes


def with_adapters(model):
    model = add_adapters(model, LORA)
    for parameter in trained_parameters(model).values():
        torch.nn.init.normal_(parameter, std=0.15)
    return model


@pytest.mark.parametrize("targets", [("q_proj",), ("gate_proj",), ("experts.down_proj",)])
def test_either_stack_of_experts_may_lack_an_adapter(targets):
    assert_matches_transformers("engine", model_of("qwen3_moe", Settings(rank=4, targets=targets)))


def test_without_adapters_it_computes_the_base_model():
    model = model_of("qwen3_5_moe_text")
    backend, _ = network_of("engine", model)
    with torch.no_grad(), model.disable_adapter():
        assert backend.losses(BATCH, adapters=False).item() == pytest.approx(
            transformers_loss(model).item(), rel=1e-5
        )


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_qlora_computes_with_experts_rounded_to_nf4(name):
    functional = pytest.importorskip("bitsandbytes.functional")
    model = model_of(name)
    rounded = copy.deepcopy(model)
    for label, parameter in rounded.named_parameters():
        if label.endswith(("_proj.base_layer.weight", "_proj")):
            weight = parameter.data.mT if name == "gpt_oss" and parameter.ndim == 3 else parameter.data
            packed = functional.quantize_4bit(weight.reshape(-1, 64), quant_type="nf4")
            weight.copy_(functional.dequantize_4bit(*packed).view(weight.shape))
    assert_weight_bytes_are_planned(assert_engine_computes(model, rounded, quantize=True), four_bit=True)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_a_block_saves_about_what_it_declares(name):
    backend, _ = network_of("engine", model_of(name))
    block, hidden = backend.spec.blocks[1], torch.randn(50, 64, device=FP32.device)
    out, saved = block.forward(hidden, backend.context(None, hidden[:, 0], {}), save=True)
    weights = [tensor for part in block.parts for tensor in part.device_tensors()]
    activations = OffloadedTensors(saved[0].tensors, backend.stack.activation_streams, but=[out, *weights])
    cost = block.cost(SIZING)
    assert 0.95 * cost.saved_bytes <= activations.bytes / 50 <= cost.saved_bytes + cost.resident_bytes


def load_lazily(folder):
    """Returns the model as the engine gets it, after checking that its experts take no memory."""
    model = load_model(folder, FP32, as_stored=True, lazy_experts=True)
    stacked = [each for name, each in model.named_parameters() if name.endswith("_proj")]
    assert stacked and all(each.untyped_storage().nbytes() <= 4 for each in stacked)
    return model


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe_text"])
def test_separately_stored_experts_go_from_their_files_to_the_engine(name, tmp_path):
    model = model_of(name, FULL)
    model.generation_config.eos_token_id = [2, 9]
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    lazy = load_lazily(tmp_path)
    assert lazy.generation_config.eos_token_id == [2, 9]
    parts = assert_engine_computes(with_adapters(lazy), with_adapters(model))
    assert_weight_bytes_are_planned(parts, four_bit=False)


def test_an_expert_that_the_files_lack_is_named(tmp_path):
    model_of("qwen3_moe", FULL).save_pretrained(tmp_path)
    weights = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    del weights["model.layers.1.mlp.experts.3.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lack the weight `model.layers.1.mlp.experts.3.up_proj.weight`"):
        load_lazily(tmp_path)


def test_mxfp4_stays_packed_and_computes_as_transformers_unpacks_it(tmp_path):
    model_of("gpt_oss", FULL).save_pretrained(tmp_path)
    quantize_checkpoint(tmp_path, to_mxfp4)
    lazy = load_lazily(tmp_path)
    parts = assert_engine_computes(with_adapters(lazy), with_adapters(load_model(tmp_path, ON_CPU)))
    assert_weight_bytes_are_planned(parts, four_bit=False)
    assert {tensor.dtype for part in parts for tensor in part.frozen_tensors()} == {torch.uint8}


def test_experts_of_another_size_than_configured_are_refused(tmp_path):
    model_of("qwen3_moe", FULL).save_pretrained(tmp_path)
    edit_config(tmp_path, moe_intermediate_size=32)
    with pytest.raises(RuntimeError, match="mismatch"):
        load_lazily(tmp_path)


def test_a_checkpoint_in_4_bits_gets_its_experts_quantised_too():
    pytest.importorskip("bitsandbytes")
    model = model_of("qwen3_moe")
    model.config.quantization_config = {"load_in_4bit": True}
    parts = [part for part in network_of("engine", model)[0].spec.parts if isinstance(part, experts.Experts)]
    assert_weight_bytes_are_planned(parts, four_bit=True)


@pytest.mark.slow
def test_dpo_learns_with_experts_in_nf4(place):
    place.model = save_architecture(place.folder / "model", "qwen3.5-moe")
    pairs = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in sums(8)]
    plan = place.train(method="dpo", data=place.data(pairs), four_bit=True, max_steps=3).plan
    assert plan["quantized_parameters"] > 4 * 4 * 3 * 32 * 64  # the experts alone
    assert place.losses()[0] == pytest.approx(math.log(2), abs=1e-4) and place.losses()[-1] < math.log(2)


@pytest.mark.slow
def test_grpo_trains_the_experts_of_an_mxfp4_checkpoint(place):
    place.model = save_architecture(place.folder / "model", "gpt-oss")
    quantize_checkpoint(place.model, to_mxfp4)
    reward = place.folder / "reward.py"
    reward.write_text(
        "def first(completions, **columns):\n    return [n % 2 for n in range(len(completions))]\n"
    )
    run = place.train(method="grpo", reward=(str(reward),), max_new_tokens=4, generations=2, max_steps=2)
    assert run.plan["path"] == "fast"
    stored = load_file(place.folder / "out" / WEIGHTS)
    assert [bool(each.any()) for name, each in stored.items() if "experts" in name and "lora_B" in name] == [
        True
    ] * 4
