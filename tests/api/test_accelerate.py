"""An accelerated model in a loop of one's own. The reference is always a plain copy of the same model."""

import copy
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import trainready
from tests.runtime.cuda_graphs import graphs  # noqa: F401
from tests.runtime.tiny import FP32, MODELS, config_of, model_of, worst_error
from trainready_runtime.accelerate import runner
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.models import tiny

pytestmark = pytest.mark.filterwarnings("error:trainready")  # a fall back to transformers would hide a fault

DEVICE = FP32.device
TOKENS = torch.randint(3, 60, (3, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
MASK = (torch.arange(12) < torch.tensor([[12], [5], [9]])).long().to(DEVICE)
LABELS = TOKENS.masked_fill((MASK == 0) | (torch.arange(12, device=DEVICE) < 3), -100)
PADDED = {"input_ids": TOKENS, "attention_mask": MASK, "labels": LABELS}


@pytest.fixture(autouse=True)
def checked_family(monkeypatch, request):
    """Skips the check against transformers, which these tests repeat many times over."""
    if request.node.name != "test_it_checks_the_family":
        monkeypatch.setattr("trainready_runtime.accelerate.patch.check_family", lambda model: None)


def lora_model(name="llama", adapter="default", **options):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options)
    model = get_peft_model(tiny.build(config_of(name)), config, adapter_name=adapter)
    tiny.randomize(model)
    return model.to(DEVICE)


def with_reference(model, **options):
    return trainready.accelerate(copy.deepcopy(model), **options), model


def gradients(model):
    return {name: each.grad.cpu() for name, each in model.named_parameters() if each.grad is not None}


def assert_same(fast, plain, loss_of=lambda model: model(**PADDED).loss, tolerance=1e-5):
    losses = []
    for model in fast, plain:
        model.zero_grad()
        loss = loss_of(model)
        loss.backward()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=tolerance)
    assert gradients(plain)
    assert worst_error(gradients(fast), gradients(plain)) < 100 * tolerance


def logits_loss(model, **inputs):
    logits = model(**{"input_ids": TOKENS, "attention_mask": MASK} | inputs).logits
    return logits[inputs.get("attention_mask", MASK).bool()].square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_tiny_model_has_the_same_loss_and_still_works_in_transformers(name):
    fast, plain = with_reference(model_of(name).to(DEVICE))
    assert_same(fast, plain)
    assert_same(fast, plain, logits_loss)
    with torch.no_grad():
        actual, expected = (model(TOKENS, use_cache=True).logits for model in (fast, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_training_loss_comes_without_logits_and_an_evaluation_with_them():
    fast, plain = with_reference(lora_model())
    assert fast(**PADDED).logits is None
    with torch.no_grad():
        actual, expected = fast(**PADDED), plain(**PADDED)
    torch.testing.assert_close(actual.loss, expected.loss)
    torch.testing.assert_close(actual.logits[MASK.bool()], expected.logits[MASK.bool()], rtol=1e-4, atol=1e-4)


def test_left_padding_flattened_rows_and_a_token_count():
    fast, plain = with_reference(lora_model())
    assert_same(fast, plain, lambda model: logits_loss(model, attention_mask=MASK.flip(1)))
    assert_same(fast, plain, lambda model: model(**PADDED, num_items_in_batch=torch.tensor(7)).loss)
    assert_same(fast, plain, lambda model: model(TOKENS, logits_to_keep=2).logits.square().mean())
    positions = torch.tensor([[*range(5), *range(7)], [*range(12)], [0, 0, *range(10)]], device=DEVICE)
    flattened = {"position_ids": positions, "labels": TOKENS.masked_fill(positions == 0, -100)}
    assert_same(fast, plain, lambda model: model(TOKENS, **flattened, use_cache=False).loss)


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({"output_hidden_states": True}, "it uses `output_hidden_states`"),
        ({"attention_mask": MASK * (torch.arange(12, device=DEVICE) != 1)}, "a row has a gap"),
        ({"labels": TOKENS}, "a token that follows padding has a label"),
    ],
)
def test_a_call_that_the_engine_cannot_compute_runs_in_transformers_with_a_warning(inputs, reason):
    fast, plain = with_reference(lora_model())
    fast(**PADDED)  # so that the engine has the weights
    with pytest.warns(UserWarning, match=reason):
        assert_same(fast, plain, lambda model: model(**PADDED | inputs).loss)


def step_through_data(parameters):
    for parameter in parameters:
        parameter.data -= 0.05 * parameter.grad  # leaves the parameter's version unchanged


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "by hand"])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_any_update_is_noticed_and_gradients_accumulate(optimizer, cuda_graphs, monkeypatch, graphs):  # noqa: F811
    plan = MemoryPlan(cuda_graphs=cuda_graphs)
    monkeypatch.setattr(runner, "plan_engine", lambda *_: plan)

    def train(model):
        parameters = [each for each in model.parameters() if each.requires_grad]
        adamw, losses = torch.optim.AdamW(parameters, lr=3e-3, fused=True), []
        for step in range(4):
            adamw.zero_grad(set_to_none=step % 2 == 0)
            for shift in 0, 1:
                loss = model(**PADDED | {"input_ids": TOKENS + shift}).loss
                loss.backward()
                losses.append(loss.item())
            adamw.step() if optimizer == "adamw" else step_through_data(parameters)
        return losses

    fast, plain = with_reference(lora_model())
    expected = train(plain)
    assert train(fast) == pytest.approx(expected, rel=1e-4)
    assert expected[-2] < 0.99 * expected[0]
    assert (fast._trainready.runner.engine.graphs.captured is not None) == cuda_graphs

    def two_passes(model):  # as a preference loss makes them
        return model(**PADDED).loss - 0.5 * model(**PADDED | {"input_ids": TOKENS + 2}).loss

    assert_same(fast, plain, two_passes, tolerance=1e-4)


def test_autograd_delivers_the_gradients():
    fast, plain = with_reference(lora_model())
    parameters = [[each for each in model.parameters() if each.requires_grad] for model in (fast, plain)]
    seen = []
    parameters[0][0].register_hook(seen.append)
    loss = fast(**PADDED).loss
    actual = torch.autograd.grad(loss, parameters[0], retain_graph=True)
    expected = torch.autograd.grad(plain(**PADDED).loss, parameters[1])
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert len(seen) == 1
    assert not gradients(fast)
    with pytest.raises(RuntimeError, match="`retain_graph` does not work"):
        loss.backward()


def test_distributed_data_parallel_sees_every_gradient(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    fast, plain = with_reference(lora_model())
    reduced = []

    def count(_, bucket):
        reduced.append(bucket.buffer().numel())
        return allreduce_hook(None, bucket)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(fast)
        wrapped.register_comm_hook(None, count)
        for _ in range(2):
            assert_same(fast, plain, lambda model: (wrapped if model is fast else model)(**PADDED).loss)
    finally:
        torch.distributed.destroy_process_group()
    assert sum(reduced) == 2 * fast.get_nb_trainable_parameters()[0]


def test_checkpointing_and_a_memory_limit_change_nothing():
    for options in {"recompute": True}, {"max_memory": "1MiB"}:
        fast, plain = with_reference(lora_model(), **options)
        assert_same(fast, plain)
        assert fast._trainready.runner.engine.plan.checkpointed_blocks


@pytest.mark.parametrize(
    "options",
    [
        {"alpha_pattern": {"k_proj": 40, "layers.1.mlp.up_proj": 1}},
        {"rank_pattern": {"v_proj": 2, "down_proj": 8}, "use_rslora": True},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
        {"init_lora_weights": "pissa", "task_type": None},
        {"adapter": "mine"},
    ],
    ids=str,
)
def test_supported_peft_options_are_exact(options):
    assert_same(*with_reference(lora_model(**options)))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "`use_dora=True`"),
        ({"lora_dropout": 0.05}, "set `lora_dropout=0.0`"),
        ({"bias": "all"}, "`bias='all'`"),
        ({"modules_to_save": ["lm_head"]}, "`modules_to_save="),
        ({"trainable_token_indices": [3]}, "`trainable_token_indices="),
        ({"alora_invocation_tokens": [3]}, "`alora_invocation_tokens="),
        ({"layer_replication": [(0, 2), (1, 3)]}, "`layer_replication="),
        ({"init_lora_weights": "mica"}, "`init_lora_weights='mica'`"),
        ({"target_modules": ["q_proj", "lm_head"]}, "`target_modules` includes the head"),
        ({"target_modules": ["embed_tokens"]}, "`target_modules` includes the embedding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_peft_options_are_refused_by_name(options, named):
    with pytest.raises(trainready.TrainreadyError, match=re.escape(named)):
        trainready.accelerate(lora_model(**options))


def test_other_models_are_refused_with_the_reason():
    unfrozen, with_dropout = lora_model(), lora_model()
    unfrozen.get_decoder().norm.weight.requires_grad_()
    with_dropout.config.attention_dropout = 0.1
    cases = {
        "get_peft_model": tiny.build(config_of("llama")),
        "`IA3Config`": get_peft_model(tiny.build(config_of("llama")), IA3Config()),
        "mlp.gate": lora_model("qwen3_moe", target_modules=["q_proj"], target_parameters=["gate.weight"]),
        "no kernels for `olmo`": lora_model("olmo"),
        "`model.norm.weight` requires a gradient": unfrozen,
        "`attention_dropout=0.0`": with_dropout,
    }
    for words, model in cases.items():
        with pytest.raises(trainready.TrainreadyError, match=words):
            trainready.accelerate(model)
    with pytest.raises(trainready.TrainreadyError, match="`max_memory` takes a size"):
        trainready.accelerate(lora_model(), max_memory="plenty")


def test_it_checks_the_family(monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda x: x)
    with pytest.raises(trainready.TrainreadyError, match="disagrees with this release of transformers"):
        trainready.accelerate(lora_model())


def test_changes_after_the_first_call_are_followed_or_refused():
    fast, plain = with_reference(lora_model())
    fast(**PADDED)
    for model in fast, plain:
        with torch.no_grad():
            model.get_decoder().norm.weight.mul_(2)
    assert_same(fast, plain)
    for model in fast, plain:
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.scale_layer(0.5)
    assert_same(fast, plain)
    assert_same(fast.bfloat16(), plain.bfloat16(), tolerance=5e-3)
    fast.get_decoder().norm.weight.requires_grad_()
    with pytest.raises(Exception, match="requires a gradient"):
        fast(**PADDED)


def test_a_reference_pass_may_come_between_forward_and_backward():
    plain = lora_model()
    plain.add_adapter("ref", plain.peft_config["default"])
    plain.add_adapter("wide", LoraConfig(r=8, target_modules=["q_proj"]))
    tiny.randomize(plain)

    def loss_of(model):
        loss = model(**PADDED).loss
        with torch.no_grad():
            with model.disable_adapter():
                references = [model(**PADDED).loss]
            for name in "wide", "ref":
                model.set_adapter(name)
                references.append(model(**PADDED).loss)
            model.set_adapter("default")
        return loss * torch.stack(references).prod()

    assert_same(*with_reference(plain), loss_of)


def test_the_frozen_weights_exist_once():
    for name in "llama", "qwen3_moe":
        fast = trainready.accelerate(model_of(name).to(DEVICE))
        fast(**PADDED)
        spec = fast._trainready.runner.engine.spec
        tensors = [spec.head.weight, *(each for part in spec.parts for each in part.frozen_tensors())]
        of_user = {each.untyped_storage().data_ptr() for each in fast.parameters()}
        assert {each.untyped_storage().data_ptr() for each in tensors} <= of_user


def test_a_four_bit_model_keeps_one_copy_of_its_weights(tiny_model):
    def load():
        four_bit = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
        base = AutoModelForCausalLM.from_pretrained(
            tiny_model,
            quantization_config=four_bit,
            dtype=torch.float32,
            device_map=DEVICE,
            use_kernels=False,
        )
        torch.manual_seed(0)
        config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(base, config).train()

    fast, plain = trainready.accelerate(load()), load()
    assert_same(fast, plain, tolerance=1e-4)
    projection = fast._trainready.runner.engine.spec.blocks[0].out_proj
    assert (
        fast.get_decoder().layers[0].self_attn.o_proj.weight.data_ptr()
        == projection.frozen_tensors()[0].data_ptr()
    )
    assert_same(trainready.restore(fast), plain, tolerance=1e-4)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_generation_matches_and_plain_sampling_runs_on_the_engine(name, monkeypatch):
    calls, generate = [], Engine.generate
    monkeypatch.setattr(Engine, "generate", lambda *args: calls.append(1) or generate(*args))
    fast, plain = with_reference(lora_model(name))
    prompts = {
        "input_ids": TOKENS,
        "attention_mask": MASK.flip(1),
        "max_new_tokens": 9,
        "eos_token_id": [2, 17],
    }
    sampled = {"do_sample": True, "temperature": 1e-4, "top_k": 0}
    expected = plain.generate(**prompts, do_sample=False)
    for options, on_engine in [(sampled, 1), ({"do_sample": False}, 0), (sampled | {"top_k": 3}, 0)]:
        calls.clear()
        assert torch.equal(fast.generate(**prompts, **options), expected)
        assert len(calls) == on_engine


def test_saving_merging_copying_and_restoring(tmp_path):
    fast, plain = with_reference(lora_model())
    state = torch.get_rng_state()
    fast(**PADDED)
    assert torch.equal(torch.get_rng_state(), state)
    expected = plain(TOKENS).logits

    fast.save_pretrained(tmp_path / "adapter")
    loaded = PeftModel.from_pretrained(copy.deepcopy(plain).unload(), tmp_path / "adapter")
    torch.testing.assert_close(loaded(TOKENS).logits, expected)

    fast.get_base_model().save_pretrained(tmp_path / "base")  # the engine has rearranged these weights
    torch.testing.assert_close(fast(TOKENS).logits, expected)
    with pytest.raises(trainready.TrainreadyError, match=r"accelerate\(trainer.model\)"):
        trainready.accelerate(SimpleNamespace(model=fast))

    twin = copy.deepcopy(fast)
    assert_same(twin, plain)
    assert twin._trainready.runner is not fast._trainready.runner
    twin.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(DEVICE)
    torch.testing.assert_close(merged(TOKENS).logits, expected, rtol=1e-3, atol=1e-3)

    assert trainready.restore(fast) is fast
    assert not any("forward" in vars(module) for module in fast.modules())
    assert all(each.is_contiguous() for each in fast.parameters())
    assert fast(**PADDED).logits is not None
    torch.testing.assert_close(fast(TOKENS).logits, expected)
