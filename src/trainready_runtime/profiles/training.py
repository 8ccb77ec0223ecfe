"""Checks training stacks: each trains a few steps, in which the loss must fall."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.core.errors import Failure
from trainready_runtime.profiles.judging import WORDS, require_falling_loss, tiny_model

MODEL = Path("model")
STEPS = 8


def trl(device: torch.device) -> str:
    tiny_model(MODEL)
    adapters = import_module("peft").LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(MODEL)
    return _fine_tune("SFTTrainer", device, str(MODEL), processing_class=tokenizer, peft_config=adapters)


def unsloth(device: torch.device) -> str:
    fast = import_module("unsloth").FastLanguageModel  # before transformers, which it patches
    tiny_model(MODEL)
    model, tokenizer = fast.from_pretrained(str(MODEL.absolute()), max_seq_length=64, load_in_4bit=False)
    model = fast.get_peft_model(model, r=16, lora_alpha=32)
    half = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(model.dtype)
    return _fine_tune("Unsloth's LoRA", device, model, half, processing_class=tokenizer)


def _fine_tune(
    what: str, device: torch.device, model: Any, half: str | None = None, **trainer_options: Any
) -> str:
    """Trains with TRL's SFTTrainer. `half` is `bf16` or `fp16`."""
    library = import_module("trl")
    rows = import_module("datasets").Dataset.from_dict({"text": [" ".join(WORDS)] * 64})
    settings = library.SFTConfig(
        output_dir="run",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=1,
        learning_rate=5e-3,
        warmup_steps=0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=device.type == "cpu",
        bf16=half == "bf16",
        fp16=half == "fp16",
        dataset_num_proc=None,
    )
    settings._n_gpu = min(settings.n_gpu, 1)  # else several GPUs would each get a copy
    trainer = library.SFTTrainer(model=model, args=settings, train_dataset=rows, **trainer_options)
    return _train(what, trainer, device)


def _train(what: str, trainer: Any, device: torch.device) -> str:
    """Runs one of transformers' trainers, and checks the device and the loss."""
    trainer.train()
    found = next(trainer.model.parameters()).device.type
    if found != device.type:
        raise Failure(f"{what} trained on {found}, and not on {device.type}")
    return require_falling_loss(what, [line["loss"] for line in trainer.state.log_history if "loss" in line])


def sentence_transformers(device: torch.device) -> str:
    """Trains embeddings to match pairs of unrelated words, with the other pairs as negatives."""
    library = import_module("sentence_transformers")
    tiny_model(MODEL)
    model = library.SentenceTransformer(str(MODEL), device=str(device))
    rows = import_module("datasets").Dataset.from_dict({"anchor": WORDS[:6], "positive": WORDS[6:12]})
    settings = library.SentenceTransformerTrainingArguments(
        output_dir="run",
        max_steps=STEPS,
        per_device_train_batch_size=len(rows),
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=device.type == "cpu",
    )
    settings._n_gpu = min(settings.n_gpu, 1)  # else several GPUs would each get a copy
    loss = import_module("sentence_transformers.sentence_transformer.losses").MultipleNegativesRankingLoss(
        model
    )
    trainer = library.SentenceTransformerTrainer(model=model, args=settings, train_dataset=rows, loss=loss)
    return _train("SentenceTransformerTrainer", trainer, device)


def jax(device: torch.device) -> str:
    # Without a named platform, JAX would fall back to the CPU with only a warning.
    if device.type == "cuda" and os.name != "nt":
        os.environ["JAX_PLATFORMS"] = "rocm" if torch.version.hip else "cuda"
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
    library = import_module("jax")
    inputs = library.random.normal(library.random.key(0), (64, 16))
    targets, weights = inputs.sum(1), library.numpy.zeros(16)
    step = library.jit(library.value_and_grad(lambda w: ((inputs @ w - targets) ** 2).mean()))
    losses = []
    for _ in range(STEPS):
        loss, gradient = step(weights)
        weights -= 0.1 * gradient
        losses.append(float(loss))
    return require_falling_loss(f"a compiled gradient descent on {weights.device}", losses)


def megatron(device: torch.device) -> str:
    core = "megatron.core"
    rendezvous = Path("meeting").absolute().as_uri()
    torch.distributed.init_process_group("nccl", rendezvous, rank=0, world_size=1)
    import_module(f"{core}.parallel_state").initialize_model_parallel(1, 1)
    import_module(f"{core}.tensor_parallel.random").model_parallel_cuda_manual_seed(0)
    config = import_module(f"{core}.transformer.transformer_config").TransformerConfig(
        num_layers=2, hidden_size=64, num_attention_heads=4, use_cpu_initialization=True
    )
    layers = import_module(f"{core}.models.gpt.gpt_layer_specs").get_gpt_layer_local_spec()
    model = import_module(f"{core}.models.gpt.gpt_model").GPTModel(config, layers, 128, 16).to(device)
    tokens = torch.arange(16, device=device)[None]
    causal_mask = torch.ones(1, 1, 16, 16, dtype=torch.bool, device=device).triu(1)
    optimizer, losses = torch.optim.Adam(model.parameters(), 5e-3), []
    for _ in range(STEPS):
        loss = model(tokens, tokens, causal_mask, labels=tokens + 1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    torch.distributed.destroy_process_group()
    return require_falling_loss("a GPT of Megatron Core", losses)
