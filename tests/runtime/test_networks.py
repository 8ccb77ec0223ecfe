"""Each way of computing a model, against transformers' own."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from tests.runtime.tiny import (
    FP32,
    MODELS,
    ROWS,
    gradients,
    model_of,
    network_of,
    transformers_loss,
    worst_error,
)
from tests.support.triton_mode import HAS_TRITON
from trainready_kernels import reference_operations, triton_operations
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine import blocks, cuda_graphs, offload
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.families import FAMILIES, why_generic
from trainready_runtime.models.lora import trained_parameters
from trainready_runtime.ops import attention
from trainready_runtime.train.objectives.base import batch_of

BATCH = batch_of(ROWS)
LEAN = MemoryPlan(recomputed=4, streamed=2, kept_bytes=20_000, kept_token_bytes=3000)


def assert_matches_transformers(route, model, **options):
    network, parameters = network_of(route, model, **options)
    actual, expected = network.losses(BATCH), transformers_loss(model)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(model))) < 1e-3


def flat(named):
    return {"all": torch.cat([each.flatten() for each in named.values()])}


def test_every_family_is_proven_here():
    assert {kind for kind, _ in MODELS.values()} == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("route", ["engine", "patched"])
def test_adapters_have_transformers_loss_and_gradients(route, name):
    assert_matches_transformers(route, model_of(name))


@pytest.mark.parametrize("name", MODELS)
def test_full_fine_tuning_has_them_too_when_it_recomputes(name):
    assert_matches_transformers(
        "patched", model_of(name, Settings(method="full")), plan=MemoryPlan(recomputed=6)
    )


@pytest.mark.parametrize("name", ["gpt2", "mamba"])
@pytest.mark.filterwarnings("ignore")
def test_the_generic_path_has_them(name):
    quiet = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    assert_matches_transformers("generic", model_of(name, Settings(method="full"), **quiet))


@pytest.mark.parametrize(
    "settings",
    [Settings(rank=3, targets=("k_proj", "down_proj")), Settings(rank=70, alpha=5, rslora=True)],
    ids=["some targets", "rslora past the spare columns"],
)
def test_other_adapters(settings):
    assert_matches_transformers("engine", model_of("qwen2", settings))


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3"])
def test_without_fused_attention(name, monkeypatch):
    monkeypatch.setattr(attention, "FORMULA_QUERIES", 7)
    assert_matches_transformers("engine", model_of(name), compute=replace(FP32, fused_attention=False))


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gemma2", "smollm3"])
@pytest.mark.parametrize(
    "plan", [LEAN, MemoryPlan(recomputed=6), MemoryPlan(kept_bytes=0), MemoryPlan(streamed=3)], ids=range(4)
)
def test_saving_memory_changes_nothing(name, plan, monkeypatch):
    monkeypatch.setattr(offload, "PAGE_BYTES", 5000)
    monkeypatch.setattr(blocks, "MLP_ROWS", 13)
    assert_matches_transformers("engine", model_of(name), plan=plan)


def present(network):
    blocks = enumerate(network.stack.blocks)
    return [number for number, block in blocks if block.first.frozen[0].untyped_storage().nbytes()]


def passed_of(loss):
    node = loss.grad_fn
    while not hasattr(node, "passed"):
        node = node.next_functions[0][0]
    return node.passed


def test_what_is_parked_has_left_the_device():
    network, _ = network_of("engine", model_of("llama"), plan=LEAN)
    passed = passed_of(network.losses(BATCH))
    held = sum(storage.nbytes() for each in passed for storage, _ in each.parcel.storages)
    assert held <= LEAN.kept_bytes < sum(each.parcel.bytes for each in passed)
    assert present(network) == [0, 1, 4, 5]


def test_weights_stay_where_a_pass_turns_back_and_never_more_than_three_blocks(monkeypatch):
    network, _ = network_of("engine", model_of("llama"), plan=MemoryPlan(streamed=3))
    fetch, counts = offload.OffloadedTensors.fetch, []

    def counting(parcel):
        travels = not parcel.here
        fetch(parcel)
        counts.extend([len(present(network))] * travels)

    network.losses(BATCH).backward()
    monkeypatch.setattr(offload.OffloadedTensors, "fetch", counting)
    network.losses(BATCH).backward()
    assert len(counts) == 2 * (6 - 2)
    with torch.no_grad():
        assert network.losses(BATCH) == network.losses(BATCH)
    assert max(counts) == 3


def test_parked_activations_return_by_degrees_and_each_before_its_turn(monkeypatch):
    model = model_of("llama", num_hidden_layers=12)
    network, _ = network_of("engine", model, plan=MemoryPlan(kept_bytes=2**40))
    sizes = [each.parcel.bytes for each in passed_of(network.losses(BATCH))]
    network.arrange(MemoryPlan(kept_bytes=sum(sizes[12:])))
    loss = network.losses(BATCH)
    parcels, away, backward = [each.parcel for each in passed_of(loss)], [], blocks.Block.backward

    def counting(*arguments):
        away.append(sum(not parcel.here for parcel in parcels))
        backward(*arguments)

    monkeypatch.setattr(blocks.Block, "backward", counting)
    loss.backward()
    assert away[0] == 12
    assert 4 <= away[12] <= 6  # at full speed none would be left by half-way
    assert all(count < 23 - turn for turn, count in enumerate(away[:-1]))


def test_no_copy_starts_late_when_the_plan_counts_a_little_too_few_bytes(monkeypatch):
    network, _ = network_of("engine", model_of("llama"))
    sizes, send, release = [], offload.OffloadedTensors.send, offload.OffloadedTensors.release
    monkeypatch.setattr(
        offload.OffloadedTensors, "send", lambda own: own.pages or sizes.append(own.bytes) or send(own)
    )
    network.arrange(MemoryPlan(kept_bytes=0))
    network.losses(BATCH)

    counted = int(0.99 * sum(sizes) / len(BATCH.tokens))
    network.arrange(MemoryPlan(kept_bytes=sum(sizes[2:]) - 1, kept_token_bytes=counted))
    sent_before = []
    monkeypatch.setattr(
        offload.OffloadedTensors, "release", lambda own: sent_before.append(bool(own.pages)) or release(own)
    )
    network.losses(BATCH)
    assert sent_before == [True] * 3


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
def test_bf16_is_as_close_to_fp32_as_pefts_own(name):
    model = model_of(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    peft = copy.deepcopy(model).to(FP32.device)
    for parameter in peft.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    network, parameters = network_of("engine", model, replace(FP32, dtype=torch.bfloat16))
    exact = flat(gradients(transformers_loss(model), trained_parameters(model)))
    with torch.autocast(FP32.device.type, torch.bfloat16):
        theirs = flat(gradients(transformers_loss(peft), trained_parameters(peft)))
    ours = flat(gradients(network.losses(BATCH), parameters))
    assert worst_error(ours, exact) < 1.25 * worst_error(theirs, exact)


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")
@pytest.mark.parametrize(
    ("name", "targets", "plan"),
    [("llama", (), MemoryPlan()), ("gemma2", (), LEAN), ("qwen3", ("v_proj", "up_proj"), MemoryPlan())],
)
def test_fused_products_give_the_same_gradients(name, targets, plan, monkeypatch):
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

    def error(products):
        model.zero_grad()
        network, parameters = network_of("engine", model, half, plan, products=products)
        return worst_error(gradients(network.losses(BATCH), parameters), exact)

    assert error(fused_adapters.FusedLoraOps(passes)) < 1.5 * error(None) < 0.1


@pytest.mark.parametrize("plan", [MemoryPlan(), LEAN], ids=["resident", "streamed"])
def test_four_bits_are_bitsandbytes_own(plan):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = model_of("qwen2")
    network, parameters = network_of("engine", model, plan=plan, quantize=True)
    for name, weight in model.named_parameters():
        if name.endswith("base_layer.weight"):
            blocks = weight.data.to(FP32.device).view(-1, 64)  # its CPU kernel misreads shorter rows
            weight.data = dequantize_4bit(*quantize_4bit(blocks, quant_type="nf4")).cpu().view_as(weight)
    expected = gradients(transformers_loss(model), trained_parameters(model))
    assert worst_error(gradients(network.losses(BATCH), parameters), expected) < 1e-3


@pytest.mark.parametrize("route", ["engine", "patched", "generic"])
def test_each_tokens_loss_at_a_temperature_and_without_the_adapters(route):
    model = model_of("gemma2")
    network, _ = network_of(route, model)
    with torch.no_grad(), model.disable_adapter():
        tokens = torch.from_numpy(ROWS[0].examples[0].tokens)
        logits = model(input_ids=tokens[None]).logits[0, :-1] / 0.7
        actual = network.losses(BATCH, per_token=True, adapters=False, temperature=0.7)
    expected = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
    torch.testing.assert_close(actual[: len(expected)].cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("route", "name"), [*(("engine", name) for name in MODELS), ("patched", "llama"), ("generic", "llama")]
)
def test_cold_draws_are_transformers_greedy_answers(route, name):
    model, prompts = model_of(name).eval(), [[5, 9, 11, 4, 8, 30, 31], [7], [5, 9, 11, 4, 8, 30, 31], [3, 4]]
    sampling = Sampling(max_new_tokens=12, temperature=1e-5, end_tokens=(2, 17))
    expected = []
    with torch.no_grad():
        for prompt in prompts:
            tokens = list(prompt)
            for _ in range(12):
                tokens.append(int(model(input_ids=torch.tensor([tokens])).logits[0, -1].argmax()))
            expected.append(sampling.cut(tokens[len(prompt) :]))
        assert network_of(route, model, plan=MemoryPlan(tokens=8))[0].generate(prompts, sampling) == expected


def test_warm_draws_follow_the_models_chances():
    model = model_of("llama")
    drawn = network_of("engine", model)[0].generate([[5, 9]] * 4000, Sampling(1, 0.8, (2,)))
    chances = (model(input_ids=torch.tensor([[5, 9]])).logits[0, -1] / 0.8).softmax(0)
    assert (torch.tensor(drawn).flatten().bincount(minlength=64) / 4000 - chances).abs().max() < 0.025


@pytest.mark.parametrize(
    ("kind", "changes", "targets", "words"),
    [
        ("gpt2", {}, (), "no kernels for `gpt2`"),
        ("llama", {"hidden_act": "relu"}, (), "activation `relu`"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, (), "gptq"),
        ("llama", {}, ("q_proj", "lm_head"), "`lm_head`"),
    ],
)
def test_why_a_model_takes_the_generic_path(kind, changes, targets, words):
    assert words in why_generic(AutoConfig.for_model(kind, **changes), targets)


@pytest.mark.parametrize("plan", [MemoryPlan(), LEAN], ids=["resident", "streamed"])
def test_fp8_is_near_and_follows_the_adapters(plan):
    model = model_of("llama with biases")
    for name, parameter in model.named_parameters():
        parameter.data /= 1 if "norm" in name else 3  # as tame as a trained model
    network, parameters = network_of("engine", model, replace(FP32, dtype=torch.bfloat16), plan)
    with torch.no_grad():
        network.stack.quantize_fp8()
        for parameter in (*parameters.values(), *trained_parameters(model).values()):
            parameter.mul_(2)
    network.updated()
    actual, expected = network.losses(BATCH), transformers_loss(model)
    assert actual.item() == pytest.approx(expected.item(), rel=0.01)
    ours, exact = gradients(actual, parameters), gradients(expected, trained_parameters(model))
    # A gradient passes through up to 24 products, each off by 0.037 in a direction of its own.
    assert 0.02 < worst_error(flat(ours), flat(exact)) < 0.037 * 24**0.5


@pytest.fixture
def graphs(monkeypatch):
    """Without CUDA, a replay runs the recorded function again."""

    def record(work, pool):
        assert not torch.is_grad_enabled()
        return SimpleNamespace(replay=work)

    if FP32.device.type != "cuda":
        monkeypatch.setattr(cuda_graphs, "record", record)
        monkeypatch.setattr(cuda_graphs.GraphCache, "possible", True)
        for name in "graph_pool_handle", "current_stream":
            monkeypatch.setattr(torch.cuda, name, lambda: None)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("plan", [MemoryPlan(), LEAN], ids=["resident", "streamed"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_recorded_passes_follow_new_tokens_new_adapters_and_other_shapes(name, plan, quantize):
    def run(recorded):
        own = replace(plan, recorded=recorded)
        network, parameters = network_of("engine", model_of(name), plan=own, quantize=quantize)
        losses, replayed = [], []
        for turn, batch in enumerate([BATCH] * 4 + [batch_of(ROWS[:2])] + [BATCH] * 4):
            losses.append(network.losses(replace(batch, tokens=(batch.tokens + turn) % 64)))
            losses[-1].backward()
            losses[-1] = losses[-1].item()
            replayed.append(bool(network.recorder.recording))
            for parameter in parameters.values() if turn % 2 else ():
                parameter.data.mul_(0.9)
                network.updated()
        return losses, {label: each.grad for label, each in parameters.items()}, replayed

    (losses, grads, replayed), (expected, expected_grads, _) = run(True), run(False)
    assert replayed == [False, True, True, True, False, False, False, True, True]
    assert losses == pytest.approx(expected, rel=1e-5)
    assert worst_error(grads, expected_grads) < 1e-4
