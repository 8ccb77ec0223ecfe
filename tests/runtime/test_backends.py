"""The backends' options against transformers. test_families.py covers each family."""

import copy
from dataclasses import replace

import pytest
import torch

from tests.runtime.cuda_graphs import assert_graphs_change_nothing, graphs  # noqa: F401
from tests.runtime.tiny import (
    BATCH,
    FP32,
    ROWS,
    assert_generates_as_transformers,
    assert_matches_transformers,
    gradients,
    lean_plan,
    model_of,
    network_of,
    transformers_loss,
    worst_error,
)
from tests.support.triton_mode import HAS_TRITON
from trainready_kernels import reference_operations, triton_operations
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.lora import trained_parameters

LEAN = lean_plan(model_of("llama"))  # suits every model here, as all have three layers


def flat(named):
    return {"all": torch.cat([each.flatten() for each in named.values()])}


@pytest.mark.parametrize(
    "settings",
    [Settings(rank=3, targets=("k_proj", "down_proj")), Settings(rank=70, alpha=5, rslora=True)],
    ids=["some targets", "rslora beyond 64 padding columns"],
)
def test_other_adapters(settings):
    assert_matches_transformers("engine", model_of("qwen2", settings))


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3"])
def test_without_fused_attention(name):
    assert_matches_transformers("engine", model_of(name), compute=replace(FP32, fused_attention=False))


def bytes_in_vram(tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages.values())


def test_offloaded_tensors_leave_the_device():
    def after_forward(plan):
        engine, _ = network_of("engine", model_of("llama"), plan=plan)
        batch = BATCH.to(FP32.device)
        context = engine.context(batch, batch.positions, engine.rope_tables(batch.positions))
        with torch.no_grad():
            _, pending = engine.stack.forward(engine.embed(BATCH.tokens), context)
        saved = [tensor for block in pending for each in block.saved for tensor in each.tensors]
        weights = [tensor for part in engine.spec.parts for tensor in part.frozen_tensors()]
        return bytes_in_vram([*saved, *(block.hidden for block in pending)]), bytes_in_vram(weights)

    activations, weights = after_forward(MemoryPlan())
    budget = activations // 3
    few_activations, few_weights = after_forward(
        MemoryPlan(activation_budget=budget, offloaded_layers={0, 1, 2})
    )
    assert 0 < few_activations <= budget
    assert 0 < few_weights < weights / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
def test_bf16_is_as_close_to_fp32_as_pefts_own(name):
    model = model_of(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    peft = copy.deepcopy(model).to(FP32.device)
    for parameter in peft.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    backend, parameters = network_of("engine", model, replace(FP32, dtype=torch.bfloat16))
    exact = flat(gradients(transformers_loss(model), trained_parameters(model)))
    with torch.autocast(FP32.device.type, torch.bfloat16):
        theirs = flat(gradients(transformers_loss(peft), trained_parameters(peft)))
    ours = flat(gradients(backend.losses(BATCH), parameters))
    assert worst_error(ours, exact) < 1.25 * worst_error(theirs, exact)


@pytest.mark.slow
@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@pytest.mark.parametrize(
    ("name", "targets", "plan"),
    [("llama", (), MemoryPlan()), ("gemma2", (), LEAN), ("qwen3", ("v_proj", "up_proj"), MemoryPlan())],
)
def test_fused_lora_kernels_give_the_same_gradients(name, targets, plan, monkeypatch):
    from trainready_kernels import fused_adapters

    if FP32.device.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(fused_adapters, "_STRIP_COLUMNS", 64)
    monkeypatch.setattr(fused_adapters, "_STRIP_ROWS", 64)
    passes = (reference_operations() if FP32.device.type == "cpu" else triton_operations()).passes
    model, half = (
        model_of(name, Settings(rank=8, alpha=6, targets=targets)),
        replace(FP32, dtype=torch.float16),
    )
    exact = gradients(transformers_loss(model), trained_parameters(model))

    def error(lora_ops):
        model.zero_grad()
        backend, parameters = network_of("engine", model, half, plan, lora_ops=lora_ops)
        return worst_error(gradients(backend.losses(BATCH), parameters), exact)

    assert error(fused_adapters.FusedLoraOps(passes)) < 1.5 * error(None) < 0.1


@pytest.mark.parametrize("plan", [MemoryPlan(), LEAN], ids=["resident", "streamed"])
def test_four_bits_are_bitsandbytes_own(plan):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = model_of("qwen2")
    backend, parameters = network_of("engine", model, plan=plan, quantize=True)
    for name, weight in model.named_parameters():
        if name.endswith("base_layer.weight"):
            blocks = weight.data.to(FP32.device).view(-1, 64)  # its CPU kernel misreads shorter rows
            weight.data = dequantize_4bit(*quantize_4bit(blocks, quant_type="nf4")).cpu().view_as(weight)
    expected = gradients(transformers_loss(model), trained_parameters(model))
    assert worst_error(gradients(backend.losses(BATCH), parameters), expected) < 1e-3


@pytest.mark.parametrize("backend_name", ["engine", "patched", "generic"])
def test_each_tokens_loss_at_a_temperature_and_without_the_adapters(backend_name):
    model = model_of("gemma2")
    backend, _ = network_of(backend_name, model)
    with torch.no_grad(), model.disable_adapter():
        tokens = torch.from_numpy(ROWS[0].examples[0].tokens)
        logits = model(input_ids=tokens[None]).logits[0, :-1] / 0.7
        actual = backend.losses(BATCH, per_token=True, adapters=False, temperature=0.7)
    expected = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
    torch.testing.assert_close(actual[: len(expected)].cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend_name", ["patched", "generic"])
def test_transformers_backends_generate_its_greedy_completions(backend_name):
    assert_generates_as_transformers(backend_name, model_of("llama"))


def test_samples_follow_the_models_probabilities():
    model = model_of("llama")
    sampled = network_of("engine", model)[0].generate([[5, 9]] * 4000, Sampling(1, 0.8, (2,)))
    probabilities = (model(input_ids=torch.tensor([[5, 9]])).logits[0, -1] / 0.8).softmax(0)
    assert (torch.tensor(sampled).flatten().bincount(minlength=64) / 4000 - probabilities).abs().max() < 0.025


@pytest.mark.parametrize("plan", [MemoryPlan(), LEAN], ids=["resident", "streamed"])
def test_fp8_is_near_and_follows_the_adapters(plan):
    model = model_of("llama with biases")
    for name, parameter in model.named_parameters():
        parameter.data /= 1 if "norm" in name else 3  # as tame as a trained model
    backend, parameters = network_of("engine", model, replace(FP32, dtype=torch.bfloat16), plan)
    with torch.no_grad():
        backend.stack.quantize_fp8()
        for parameter in (*parameters.values(), *trained_parameters(model).values()):
            parameter.mul_(2)
    backend.updated()
    actual, expected = backend.losses(BATCH), transformers_loss(model)
    assert actual.item() == pytest.approx(expected.item(), rel=0.01)
    ours, exact = gradients(actual, parameters), gradients(expected, trained_parameters(model))
    # A gradient passes through up to 24 matmuls, each off by 0.037 in a direction of its own.
    assert 0.02 < worst_error(flat(ours), flat(exact)) < 0.037 * 24**0.5


@pytest.mark.slow
@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("plan", [MemoryPlan(), LEAN], ids=["resident", "streamed"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_cuda_graphs_follow_new_tokens_new_adapters_and_other_shapes(name, plan, quantize):
    assert_graphs_change_nothing(model_of(name), plan, quantize=quantize)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "llama with biases", "gemma2"], ids=["untied", "tied", "capped"])
def test_token_rows_train_in_the_engine(name):
    # 0 pads, 1 is only read, 3 and 7 are read and written, 54 is only written, and 60 never occurs.
    model = model_of(name, token_rows=(0, 1, 3, 7, 54, 60))
    assert any("trainable_tokens" in each for each in trained_parameters(model))
    assert_matches_transformers("engine", model)
    assert_matches_transformers("engine", model, plan=LEAN)
    assert_generates_as_transformers("engine", model)
    engine, _ = network_of("engine", model)
    with torch.no_grad(), model.disable_adapter():
        engine.losses(BATCH)
        assert engine.losses(BATCH, adapters=False).item() == pytest.approx(transformers_loss(model).item())


def test_in_bf16_token_rows_are_as_close_to_fp32_as_under_autograd():
    model = model_of("llama", token_rows=(3, 7, 60))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()

    def of_rows(named):
        return flat({name: grad for name, grad in named.items() if "trainable_tokens" in name})

    def error(backend_name):
        backend, parameters = network_of(backend_name, model, replace(FP32, dtype=torch.bfloat16))
        return worst_error(of_rows(gradients(backend.losses(BATCH), parameters)), exact)

    reference = copy.deepcopy(model)
    exact = of_rows(gradients(transformers_loss(reference), trained_parameters(reference)))
    assert error("engine") < 1.5 * error("patched")
