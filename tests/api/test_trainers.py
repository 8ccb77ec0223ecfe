"""transformers' and TRL's trainers log the same numbers with `accelerate` as without it, in fp32."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, DataCollatorForLanguageModeling, Trainer, TrainingArguments

import trainready
from tests.runtime.jobs import sums
from tests.runtime.running import DEVICE
from tests.runtime.tiny import config_of
from trainready_runtime.accelerate.trl_head import TrlHead
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.models import tiny

pytestmark = pytest.mark.filterwarnings("error:trainready")  # a fall back to transformers would hide a fault

FAMILIES = ["llama", "qwen3_5_text"]
ROWS = list(sums(12))
TIMINGS = ("runtime", "per_second", "time", "flos")


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model, pad_token="</s>")


@pytest.fixture
def calls(monkeypatch):
    """Counts the uses of our head and of the engine's generation."""
    counts = {"head": 0, "generate": 0}

    def count(owner, method, name):
        original = getattr(owner, method)

        def counted(*args):
            counts[name] += 1
            return original(*args)

        monkeypatch.setattr(owner, method, counted)

    count(TrlHead, "__call__", "head")
    count(Engine, "generate", "generate")
    return counts


@pytest.fixture
def arguments(tmp_path):
    return {
        "output_dir": str(tmp_path),
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "bf16": False,
        "use_cpu": DEVICE == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def lora_model(name):
    torch.manual_seed(0)
    config = config_of(name, vocab_size=257, eos_token_id=0, bos_token_id=0)
    adapters = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(tiny.build(config), adapters)
    tiny.randomize(model)
    return model


def assert_same_logs(model, make_trainer, *, accelerate_last=False):
    def logs(trainer):
        trainer.train()
        lines = trainer.state.log_history
        return [{name: x for name, x in line.items() if not name.endswith(TIMINGS)} for line in lines]

    fast = copy.deepcopy(model)
    trainer = make_trainer(fast if accelerate_last else trainready.accelerate(fast))
    if accelerate_last:
        trainready.accelerate(trainer.model)
    actual, expected = logs(trainer), logs(make_trainer(model))
    assert fast._trainready.runner
    assert all(line["grad_norm"] > 0 for line in expected if "grad_norm" in line)
    assert actual == [pytest.approx(line, rel=2e-3, abs=1e-5) for line in expected]


def test_transformers_trainer(tokenizer, arguments):
    rows = [tokenizer(row["prompt"] + row["completion"]) for row in ROWS]
    args = TrainingArguments(
        **arguments | {"save_strategy": "steps"}, eval_strategy="steps", neftune_noise_alpha=5
    )
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    assert_same_logs(lora_model("llama"), lambda model: Trainer(model, args, collator, rows, rows[:2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in FAMILIES),
        ("llama", {"packing": True, "max_length": 64, "eval_strategy": "steps"}),
        ("granite", {"padding_free": True, "max_length": None, "loss_type": "dft"}),
    ],
    ids=str,
)
def test_sft(name, options, tokenizer, arguments, calls):
    def make_trainer(model):
        data, args = Dataset.from_list(ROWS), trl.SFTConfig(**arguments, **options)
        return trl.SFTTrainer(model, args, None, data, data.take(2), tokenizer)

    assert_same_logs(lora_model(name), make_trainer, accelerate_last=name == "granite")
    assert calls["head"] >= 3


def test_trl_keeps_its_own_head_where_logits_are_capped(tokenizer, arguments, calls):
    def make_trainer(model):
        return trl.SFTTrainer(
            model, trl.SFTConfig(**arguments), None, Dataset.from_list(ROWS), None, tokenizer
        )

    assert_same_logs(lora_model("gemma2"), make_trainer)
    assert calls["head"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_dpo(name, tokenizer, arguments, calls):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no idea"} for row in ROWS]

    def make_trainer(model):
        args = trl.DPOConfig(**arguments | {"learning_rate": 1e-3})
        return trl.DPOTrainer(
            model, args=args, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer
        )

    assert_same_logs(lora_model(name), make_trainer)
    assert calls["head"] == 12  # the policy and the reference


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_grpo(name, tokenizer, arguments, calls):
    """The engine samples as `torch.multinomial` does, so one seed gives both the same completions."""

    def code_points(completions, **_):
        return [sum(map(ord, text)) % 97 / 97 for text in completions]

    def make_trainer(model):
        options = {"num_generations": 2, "max_completion_length": 5, "temperature": 0.7, "beta": 0.1}
        args = trl.GRPOConfig(**arguments | {"max_steps": 2}, **options)
        data = Dataset.from_list([{"prompt": row["prompt"]} for row in ROWS])
        return trl.GRPOTrainer(model, code_points, args, data, processing_class=tokenizer)

    assert_same_logs(lora_model(name), make_trainer)
    assert calls == {"head": 8, "generate": 2}


def test_the_entropy_has_a_gradient_for_an_entropy_bonus(calls):
    plain = lora_model("llama").to(DEVICE)
    fast = trainready.accelerate(copy.deepcopy(plain))
    tokens, results = torch.arange(20, device=DEVICE).view(2, 10), []
    for model in fast, plain:
        trl.trainer.utils.add_fused_lm_head(model.get_base_model(), 0.7, outputs=("log_probs", "entropy"))
        output = model(input_ids=tokens, labels=tokens, fused_lm_head=True)
        parameters = [each for each in model.parameters() if each.requires_grad]
        results.append(torch.autograd.grad(output.loss - output.entropy.square().mean(), parameters))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    assert calls["head"] == 1
