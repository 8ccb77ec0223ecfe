"""Runs one contender for training.py, as `peers.py KIND BACKEND START_TIME`.

It imports the contender's libraries, reads a JSON request from stdin, and warms up. It says so on stdout, and
waits for another line. Then it runs the timed steps, and writes the metrics.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainready_runtime.core import imports
from trainready_runtime.core.errors import Failure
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
    "unsloth-images": ("unsloth", "trl.trainer.sft_trainer"),
    "liger": ("liger_kernel.transformers",),
    "trl": ("trl.trainer.grpo_trainer",),
    "accelerate": ("trl.trainer.sft_trainer",),
}


def run_trainer(trainer: Any, watch: Stopwatch) -> dict[str, Any]:
    """Trains, and returns the stopwatch's metrics and the loss of each step."""
    from transformers import TrainerCallback

    class Tick(TrainerCallback):
        def on_step_end(self, *arguments: Any, **options: Any) -> None:
            watch.step()

    trainer.add_callback(Tick())
    watch.start()
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    trained = sum(each.numel() for each in trainer.model.parameters() if each.requires_grad)
    return watch.metrics() | {"losses": losses, "trained_parameters": trained}


def trainer_options(settings: Settings, rows: int, micro_batch: int) -> dict[str, Any]:
    return {
        "output_dir": "out",
        "max_steps": settings.max_steps,
        "learning_rate": 2e-4,
        "weight_decay": 0.0,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": True,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def unsloth(
    settings: Settings, watch: Stopwatch, micro_batch: int, checkpointing: bool = True
) -> dict[str, Any]:
    """Times Unsloth's `SFTTrainer`, as its notebooks set it up."""
    import torch

    from trainready_runtime.bench.contenders import tokenised

    package, trl, datasets = map(importlib.import_module, ("unsloth", "trl", "datasets"))
    checkpointing_mode = "unsloth" if checkpointing else False
    model, tokenizer = package.FastLanguageModel.from_pretrained(
        settings.model,
        max_seq_length=settings.max_length,
        dtype=torch.bfloat16,
        load_in_4bit=settings.method == "qlora",
        use_gradient_checkpointing=checkpointing_mode,
    )
    model = package.FastLanguageModel.get_peft_model(
        model,
        r=settings.rank,
        lora_alpha=2 * settings.rank,
        lora_dropout=0,
        target_modules=UNSLOTH_TARGETS,
        use_gradient_checkpointing=checkpointing_mode,
    )
    rows = tokenised(settings)
    options = trainer_options(settings, settings.batch_size, micro_batch)
    if micro_batch > 1 and len({len(row["input_ids"]) for row in rows}) == 1:
        options["padding_free"] = False  # with no padding to remove, Unsloth is faster without it
    trainer = trl.SFTTrainer(
        model=model,
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_list(rows),
        args=trl.SFTConfig(**options, max_length=settings.max_length, gradient_checkpointing=checkpointing),
    )
    padding = "padding-free on" if trainer.args.padding_free else "padding-free off"
    return run_trainer(trainer, watch) | {"plan": f"{padding}, {unsloth_attention()}"}


def unsloth_images(settings: Settings, watch: Stopwatch, micro_batch: int) -> dict[str, Any]:
    """Times Unsloth on rows with images, with the vision tower frozen and the images at their own size."""
    import torch

    package, trl = map(importlib.import_module, ("unsloth", "trl"))
    model, processor = package.FastVisionModel.from_pretrained(
        settings.model,
        max_seq_length=settings.max_length,
        dtype=torch.bfloat16,
        load_in_4bit=False,
        use_gradient_checkpointing="unsloth",
    )
    model = package.FastVisionModel.get_peft_model(
        model, r=settings.rank, lora_alpha=2 * settings.rank, lora_dropout=0, finetune_vision_layers=False
    )
    file = Path(str(settings.data))
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    for row in rows:
        image_part = row["messages"][0]["content"][0]
        image_part["image"] = str(file.with_name(image_part["image"]))
    collator = importlib.import_module("unsloth.trainer").UnslothVisionDataCollator
    config = trl.SFTConfig(
        **trainer_options(settings, settings.batch_size, micro_batch),
        max_length=settings.max_length,
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    trainer = trl.SFTTrainer(
        model=model,
        processing_class=processor,
        data_collator=collator(model, processor, resize="max"),
        train_dataset=rows,
        args=config,
    )
    return run_trainer(trainer, watch)


def unsloth_attention() -> str:
    """Returns the name of the attention implementation that Unsloth uses here."""
    dispatch = importlib.import_module("unsloth.utils.attention_dispatch")
    if dispatch.HAS_FLASH_ATTENTION:
        return "FlashAttention"
    return "xformers" if dispatch.HAS_XFORMERS else "SDPA"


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
    """Times TRL's `GRPOTrainer` with a LoRA adapter."""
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
    trainer = trl.GRPOTrainer(settings.model, rewards["varied"], config, data, peft_config=adapters)
    return run_trainer(trainer, watch)


def make_subjects(request: dict[str, Any], backend: Any) -> None:
    """Writes the table's model, unless it is there already, and its data."""
    from benchmarks import image_subjects
    from trainready_runtime.bench import shapes, subjects
    from trainready_runtime.core import devices

    device = devices.torch_device(backend)
    shape, model, file = shapes.SHAPES[request["shape"]], Path(request["model"]), Path(request["file"])
    is_new = not (model / "tokenizer.json").exists()
    if request["data"] == "images":
        if is_new:
            image_subjects.write_model(shape, model, device)
        image_subjects.write_data(file, request["rows"] * request["steps"], request["tokens"])
    else:
        if is_new:
            subjects.write_model(shape, model, device)
        subjects.write_data(shape, file, request["data"], request["rows"], request["tokens"])


def contend(
    kind: str, backend: Any, request: dict[str, Any], when_warm: Callable[[float], None]
) -> dict[str, Any]:
    """Runs the request, and returns the metrics."""
    import torch

    from trainready_runtime.bench import contenders, shapes
    from trainready_runtime.core import devices

    device = devices.torch_device(backend)
    shape = shapes.SHAPES[request["shape"]]
    options = request.get("options", {})
    dtype = torch.bfloat16 if devices.has_bf16(device) else torch.float32
    compute = devices.Compute(device, dtype, True)
    model, watch = Path(request["model"]), contenders.Stopwatch(device, when_warm)
    longest = request["tokens"] * (1 if request["data"] in ("text", "images") else 4)
    settings = Settings(
        str(model),
        request["file"],
        batch_size=request["rows"],
        max_steps=request["steps"],
        max_length=longest,
        **request["settings"],
    )
    if kind == "ours":
        if settings.method == "grpo":
            reward_file = Path(tempfile.mkdtemp(dir=Path.cwd()), "varied.py")
            reward_file.write_text(REWARD)
            options["reward"] = (str(reward_file),)
        result = contenders.ours(
            replace(settings, **options), watch, backend, {}, unified=False, progress=print
        )
    elif kind == "accelerate":
        result = accelerated_sft(settings, watch, **options)
    elif kind == "limit":
        result = contenders.limit(shape, request["rows"], request["tokens"], request["steps"], compute, watch)
    elif kind in ("peft", "liger"):
        if kind == "liger":
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_llama()
        result = contenders.transformers_and_peft(settings, watch, compute, **options, progress=print)
    elif kind == "unsloth":
        result = unsloth(settings, watch, **options)
    elif kind == "unsloth-images":
        result = unsloth_images(settings, watch, **options)
    else:
        result = trl_grpo(settings, watch)
    return result | {"peak_host_bytes": devices.peak_memory_bytes(torch.device("cpu"))}


def main(kind: str, backend: Any, started: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print goes to the log
    os.environ.update(HF_HUB_OFFLINE="1", UNSLOTH_DISABLE_STATISTICS="1")
    if kind in ("ours", "make", "limit"):
        imports.import_for_training(backend, (), unified=False)
    for module in (*FIRST_IMPORTS.get(kind, ()), "trainready_runtime.bench.contenders"):
        importlib.import_module(module)
    importing = float(started), time.time()
    request = json.loads(input())
    requested_at, uncached = time.time(), []

    def wait_for_turn(first_step_end: float) -> None:
        start_up = importing, (requested_at, first_step_end)
        print(json.dumps({"start_up": start_up}), file=results, flush=True)
        input()
        if request["uncached"]:
            uncached.append(importlib.import_module("benchmarks.page_cache").Uncached(Path(request["model"])))

    result = {}
    if kind == "make":
        for table in request["tables"]:
            make_subjects(table, backend)
    else:
        result = contend(kind, backend, request, wait_for_turn)
    if uncached:
        result |= uncached[0].metrics(len(result["step_seconds"]))
    print(json.dumps(result), file=results, flush=True)
    os._exit(0)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])  # for the package `benchmarks`
    try:
        main(*sys.argv[1:])
    except Failure as failure:  # the table shows only the log's last line
        sys.exit(f"{failure.cause}; {failure.hint}" if failure.hint else failure.cause)
