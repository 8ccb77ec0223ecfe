"""The generic path on architectures that have no family: the chunked loss, checkpointing and offloading."""

import copy
import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.runtime.tiny import (
    BATCH,
    FP32,
    ROWS,
    config_of,
    gradients,
    model_of,
    network_of,
    worst_error,
)
from trainready_kernels import reference_operations
from trainready_runtime.backends import opaque_head
from trainready_runtime.backends.hf import HFBackend
from trainready_runtime.backends.memory import DeviceBudget, MemoryPlan, Workload, plan_autograd
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.loading import auto_class
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.train.memory_planner import MemoryPlanner, describe_model

CHECKPOINTED = MemoryPlan(checkpointed_blocks=frozenset({0}))
OFFLOADED = replace(CHECKPOINTED, offloaded_layers=frozenset({0, 1, 2}), activation_budget=0)
NO_HEAD_DIM = {"head_dim": 16}  # for those that compute it from the other sizes
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
# Each with its changes to the tiny sizes, and the logit scale and cap that it must be found to have.
ARCHITECTURES = {
    "bloom": ({}, 1, None),
    "cohere": (NO_HEAD_DIM | {"logit_scale": 0.25}, 0.25, None),
    "cohere2": (NO_HEAD_DIM | {"logit_scale": 0.5, "sliding_window": 6}, 0.5, None),
    "exaone4": ({}, 1, None),
    "falcon_h1": (MAMBA | {"lm_head_multiplier": 0.125, "mamba_d_ssm": 64}, 0.125, None),
    "glm4": ({}, 1, None),
    "gpt2": ({}, 1, None),
    "gpt_neox": (NO_HEAD_DIM, 1, None),
    "gptj": (NO_HEAD_DIM | {"rotary_dim": 8}, 1, None),  # its head has a bias
    "granitemoeshared": (EXPERTS | {"logits_scaling": 8.0}, 0.125, None),
    "jamba": (
        EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
        1,
        None,
    ),
    "lfm2": ({"layer_types": ["conv", "full_attention", "conv"]}, 1, None),
    "mamba": ({}, 1, None),
    "mixtral": (EXPERTS, 1, None),
    "olmo2": ({}, 1, None),
    "opt": ({"ffn_dim": 32, "word_embed_proj_dim": 32}, 1, None),
    "phi": ({}, 1, None),
    "recurrent_gemma": (NO_HEAD_DIM | {"logits_soft_cap": 3.0, "lru_width": 64}, 1, 3.0),
    "stablelm": (NO_HEAD_DIM, 1, None),
    "starcoder2": ({}, 1, None),
    "vaultgemma": ({"final_logit_softcapping": 2.0}, 1, 2.0),
}


def own_loss(model):
    """Sums the cross-entropy of the model's whole logits, with each example run alone."""
    total = 0
    for example in (row.examples[0] for row in ROWS):
        tokens, trained = torch.from_numpy(example.tokens), torch.from_numpy(example.trained)[1:]
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits[trained], tokens[1:][trained], reduction="sum")
    return total


def assert_matches_own_forward(backend, parameters, model):
    model.zero_grad()
    actual, expected = backend.losses(BATCH), own_loss(model)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert worst_error(gradients(actual, parameters), gradients(expected, trained_parameters(model))) < 1e-3


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.filterwarnings("ignore")
def test_the_scale_and_the_cap_are_found_and_offloading_changes_nothing(name):
    changes, scale, softcap = ARCHITECTURES[name]
    model = model_of(name, **changes)
    backend, parameters = network_of("generic", model, plan=OFFLOADED)
    assert (backend.head.scale, backend.head.softcap) == (scale, softcap)
    assert len(backend.layers.offloaded) == 3
    assert_matches_own_forward(backend, parameters, model)


@pytest.mark.parametrize(
    "settings",
    [Settings(method="full"), Settings(rank=4, targets=("q_proj", "lm_head"))],
    ids=["full", "an adapter on the head"],
)
def test_a_head_that_trains_gets_its_gradient(settings, monkeypatch):
    monkeypatch.setattr(opaque_head, "LOGITS_BUDGET_BYTES", 64 * 14 * 8)
    model = model_of("cohere", settings, head_dim=16, logit_scale=0.25, tie_word_embeddings=False)
    assert_matches_own_forward(*network_of("generic", model, plan=CHECKPOINTED), model)


@pytest.mark.parametrize("name", ["olmo2", "phi"])
def test_the_whole_logits_never_exist(name, monkeypatch):
    vocabulary, largest = 1000, [0]
    monkeypatch.setattr("trainready_kernels.chunked_loss.LOGITS_BUDGET_BYTES", vocabulary * 4 * 4)
    monkeypatch.setattr(opaque_head, "LOGITS_BUDGET_BYTES", vocabulary * 14 * 4)

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            is_logits = isinstance(result, torch.Tensor) and result.shape[-1:] == (vocabulary,)
            if is_logits and func.__name__ != "__get__":  # that is `weight.T`
                largest[0] = max(largest[0], result.numel() // vocabulary)
            return result

    backend, _ = network_of("generic", model_of(name, vocab_size=vocabulary))
    with Watch():
        backend.losses(BATCH)
    assert largest[0] == 4 < len(BATCH.targets)


@pytest.mark.parametrize("name", ["olmo2", "phi"])
def test_in_bf16_the_chunked_loss_is_as_close_to_fp32_as_whole_logits(name):
    model = model_of(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    half = copy.deepcopy(model)
    for parameter in half.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    exact = torch.cat(
        [each.flatten() for each in gradients(own_loss(model), trained_parameters(model)).values()]
    )

    def error(chunked):
        backend, parameters = network_of("generic", half, replace(FP32, dtype=torch.bfloat16))
        assert backend.head
        backend.head = backend.head if chunked else None
        actual = torch.cat([each.flatten() for each in gradients(backend.losses(BATCH), parameters).values()])
        return (actual - exact).norm() / exact.norm()

    assert error(chunked=True) < 1.25 * error(chunked=False)


def probed(model, plan=MemoryPlan()):  # noqa: B008
    backend = HFBackend(model.to(FP32.device), FP32, reference_operations())
    backend.arrange(plan)
    return backend, backend.probe()


def test_logits_that_a_scale_and_a_cap_do_not_explain_are_computed_whole():
    def forbid_a_token(module, args, output):
        output.logits = output.logits.index_fill(2, torch.tensor([60], device=output.logits.device), -50.0)

    model, reference = model_of("olmo2"), model_of("olmo2")
    for each in model, reference:
        each.register_forward_hook(forbid_a_token)
    backend, notices = probed(model)
    assert backend.head is None and "more memory than planned" in notices[0]
    assert_matches_own_forward(backend, trained_parameters(model), reference)


def test_weights_that_are_read_outside_their_layer_are_not_offloaded():
    model, reference = model_of("olmo2"), model_of("olmo2")
    for each in model, reference:
        decoder = each.get_base_model().model
        norm = decoder.layers[0].post_attention_layernorm
        decoder.norm.register_forward_hook(lambda module, args, out, norm=norm: out * norm.weight)
    backend, notices = probed(model, OFFLOADED)
    assert "cannot be offloaded" in notices[0]
    assert_matches_own_forward(backend, trained_parameters(model), reference)


@pytest.mark.slow
@pytest.mark.parametrize("backend_name", ["generic", "patched"])
def test_checkpointing_saves_only_the_layers_inputs_and_offloading_frees_those(backend_name):
    def alive_after_forward(plan):
        backend, _ = network_of(backend_name, model_of("llama", num_hidden_layers=6), plan=plan)
        layers, inputs, inner = backend.layers.layers, [], []
        for layer in layers[1:]:
            for module, seen in (layer, inputs), (layer.mlp.down_proj, inner):
                module.register_forward_pre_hook(
                    lambda _, args, seen=seen: seen.append(weakref.ref(args[0].untyped_storage()))
                )
        loss = backend.losses(BATCH)
        gc.collect()
        alive = [sum(each() is not None for each in seen) for seen in (inputs, inner)]
        weights = [layer.mlp.up_proj.weight.untyped_storage().nbytes() for layer in layers]
        loss.backward()
        return *alive, sum(map(bool, weights))

    assert alive_after_forward(MemoryPlan()) == (5, 5, 6)
    assert alive_after_forward(CHECKPOINTED) == (5, 0, 6)
    assert alive_after_forward(replace(OFFLOADED, offloaded_layers=frozenset(range(6)))) == (0, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_a_run_with_offloaded_layers_has_the_same_losses(place, monkeypatch, method):
    options = {"method": method, "targets": ("all-linear", "lm_head"), "max_steps": 3}
    place.train("resident", **options)
    original = MemoryPlanner.plan
    offloaded = {"offloaded_layers": frozenset({0, 1}), "activation_budget": 0, "checkpointed_blocks": {0, 1}}
    monkeypatch.setattr(MemoryPlanner, "plan", lambda *args: replace(original(*args), **offloaded))
    assert place.train(**options).plan["path"] == "generic"
    assert place.losses() == pytest.approx(place.losses("resident"), rel=1e-5)


@pytest.mark.parametrize("name", ["cohere2", "olmo2", "phi", "vaultgemma", "falcon_h1", "mixtral"])
def test_the_plan_covers_what_autograd_saves(name):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32}
    config = config_of(name, **ARCHITECTURES[name][0] | sizes)
    model = auto_class(config).from_config(config, dtype=torch.bfloat16)
    work = Workload(**describe_model(model, 1), longest=32, step_tokens=32)
    model = add_adapters(model, Settings(rank=1)).train()

    def saved_bytes(tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
        with torch.autocast("cpu", torch.bfloat16), hooks:
            model(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
        return sum(storage.nbytes() for storage in storages.values())

    measured = saved_bytes(48) - saved_bytes(16)  # the difference leaves the weights out
    planned = plan_autograd(work, DeviceBudget(2**40), None, False).parts["activations"]
    per_layer = planned * work.layers / (work.layers + 1)  # the plan adds one layer for the backward pass
    assert work.plain_layers == (name in ("cohere2", "olmo2", "phi"))  # vaultgemma has no fused attention
    assert 0.95 * measured < per_layer < (1.4 if work.plain_layers else 2.5) * measured
