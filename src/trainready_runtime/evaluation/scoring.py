"""Loads one model as training would, and computes its losses and its answers on the held-out rows."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from trainready_runtime.backends.base import Backend, Sampling
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import release_memory, trim_host_memory
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.evaluation import Subject
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.evaluation.held_out import HeldOut
from trainready_runtime.evaluation.planning import plan_inference
from trainready_runtime.models import earlier_adapter
from trainready_runtime.models.hub import fetch_weights, find_model
from trainready_runtime.train.builder import ModelBuilder
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.model_plan import ModelPlan, plan_model
from trainready_runtime.train.objectives.base import batch_of
from trainready_runtime.train.setup import Hardware

_ROWS_AT_A_TIME = 32


@dataclass(frozen=True)
class Outputs:
    losses: NDArray[np.float64]  # [rows, examples of a row], each summed over its trained tokens
    tokens: NDArray[np.float64]  # how many those are
    completions: list[list[int]]


def plan_subject(subject: Subject, settings: Settings, hardware: Hardware, callbacks: Callbacks) -> ModelPlan:
    """Checks a model without loading it.

    One without an adapter gets a new one, which adds nothing, so that it can use the engine too.
    """
    if subject["adapter"]:
        earlier_adapter.require_plain_lora(Path(subject["adapter"]))
    settings = replace(
        settings,
        model=subject["model"],
        from_adapter=subject["adapter"],
        four_bit=subject["four_bit"],
        rank=settings.rank if subject["adapter"] else 1,
        generations=1,
        batch_size=_ROWS_AT_A_TIME,
    )
    files = find_model(
        subject["model"],
        callbacks.on_progress,
        trust_remote_code=settings.trust_remote_code,
        revision=subject["revision"],
        already_trained=True,
    )
    return plan_model(files, settings, hardware.disabled, None)


@dataclass(frozen=True)
class Scorer:
    """Runs one model at a time, so a comparison takes no more memory than one model does."""

    held_out: HeldOut
    answered: int  # how many of the prompts to answer
    end_tokens: tuple[int, ...]
    hardware: Hardware
    callbacks: Callbacks
    scratch: Path

    def plan(self, model: ModelPlan, *, tell_of_disk: bool = True) -> tuple[ModelBuilder, MemoryPlan]:
        """Raises if the model cannot fit. Plan both models first, so that no refusal comes after scoring."""
        fetch_weights(model.files, self.callbacks.on_progress)
        return plan_inference(model, self.held_out, self.hardware, self.callbacks, self.scratch, tell_of_disk)

    def run(self, builder: ModelBuilder, memory: MemoryPlan, label: str) -> Outputs:
        try:
            return self._run(builder, memory, label)
        finally:
            gc.collect()
            release_memory(self.hardware.world.device)
            trim_host_memory()

    def _run(self, builder: ModelBuilder, memory: MemoryPlan, label: str) -> Outputs:
        self.callbacks.on_progress(f"loading the {label} model")
        loaded = builder.load(on_host=bool(memory.offloaded_layers))
        backend = builder.build_backend(loaded, memory, self.hardware.world)
        with torch.no_grad():
            losses, tokens = self._losses(backend, self.held_out.scored, label)
            if not np.isfinite(losses).all():
                cause = f"the {label} model's loss is not finite in {builder.precision}"
                hint = "try `--precision fp32`; if that fails too, its weights have diverged"
                raise Failure(cause, blame="input", hint=hint)
            sampling = Sampling(builder.settings.max_new_tokens, 0.0, self.end_tokens)
            return Outputs(losses, tokens, self._answers(backend, sampling, memory.generated_rows, label))

    def _losses(
        self, backend: Backend, corpus: Corpus | None, label: str
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        if corpus is None:
            return np.empty((0, 1)), np.empty((0, 1))
        shape = len(corpus), len(corpus[0].examples)
        losses, tokens = np.empty(shape), np.empty(shape)
        for chunk in _chunks(len(corpus), _ROWS_AT_A_TIME):
            self.callbacks.on_progress(f"scoring the {label} model: {chunk[0]:,} of {len(corpus):,} rows")
            rows = [corpus[index] for index in chunk]
            index_of = dict(zip(map(id, rows), chunk, strict=True))  # micro-batches reorder the rows
            for group in backend.groups(rows):
                batch, indexes = batch_of(group), [index_of[id(row)] for row in group]
                per_token = backend.losses(batch, per_token=True).cpu().double()
                sums = [float(each.sum()) for each in torch.split(per_token, list(batch.target_counts))]
                losses[indexes] = np.reshape(sums, (len(group), -1))
                tokens[indexes] = np.reshape(batch.target_counts, (len(group), -1))
        return losses, tokens

    def _answers(self, backend: Backend, sampling: Sampling, batch_size: int, label: str) -> list[list[int]]:
        prompts = self.held_out.prompts
        if prompts is None:
            return []
        completions = []
        for chunk in _chunks(self.answered, batch_size):
            self.callbacks.on_progress(f"asking the {label} model: {chunk[0]:,} of {self.answered:,} prompts")
            examples = [prompts[index].examples[0] for index in chunk]
            tokens, images = [each.tokens.tolist() for each in examples], [each.images for each in examples]
            completions += backend.generate(tokens, sampling, images)
        return completions


def _chunks(count: int, size: int) -> Sequence[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]
