"""Times trainready, plain transformers with PEFT, and the hardware's limit, all in the same way."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from trainready_kernels.chunked_loss import IGNORED_LABEL
from trainready_runtime.bench.shapes import Shape
from trainready_runtime.core import devices
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.protocol import Device, Feature, RunPlan, Sample
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.corpus import prepare
from trainready_runtime.models.hub import find_model
from trainready_runtime.models.loading import load_tokenizer
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.ops.attention import Heads, HeadShape
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.batches import continued, pack
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.distributed import World
from trainready_runtime.train.run import train
from trainready_runtime.train.setup import Hardware

WARM_STEPS = 2
LEARNING_RATE = 2e-4


class Stopwatch:
    """Times from the end of one step to the end of the next, so that no overhead is missed.

    `when_warm` gets the time at which the first step ended. The timed steps begin when it returns.
    """

    def __init__(self, device: torch.device, when_warm: Callable[[float], None] = lambda _: None) -> None:
        self.device, self.when_warm = device, when_warm
        self.ends: list[float] = []
        self.losses: list[float] = []
        self.held: list[int] = []  # VRAM allocated between steps, which would show a leak
        self.start()

    def start(self) -> None:
        """Resets the peak memory. Call it once the model is loaded."""
        devices.release_memory(self.device)
        devices.reset_peak_memory(self.device)

    def step(self, loss: float | None = None) -> None:
        devices.synchronize(self.device)
        if len(self.ends) == WARM_STEPS - 1:
            self.when_warm(self.ends[0])
        self.ends.append(time.time())
        if loss is not None:
            self.losses.append(loss)
        self.peaks = {"peak_memory_bytes": devices.peak_memory_bytes(self.device)}
        if self.device.type == "cuda":
            self.held.append(torch.cuda.memory_allocated(self.device))
            self.peaks["peak_reserved_bytes"] = torch.cuda.max_memory_reserved(self.device)

    def metrics(self) -> dict[str, Any]:
        seconds = [end - start for start, end in pairwise(self.ends[WARM_STEPS - 1 :])]
        history = {"step_seconds": seconds, "losses": self.losses, "held_bytes": self.held}
        return {"seconds": statistics.median(seconds), **self.peaks, **history}


class _Done(Exception):
    """Ends the run after the timed steps, before it saves anything."""


class _TimingCallbacks(Callbacks):
    def __init__(self, watch: Stopwatch, steps: int, progress: Callable[[str], None]) -> None:
        self.watch, self.steps, self.progress = watch, steps, progress
        self.details: dict[str, Any] = {"notices": []}

    def on_memory_budget(self, device: torch.device, budget_bytes: int) -> None:
        devices.limit_memory(device, budget_bytes)

    def on_plan(self, plan: RunPlan, samples: list[Sample]) -> None:
        self.details["plan"] = f"{plan['micro_batch_tokens']} tokens at a time; {plan['memory_strategy']}"
        self.details["expected_memory_bytes"] = sum(plan["memory"].values())
        self.details["expected_step_seconds"] = plan["expected_step_seconds"]
        self.details["trained_parameters"] = plan["trained_parameters"]
        self.details["path"] = plan["path_reason"]

    def on_notice(self, message: str) -> None:
        self.details["notices"].append(message)

    def on_step(self, metrics: Mapping[str, float]) -> None:
        self.watch.step(metrics["loss"])
        self.details["tokens"] = metrics["tokens"]
        self.progress(f"trainready, step {len(self.watch.ends)} of {self.steps}")
        if len(self.watch.ends) == self.steps:
            raise _Done


def ours(
    settings: Settings,
    watch: Stopwatch,
    backend: Device,
    disabled: dict[Feature, str],
    *,
    unified: bool,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Times the steps of a real training run, as `trainready train` runs it."""
    assert settings.max_steps
    callbacks = _TimingCallbacks(watch, settings.max_steps, progress)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        steady = replace(
            settings,
            output=folder,
            learning_rate=LEARNING_RATE,
            schedule="constant",
            warmup=0,
            max_steps=10**6,
        )
        with suppress(_Done):
            train(steady, callbacks, hardware=Hardware(World.join(backend), unified, disabled))
    return watch.metrics() | callbacks.details


def tokenised(settings: Settings) -> list[dict[str, list[int]]]:
    """Returns our own tokenized rows for the baselines, sorted by length to minimize their padding."""
    tokenizer = load_tokenizer(find_model(settings.model, print))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        corpus = prepare(
            settings.data, tokenizer, settings, settings.max_length or 2**17, Path(folder), print
        )
        if len(corpus) != settings.batch_size:
            # The baselines train on all rows in each step, so they would do more work than we do.
            raise ValueError(f"the benchmark's data has {len(corpus)} rows, not {settings.batch_size}")
        examples = sorted((corpus[index].examples[0] for index in range(len(corpus))), key=len)
        labels = [
            torch.tensor(each.tokens).masked_fill(~torch.tensor(each.trained), IGNORED_LABEL)
            for each in examples
        ]
        return [
            {"input_ids": each.tokens.tolist(), "labels": own.tolist()}
            for each, own in zip(examples, labels, strict=True)
        ]


def transformers_and_peft(
    settings: Settings,
    watch: Stopwatch,
    compute: Compute,
    *,
    micro_batch: int,
    checkpointing: bool,
    progress: Callable[[str], None],
) -> dict[str, Any]:
    """Times transformers and PEFT in a plain loop with SDPA. Every step trains on all rows."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        settings.model, dtype=compute.dtype, device_map={"": compute.device}, use_kernels=False
    )
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = add_adapters(model, settings).train()
    parameters, rows = list(trained_parameters(model).values()), tokenised(settings)
    optimizer = torch.optim.AdamW(
        parameters, LEARNING_RATE, weight_decay=0.0, fused=compute.device.type in ("cpu", "cuda")
    )
    count = sum(label != IGNORED_LABEL for row in rows for label in row["labels"])

    def padded(start: int, column: str, filler: int) -> Tensor:
        some = [torch.tensor(row[column]) for row in rows[start : start + micro_batch]]
        return pad_sequence(some, batch_first=True, padding_value=filler).to(compute.device)

    batches = [
        (padded(start, "input_ids", 0), padded(start, "labels", IGNORED_LABEL))
        for start in range(0, len(rows), micro_batch)
    ]
    watch.start()
    for step in range(settings.max_steps or 0):
        total = torch.zeros((), device=compute.device)
        for tokens, labels in batches:
            with torch.autocast(compute.device.type, compute.dtype, enabled=compute.dtype != torch.float32):
                loss = model(input_ids=tokens, labels=labels, use_cache=False, num_items_in_batch=count).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        watch.step(float(total))
        progress(f"transformers and PEFT, step {step + 1} of {settings.max_steps}")
    return watch.metrics()


def limit(
    shape: Shape, rows: int, tokens: int, steps: int, compute: Compute, watch: Stopwatch
) -> dict[str, Any]:
    """Times only a Llama's frozen matmuls and attention, which no exact method can avoid.

    The inputs are random, since zeros would run faster.
    """

    def random_tensor(*size: int) -> Tensor:
        return torch.randn(size, device=compute.device, dtype=compute.dtype)

    config = shape.config()
    hidden, head_dim = config.hidden_size, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    attention = choose_attention(compute, [HeadShape(heads, kv_heads, head_dim)], tokens, triton=False)
    sizes = [
        (hidden + 2 * kv_heads * head_dim, hidden),
        (hidden, hidden),
        (2 * config.intermediate_size, hidden),
        (hidden, config.intermediate_size),
    ]
    # Three layers take turns, because a single one would stay in the cache.
    layers = [[0.02 * random_tensor(*size) for size in sizes] for _ in range(3)]
    head = 0.02 * random_tensor(config.vocab_size, hidden)
    inputs = {count: random_tensor(tokens, count) for size in (*sizes, head.shape) for count in size}
    qkv = [random_tensor(tokens, count, head_dim).requires_grad_() for count in (heads, kv_heads, kv_heads)]
    batch = pack([continued([0], [0] * tokens)]).to(compute.device)

    def forward_and_backward(weight: Tensor) -> None:
        torch.mm(inputs[weight.shape[1]], weight.T)
        torch.mm(inputs[weight.shape[0]], weight)

    for _ in range(steps):
        for _ in range(rows):
            forward_and_backward(head)
            for layer in range(config.num_hidden_layers):
                for weight in layers[layer % len(layers)]:
                    forward_and_backward(weight)
                attended = attention(batch, Heads(layer, head_dim**-0.5), *qkv)
                torch.autograd.grad(attended, qkv, inputs[hidden].view(attended.shape))
        watch.step()
    return {"seconds": watch.metrics()["seconds"]}
