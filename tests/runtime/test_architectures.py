"""Adapters sit on each architecture's right weights, and load on the class that its checkpoint names."""

import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.runtime.architectures import (
    ARCHITECTURES,
    load_named,
    logits,
    merged,
    run_printed_code,
    save_architecture,
)
from tests.runtime.jobs import sums
from trainready_kernels import reference_operations
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.models import lora
from trainready_runtime.models.families import family_of
from trainready_runtime.train import builder, model_plan
from trainready_runtime.verify.fine_tune import FineTune
from trainready_runtime.verify.smoke_model import real_model

pytestmark = pytest.mark.slow

TOWER = re.compile(r"vis(ual|ion)|audio|projector|connector")
ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)\.")
MIXTURES = ["qwen3.5-moe", "gemma4-moe", "qwen3-moe", "glm4-moe", "gpt-oss", "granite-moe"]
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
QUICK = {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-2}


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    folders = {}

    def saved(name):
        if name not in folders:
            folders[name] = save_architecture(tmp_path_factory.mktemp("architecture"), name)
        return folders[name]

    return saved


def assert_same_towers(model, base):
    towers = {name: weight for name, weight in base.state_dict().items() if TOWER.search(name)}
    torch.testing.assert_close({name: model.state_dict()[name] for name in towers}, towers, rtol=0, atol=0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_adapter_loads_with_the_printed_code_and_merges(place, checkpoint_of, name):
    place.model, output = checkpoint_of(name), place.folder / "out"
    plan = place.train(**QUICK).plan
    assert plan["path"] == ("fast" if family_of(plan["model_type"]) else "generic")
    assert not plan["trained_token_rows"]
    stored = load_file(output / lora.WEIGHTS)
    assert not [key for key in stored if TOWER.search(key) or ROUTER.search(key)]
    assert sum(weight.numel() for weight in stored.values()) == plan["trained_parameters"]

    printed = run_printed_code(place, plan)
    assert type(printed["base"]).__name__ == ARCHITECTURES[name][0]
    tuned, base = printed["model"].float(), load_named(place.model, name)
    factors = [weight for key, weight in tuned.named_parameters() if "lora_B" in key]
    assert len(factors) == len(stored) / 2 and all(weight.any() for weight in factors)
    change = (logits(tuned) - logits(base)).norm()
    assert change > 0.01 * logits(base).norm()

    folder = merged(place, place.model, output)
    whole = load_named(folder, name)
    assert (logits(whole) - logits(tuned)).norm() < 0.05 * change
    assert_same_towers(whole, base)
    assert (folder / "preprocessor_config.json").exists() == ("vision_config" in ARCHITECTURES[name][1])


@pytest.mark.parametrize("method", ["qlora", "dpo", "grpo"])
@pytest.mark.parametrize("name", ["gemma4", "qwen3-vl", "qwen3.5-moe"])
def test_other_methods_train_with_gradient_checkpointing(place, checkpoint_of, name, method):
    place.model, options = checkpoint_of(name), {}
    if method == "dpo":
        options["data"] = place.data(
            {"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in sums(4)
        )
    if method == "grpo":
        (reward := place.folder / "reward.py").write_text(
            "def reward(completions, **_):\n    return [float(n % 2) for n in range(len(completions))]\n"
        )
        options = {"reward": (str(reward),), "generations": 2, "max_new_tokens": 3}
    place.train(method=method, recompute=True, **QUICK | options)
    tuned = PeftModel.from_pretrained(load_named(place.model, name), place.folder / "out")
    assert all(weight.any() for key, weight in tuned.named_parameters() if "lora_B" in key)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gemma3", "ministral3"])
def test_a_full_run_resumes_and_keeps_the_towers_unchanged(place, checkpoint_of, name):
    place.model, output = checkpoint_of(name), place.folder / "out"
    options = QUICK | {"method": "full", "weight_decay": 0.5}
    place.train("unbroken", **options)
    place.train(stop_after=1, **options)
    plan = place.train(resume=True, **options).plan
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=1e-5)
    base, tuned = load_named(place.model, name), load_named(output, name)
    assert_same_towers(tuned, base)
    assert not torch.allclose(logits(tuned), logits(base), atol=0.01)
    text = [weight.numel() for key, weight in base.named_parameters() if not TOWER.search(key)]
    assert plan["trained_parameters"] == sum(text)
    assert (output / "preprocessor_config.json").is_file()


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5", "smolvlm"])
def test_the_gradients_of_the_first_layers_can_be_verified(checkpoint_of, name):
    compute = Compute(torch.device("cpu"), torch.float32, fused_attention=True)
    check = FineTune(real_model(str(checkpoint_of(name)), print), compute, reference_operations(), None)
    assert len(check.builder.load(layers=2).get_decoder().layers) == 2
    deviation = check.check_gradients()
    assert deviation.error <= deviation.tolerance


@pytest.mark.parametrize("name", MIXTURES)
def test_the_seven_usual_names_reach_attention_and_the_experts(place, checkpoint_of, name):
    place.model = checkpoint_of(name)
    plan = place.train(dry_run=True, targets=PROJECTIONS).plan
    trained = {".".join(module.split(".")[-2:]) for module in plan["trained_modules"]}
    assert {"self_attn.q_proj", "self_attn.o_proj", "experts.gate_up_proj", "experts.down_proj"} <= trained
    assert not [module for module in plan["trained_modules"] if ROUTER.search(f".{module}.")]
    assert any(ROUTER.search(f".{module}.") for module in plan["frozen_modules"])


@pytest.mark.parametrize("name", ["gemma3", "gpt-oss"])
def test_all_linear_goes_with_other_names(place, checkpoint_of, name):
    place.model = checkpoint_of(name)
    default = place.train(dry_run=True).plan
    with_head = place.train(dry_run=True, targets=("all-linear", "lm_head")).plan
    assert with_head["trained_modules"] == [*default["trained_modules"], "lm_head"]
    assert place.train(dry_run=True, targets=("all-linear", "q_proj")).plan["path"] == default["path"]


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [("qwen3-moe", "gate", "is the router"), ("qwen3.5", "linear_fc1", "only in the vision or audio tower")],
)
def test_routers_and_towers_are_no_targets(place, checkpoint_of, name, target, words):
    place.model = checkpoint_of(name)
    with pytest.raises(Failure, match=words) as caught:
        place.train(targets=("q_proj", target))
    offered = caught.value.hint.partition("these: ")[2].split(", ")
    assert target not in offered
    assert place.train(dry_run=True, targets=tuple(offered)).plan["trained_modules"]


def test_dropout_is_refused_on_experts_with_targets_that_take_it(place, checkpoint_of):
    place.model = checkpoint_of("qwen3.5-moe")
    with pytest.raises(Failure, match="`--dropout` cannot apply") as caught:
        place.train(dropout=0.1)
    targets = re.search(r"--targets ([\w,]+)", caught.value.hint)[1].split(",")
    assert (
        "self_attn.q_proj"
        in place.train(dropout=0.1, targets=tuple(targets), **QUICK).plan["trained_modules"]
    )


def as_first_released(patch):
    """Format 1 began with `AutoModelForCausalLM`, PEFT's own `all-linear`, and towers in the optimizer."""
    for module in builder, model_plan:
        for function in {"load_model", "meta_model"} & vars(module).keys():
            original = getattr(module, function)
            patch.setattr(module, function, lambda *a, _f=original, **k: _f(*a, **k | {"text_only": True}))
    patch.setattr(builder, "_freeze_towers", lambda *_: None)
    patch.setattr(
        lora, "_new_config", lambda *_: LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
    )


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("qwen3.5", "lora"),
        ("qwen3.5-moe", "lora"),
        ("qwen3-moe", "lora"),
        ("qwen3.5", "full"),
        ("gemma3", "full"),
    ],
)
def test_a_stored_run_goes_on_with_its_own_class_and_targets(place, checkpoint_of, name, method):
    place.model, output = checkpoint_of(name), place.folder / "out"
    options = QUICK | {"method": method, "max_steps": 3}
    with pytest.MonkeyPatch.context() as patch:
        as_first_released(patch)
        place.train("unbroken", **options)
        place.train(stop_after=1, **options)
    plan = place.train(resume=True, **options).plan
    assert place.losses() == pytest.approx(place.losses("unbroken"), rel=1e-5)
    assert (plan["model_class"] == "AutoModelForCausalLM") == (name != "gemma3")
    if method == "full":
        folder, tuned = merged(place, output, None), AutoModelForCausalLM.from_pretrained(output).float()
        torch.testing.assert_close(
            logits(AutoModelForCausalLM.from_pretrained(folder)), logits(tuned), atol=1e-3, rtol=0
        )
        return
    assert (
        load_file(output / lora.WEIGHTS).keys() == load_file(place.folder / "unbroken" / lora.WEIGHTS).keys()
    )
    if name == "qwen3-moe":
        assert "mlp.gate" in plan["trained_modules"] and "mlp.gate" not in plan["frozen_modules"]
    base = AutoModelForCausalLM.from_pretrained(place.model, dtype=torch.float32)
    before, after = logits(base), logits(PeftModel.from_pretrained(base, output))
    whole = load_named(merged(place, place.model, output), name)
    assert (logits(whole) - after).norm() < 0.05 * (after - before).norm()
    assert_same_towers(whole, load_named(place.model, name))


@pytest.mark.parametrize("name", ["glm4-moe", "gemma4", "gemma4-moe"])
def test_qlora_plans_the_bytes_that_the_weights_take(place, checkpoint_of, name, monkeypatch):
    monkeypatch.setattr("trainready_runtime.models.families.family_of", lambda _: None)  # the generic path
    place.model, loaded, load = checkpoint_of(name), [], builder.ModelBuilder.load
    monkeypatch.setattr(
        builder.ModelBuilder, "load", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[0]
    )
    run = place.train(method="qlora", precision="bf16", **QUICK)
    weights = list(loaded[0].parameters())
    states = [weight.quant_state for weight in weights if hasattr(weight, "quant_state")]
    assert run.plan["quantized_parameters"] == sum(state.shape.numel() for state in states)
    held = sum(weight.nbytes for weight in weights) + sum(state.absmax.nbytes for state in states)
    assert run.plan["memory"]["weights"] == pytest.approx(held, rel=0.01)
    assert ("does not quantise experts" in json.dumps(run.of_kind("notice"))) == (name in MIXTURES)
