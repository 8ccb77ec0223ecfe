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
from trainready_runtime.models.blocks.attention import SelfAttention
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.blocks.cost import Cost
from trainready_runtime.models.blocks.mixer import Mixer, MixerBlock
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.models.families import llama
from trainready_runtime.models.loading import meta_model
from trainready_runtime.models.lora import trained_parameters
from trainready_runtime.models.spec import Family, Rope, SideInputs
from trainready_runtime.ops.attention import Heads, HeadShape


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


class SharingAttention(SelfAttention):
    """Gemma 4's attention. The last layers have no k and v of their own, and read an earlier layer's."""

    def __init__(self, module, config, owner):
        shares, self.names = module.is_kv_shared_layer, [f"{owner}.k", f"{owner}.v"]
        super().__init__(
            Projection(module.q_proj) if shares else Projection(module.q_proj, module.k_proj, module.v_proj),
            Projection(module.o_proj),
            HeadShape(config.num_attention_heads, config.num_key_value_heads, module.head_dim),
            Heads(owner, module.scaling, module.sliding_window),
            rope=module.layer_type,
            q_norm=llama.norm(module.q_norm, config),
            k_norm=None if shares else llama.norm(module.k_norm, config),
        )
        self.dims = self.in_proj.dims
        self.consumes, self.produces = (self.names, ()) if shares else ((), self.names)

    def mix(self, context, q, *kv):
        q = self.q_norm(self.split_heads(q), context)
        if self.consumes:
            return self.attend(context, self.rotate(context, q, q)[0], *map(context.side.get, self.names))
        k, v = map(self.split_heads, kv)
        q, k = self.rotate(context, q, self.k_norm(k, context))
        v = context.operations.rms_norm(v, v.new_ones(self.shape.dim), self.k_norm.eps)
        context.side.update(zip(self.names, (k, v), strict=True))
        return self.attend(context, q, k, v)


class PerLayerGate(Mixer):
    def __init__(self, layer):
        super().__init__(Projection(layer.per_layer_input_gate), Projection(layer.per_layer_projection))
        self.consumes = [f"input {layer.layer_idx}"]

    def cost(self, sizing):
        return Cost()

    def mix(self, context, gate):
        return torch.nn.functional.gelu(gate, approximate="tanh") * context.side[self.consumes[0]]


class PerLayerInputs(SideInputs):
    def __init__(self, decoder):
        self.decoder, self.projection = decoder, Projection(decoder.per_layer_model_projection)
        self.norm = llama.norm(decoder.per_layer_projection_norm, decoder.config)
        self.parts = [self.projection, self.norm]

    def cost(self, sizing):
        return Cost()

    def compute(self, tokens, embeds, context):
        table, shape = self.decoder.embed_tokens_per_layer, (len(tokens), len(self.decoder.layers), -1)
        looked_up = table(tokens.to(table.weight.device)).to(embeds).view(shape)
        projected = self.projection(embeds, context).view(shape) * embeds.shape[1] ** -0.5
        inputs = (self.norm(projected, context) + looked_up) * 0.5**0.5
        return {f"input {index}": each for index, each in enumerate(inputs.unbind(1))}


def describe_with_side_tensors(model):
    def blocks(layer, config):
        def block(before, mixer, after, **options):
            norm = llama.norm(before, config) if before else None
            return MixerBlock(norm, mixer, post_norm=llama.norm(after, config), **options)

        attention = SharingAttention(layer.self_attn, layer.self_attn.config, owner=min(layer.layer_idx, 1))
        mlp = llama.mlp(layer.mlp, config.hidden_activation)
        return [
            block(layer.input_layernorm, attention, layer.post_attention_layernorm),
            block(layer.pre_feedforward_layernorm, mlp, layer.post_feedforward_layernorm),
            block(
                None, PerLayerGate(layer), layer.post_per_layer_input_norm, output_scale=layer.layer_scalar
            ),
        ]

    decoder = model.get_decoder()
    rope = Rope(decoder.rotary_emb, kinds=["sliding_attention", "full_attention"])
    return replace(llama.describe(model, blocks), rope=rope, side_inputs=PerLayerInputs(decoder))


def model_with_side_tensors():
    """Layers 2 and 3 both read the keys and values of layer 1, and every layer has an input of its own."""
    model = model_of(
        "gemma4_text",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", *["full_attention"] * 3],
        sliding_window=6,
        global_head_dim=16,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=64,
    )
    for layer in model.get_base_model().get_decoder().layers:
        layer.layer_scalar.fill_(0.8)
    return model


def test_side_tensors_get_their_gradients_under_every_plan(described_by):
    model = model_with_side_tensors()
    described_by(describe_with_side_tensors)
    assert_right_in_every_way(model)


@pytest.mark.usefixtures("graphs")
def test_side_tensors_work_in_cuda_graphs(described_by):
    model = model_with_side_tensors()
    described_by(describe_with_side_tensors)
    assert_graphs_change_nothing(model, lean_plan(model))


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
