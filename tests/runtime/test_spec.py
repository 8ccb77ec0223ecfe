"""What a spec can express beyond Llama's layout, each on a model of transformers that has it."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.runtime.cuda_graphs import assert_graphs_change_nothing, graphs  # noqa: F401
from tests.runtime.tiny import (
    BATCH,
    FP32,
    ROWS,
    assert_generates_as_transformers,
    assert_matches_transformers,
    config_of,
    gradients,
    lean_plan,
    model_of,
    network_of,
    transformers_loss,
    worst_error,
)
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import families
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.mixer import MixerBlock
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.families import llama
from trainready_runtime.models.loading import meta_model
from trainready_runtime.models.lora import trained_parameters
from trainready_runtime.models.spec import Family


@pytest.fixture
def described_by(monkeypatch):
    """Makes the given function describe every model."""
    return lambda describe: monkeypatch.setattr(families, "family_of", lambda _: Family("", describe, {}))


def assert_right_in_every_way(model):
    assert_matches_transformers("patched", model, plan=MemoryPlan(checkpointed_blocks=frozenset({0})))
    lean = lean_plan(model)
    blocks = frozenset(range(len(families.describe(model.get_base_model()).blocks)))
    for plan in (
        MemoryPlan(),
        lean,
        replace(lean, checkpointed_blocks=frozenset(), activation_budget=0),
        replace(lean, checkpointed_blocks=blocks),
    ):
        assert_matches_transformers("engine", model, plan=plan)
    assert_generates_as_transformers("engine", model)


class TracedMlp(Block):
    """An MLP with no handwritten backward pass."""

    def __init__(self, layer, config):
        self.norm = llama.norm(layer.post_attention_layernorm, config)
        self.gate_up, self.down = (
            Projection(layer.mlp.gate_proj, layer.mlp.up_proj),
            Projection(layer.mlp.down_proj),
        )
        self.parts = [self.norm, self.gate_up, self.down]

    def cost(self, sizing):
        return self.gate_up.cost(sizing) + self.down.cost(sizing)

    def compute(self, hidden, context):
        gate, up = self.gate_up(self.norm(hidden, context), context).chunk(2, 1)
        return hidden + self.down(context.operations.swiglu(gate, up), context)


@pytest.mark.slow
def test_autograd_supplies_the_backward_pass_of_any_block(described_by):
    def blocks(layer, config):
        return [llama.blocks(layer, config)[0], TracedMlp(layer, config)]

    described_by(lambda model: llama.describe(model, blocks))
    assert_right_in_every_way(model_of("llama with biases"))


def test_scales_on_the_embedding_the_branches_and_the_logits(described_by):
    def blocks(layer, config):
        return [MixerBlock(each.norm, each.mixer, branch_scale=0.25) for each in llama.blocks(layer, config)]

    described_by(lambda model: replace(llama.describe(model, blocks), embedding_scale=4, logit_scale=0.5))
    scaled, reference = model_of("llama"), model_of("llama")
    # The same model, with the scales folded into its weights.
    factors = {"embed_tokens": 4, "lm_head": 0.5, "o_proj": 0.25, "down_proj": 0.25}
    for name, module in reference.named_modules():
        if factor := factors.get(name.rpartition(".")[2]):
            module.weight.data *= factor
            if hasattr(module, "scaling"):
                module.scaling["default"] *= factor
    loss = transformers_loss(reference)
    expected = gradients(loss, trained_parameters(reference))
    for backend_name in "engine", "patched":
        backend, parameters = network_of(backend_name, scaled)
        actual = backend.losses(BATCH)
        assert actual.item() == pytest.approx(loss.item(), rel=1e-5)
        assert worst_error(gradients(actual, parameters), expected) < 1e-3


def test_each_module_may_have_its_own_rank_and_scale():
    config = LoraConfig(
        r=4,
        target_modules="all-linear",
        alpha_pattern={"k_proj": 1, "up_proj": 30},
        rank_pattern={"v_proj": 2},
    )
    model = get_peft_model(model_of("llama", Settings(method="full")), config)
    for parameter in trained_parameters(model).values():
        torch.nn.init.normal_(parameter, std=0.15)
    assert_matches_transformers("engine", model)


def test_input_embeddings_get_their_gradient():
    model, example = model_of("llama"), ROWS[0].examples[0]
    tokens = torch.from_numpy(example.tokens)[None]
    theirs = torch.randn(1, len(example), 64, requires_grad=True)
    (model(inputs_embeds=theirs, labels=tokens).loss * (len(example) - 1)).backward()

    ours = torch.randn(len(BATCH.tokens), 64, device=FP32.device)
    ours[: len(example) - 1] = theirs.detach()[0, :-1]
    backend, _ = network_of("engine", model, plan=lean_plan(model))
    backend.losses(BATCH, inputs_embeds=ours.requires_grad_()).backward()
    torch.testing.assert_close(ours.grad[: len(example) - 1].cpu(), theirs.grad[0, :-1], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gpt2", {}, "no kernels for `gpt2`"),
        ("llama", {"hidden_act": "relu"}, "activation `relu`"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
    ],
)
def test_why_a_model_takes_the_generic_path(name, changes, words):
    spec, why_generic = families.find_spec(meta_model(config_of(name, **changes)))
    assert spec is None and words in why_generic


def test_a_weight_that_no_block_claims_sends_the_model_to_the_generic_path(described_by):
    described_by(llama.describe)
    spec, why_generic = families.find_spec(meta_model(config_of("qwen3")))
    assert spec is None and "`model.layers.0.self_attn.q_norm.weight`" in why_generic


def test_so_does_an_adapter_that_no_block_computes(place):
    plan = place.train(dry_run=True, targets=("q_proj", "lm_head")).plan
    assert plan["path"] == "generic" and "no adapters for `lm_head`" in plan["path_reason"]
