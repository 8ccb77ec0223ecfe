"""One contender of training.py: `KIND BACKEND STARTED`, an order on stdin, figures on stdout."""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainready_runtime.core import imports
from trainready_runtime.core.settings import Settings

if TYPE_CHECKING:
    from trainready_runtime.bench.contenders import Stopwatch

REWARD = (
    "def varied(completions, **columns):\n    return [hash(str(each)) % 100 / 100 for each in completions]\n"
)
# The last three are those of Qwen3.5's DeltaNet layers.
UNSLOTH_TARGETS = [
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("in_proj_qkv", "in_proj_z", "out_proj"),
]
FIRST_IMPORTS = {
    "unsloth": ("unsloth", "trl.trainer.sft_trainer"),
    "liger": ("liger_kernel.transformers",),
    "trl": ("trl.trainer.grpo_trainer",),
    "accelerate": ("trl.trainer.sft_trainer",),
}


def run_trainer(trainer: Any, watch: Stopwatch) -> dict[str, Any]:
    from transformers import TrainerCallback

    class Tick(TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            watch.step()

    trainer.add_callback(Tick())
    watch.start()
    trainer.train()
    return watch.metrics() | {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line]
    }


def trainer_options(settings: Settings, rows: int, micro_batch: int) -> dict[str, Any]:
    return {
        "output_dir": "out", "max_steps": settings.max_steps, "learning_rate": 2e-4, "weight_decay": 0.0,
        "per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": rows // micro_batch,
        "lr_scheduler_type": "constant", "optim": "adamw_torch_fused", "bf16": True, "logging_steps": 1,
        "save_strategy": "no", "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip


def unsloth(
    settings: Settings, watch: Stopwatch, micro_batch: int, checkpointing: bool = True
) -> dict[str, Any]:
    """The faster of padding-free on and off."""
    import torch

    from trainready_runtime.bench.contenders import tokenised

    package, trl, datasets = map(importlib.import_module, ("unsloth", "trl", "datasets"))
    mode = {"use_gradient_checkpointing": checkpointing and "unsloth"}
    model, tokenizer = package.FastLanguageModel.from_pretrained(
        settings.model,
        max_seq_length=settings.max_length,
        dtype=torch.bfloat16,
        load_in_4bit=settings.method == "qlora",
        **mode,
    )
    model = package.FastLanguageModel.get_peft_model(
        model,
        r=settings.rank,
        lora_alpha=2 * settings.rank,
        lora_dropout=0,
        target_modules=UNSLOTH_TARGETS,
        **mode,
    )
    data, results, first_ends = datasets.Dataset.from_list(tokenised(settings)), {}, []
    for padding_free in (True, False)[: 1 + (micro_batch > 1)]:
        options = trainer_options(settings, settings.batch_size, micro_batch)
        config = trl.SFTConfig(
            **options,
            max_length=settings.max_length,
            gradient_checkpointing=checkpointing,
            **({} if padding_free else {"padding_free": False}),
        )
        trainer = trl.SFTTrainer(model=model, processing_class=tokenizer, train_dataset=data, args=config)
        watch.ends = []
        results[f"padding-free {'on' if trainer.args.padding_free else 'off'}"] = run_trainer(trainer, watch)
        print(results, flush=True)  # into the log, which is all that a run that is cut short leaves
        first_ends.append(watch.ends[0])
        del trainer
        gc.collect()
    watch.ends = first_ends
    dispatch = importlib.import_module("unsloth.utils.attention_dispatch")
    attention = (
        "FlashAttention" if dispatch.HAS_FLASH_ATTENTION else "xformers" if dispatch.HAS_XFORMERS else "SDPA"
    )
    best = min(results, key=lambda name: results[name]["seconds"])
    return results[best] | {"plan": f"{best}, {attention}", "all": results}


def accelerated_sft(settings: Settings, watch: Stopwatch, micro_batch: int) -> dict[str, Any]:
    """Times an ordinary `SFTTrainer` script, with the one line that `accelerate` adds."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import trainready
    from trainready_runtime.bench.contenders import tokenised

    trl, datasets = map(importlib.import_module, ("trl", "datasets"))
    base = AutoModelForCausalLM.from_pretrained(
        settings.model, dtype="bfloat16", device_map=watch.device, use_kernels=False
    )
    adapters = LoraConfig(
        r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    options = trainer_options(settings, settings.batch_size, micro_batch)
    trainer = trl.SFTTrainer(
        model=trainready.accelerate(get_peft_model(base, adapters)),
        processing_class=AutoTokenizer.from_pretrained(settings.model),
        train_dataset=datasets.Dataset.from_list(tokenised(settings)),
        args=trl.SFTConfig(**options, max_length=settings.max_length, use_cpu=watch.device.type == "cpu"),
    )
    return run_trainer(trainer, watch) | {"plan": f"{micro_batch} rows at a time"}


def trl_grpo(settings: Settings, watch: Stopwatch) -> dict[str, Any]:
    from peft import LoraConfig

    trl, datasets = map(importlib.import_module, ("trl", "datasets"))
    rewards: dict[str, Any] = {}
    exec(REWARD, rewards)
    lines = Path(str(settings.data)).read_text().splitlines()
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["prompt"]}]} for line in lines]
    config = trl.GRPOConfig(
        **trainer_options(settings, settings.batch_size * settings.generations, settings.generations),
        num_generations=settings.generations,
        max_completion_length=settings.max_new_tokens,
        model_init_kwargs={"dtype": "bfloat16"},
    )
    adapters = LoraConfig(
        r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    data = datasets.Dataset.from_list(rows)
    return run_trainer(
        trl.GRPOTrainer(settings.model, rewards["varied"], config, data, peft_config=adapters), watch
    )


def contend(kind: str, backend: Any, order: dict[str, Any]) -> tuple[dict[str, Any], list[float]]:
    import torch

    from trainready_runtime.bench import contenders, shapes, subjects
    from trainready_runtime.core import devices

    device, shape, options = (
        devices.torch_device(backend),
        shapes.SHAPES[order["shape"]],
        order.get("options", {}),
    )
    compute = devices.Compute(device, torch.bfloat16 if devices.has_bf16(device) else torch.float32, True)
    model, watch = Path(order["model"]), contenders.Stopwatch(device)
    longest = order["tokens"] * (1 if order["data"] == "text" else 4)
    settings = Settings(
        str(model),
        order["file"],
        batch_size=order["rows"],
        max_steps=order["steps"],
        max_length=longest,
        **order["settings"],
    )
    if kind == "make":
        if not (model / "tokenizer.json").exists():
            subjects.write_model(shape, model, device)
        subjects.write_data(shape, Path(order["file"]), order["data"], order["rows"], order["tokens"])
        return {}, []
    if kind == "ours":
        if settings.method == "grpo":
            (file := Path(tempfile.mkdtemp(dir=Path.cwd()), "varied.py")).write_text(REWARD)
            options["reward"] = (str(file),)
        result = contenders.ours(
            replace(settings, **options), watch, backend, {}, unified=False, progress=print
        )
    elif kind == "accelerate":
        result = accelerated_sft(settings, watch, **options)
    elif kind == "limit":
        result = contenders.limit(shape, order["rows"], order["tokens"], order["steps"], compute)
    elif kind in ("peft", "liger"):
        if kind == "liger":
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
        result = contenders.transformers_and_peft(settings, watch, compute, **options, progress=print)
    else:
        result = unsloth(settings, watch, **options) if kind == "unsloth" else trl_grpo(settings, watch)
    return result, watch.ends


def main(kind: str, backend: Any, started: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    if kind in ("ours", "make", "limit"):
        imports.import_for_training(backend, (), unified=False)
    for module in (*FIRST_IMPORTS.get(kind, ()), "trainready_runtime.bench.contenders"):
        importlib.import_module(module)
    importing = time.time() - float(started)
    order = json.load(sys.stdin)
    ordered = time.time()
    result, ends = contend(kind, backend, order)
    if ends:
        result |= {"import_seconds": importing, "start_seconds": importing + ends[0] - ordered}
    print(json.dumps(result), file=results, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
