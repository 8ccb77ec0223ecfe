"""The checks on a whole model: its gradients, its training, and its saved adapter."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from trainready_kernels import Operations, reference_operations
from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import DTYPE_NAMES, Compute, free_host_memory_bytes
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.events import Events
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.families import find_spec
from trainready_runtime.models.loading import load_config, load_model, meta_model
from trainready_runtime.models.lora import add_adapters, trained_parameters
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.train.builder import ModelBuilder, choose_backend
from trainready_runtime.train.distributed import World
from trainready_runtime.train.objectives.base import batch_of
from trainready_runtime.train.trainer import FP16_FIRST_SCALE, Trainer
from trainready_runtime.verify.compare import relative_error, worst
from trainready_runtime.verify.device import check_placement
from trainready_runtime.verify.generation import check_generation
from trainready_runtime.verify.grading import Deviation, Skip
from trainready_runtime.verify.smoke_model import BUILT_IN, SmokeModel

# Rounding errors add up with depth, so one tolerance can serve all models only at one depth.
COMPARED_LAYERS = 2
GRADIENT_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2.0**-6, torch.bfloat16: 2.0**-3}
RELOAD_TOLERANCE = 1e-5
MAX_LOSS_RATIO = 0.8
# Real models learn at different speeds, so their loss only has to fall by more than rounding.
MAX_LOSS_RATIO_OF_REAL_MODEL = 0.999
MIN_STEPS, MAX_STEPS = 5, 30
FOUR_BIT_STEPS = 3
SETTINGS = Settings(rank=8)


class FineTune:
    """The smoke fine-tune. Its checks run in the order they are defined, and later ones reuse the model."""

    def __init__(
        self, smoke_model: SmokeModel, compute: Compute, operations: Operations, events: Events
    ) -> None:
        self.smoke_model, self.compute, self.events = smoke_model, compute, events
        self.world, self.batch = World(compute.device), batch_of(smoke_model.rows)
        spec, _ = find_spec(meta_model(load_config(smoke_model.files.folder)))
        backend_name = choose_backend(spec, SETTINGS, compute.device)
        triton = operations != reference_operations()
        attention = choose_attention(compute, spec.head_shapes, triton=triton) if spec else Attention()
        self.builder = ModelBuilder(smoke_model.files, SETTINGS, compute, operations, attention, backend_name)

    def check_gradients(self) -> Deviation:
        """Compares our gradients on the device with plain transformers' and PEFT's in fp32 on the CPU."""
        self._require_ram("the fp32 reference", 8, COMPARED_LAYERS)  # beside two 16-bit copies
        tested = self.builder.load(layers=COMPARED_LAYERS)
        # The same rounded weights, so that only the computation differs.
        on_cpu = Compute(torch.device("cpu"), self.compute.dtype, fused_attention=False)
        reference = add_adapters(
            load_model(self.smoke_model.files.folder, on_cpu, layers=COMPARED_LAYERS), SETTINGS
        ).float()
        with torch.no_grad():
            tested_parameters = trained_parameters(tested)
            for name, parameter in trained_parameters(reference).items():
                if "lora_B" in name:  # starts at zero, which would make every gradient of A zero
                    parameter.normal_(std=0.02)
                tested_parameters[name].copy_(parameter)

        scale = FP16_FIRST_SCALE if self.compute.dtype == torch.float16 else 1.0
        actual = self._loss_and_gradients(tested, self._backend(tested).losses(self.batch), scale)
        rows = [torch.from_numpy(row.examples[0].tokens)[None] for row in self.smoke_model.rows]
        loss: Any = sum(
            reference(input_ids=row, labels=row, use_cache=False).loss * (row.numel() - 1) for row in rows
        )
        tolerance, precision = GRADIENT_TOLERANCE[self.compute.dtype], DTYPE_NAMES[self.compute.dtype]
        return worst(
            Deviation(relative_error(actual.get(name), value), tolerance, f"{name} in {precision}")
            for name, value in self._loss_and_gradients(reference, loss, 1.0).items()
        )

    def check_placement(self) -> None:
        """Loads the model, and checks that the adapters and the loss are on the planned device."""
        if self.compute.device.type == "cpu":  # a GPU refuses what does not fit; a CPU would swap for hours
            self._require_ram("the model", self.compute.dtype.itemsize, None)
        self._model = self.builder.load()
        self._trained = self._backend(self._model)
        if self.compute.device.type != "cpu" and self.builder.backend_name == "generic":
            self.events.facts(kernels="reference")  # only the loss runs on a Triton kernel
        if self._model.config._attn_implementation == "eager":
            self.events.facts(attention="math")
        with torch.no_grad():
            tensors = {f"`{name}`": x for name, x in trained_parameters(self._model).items()}
            check_placement(tensors | {"the loss": self._trained.losses(self.batch)}, self.compute.device)

    def check_training(self) -> Deviation:
        """Trains a few steps, and checks that the loss falls."""
        steps: list[dict[str, Any]] = []
        for step in self._train(self._model, self._trained, MAX_STEPS):
            steps.append(step)
            self.events.send(
                {
                    "event": "step",
                    "step": step["step"],
                    "loss": step["loss"],
                    "tokens": step["tokens"],
                    "tokens_per_second": step["tokens_per_second"],
                    "peak_memory_bytes": step["peak_memory_bytes"],
                }
            )
            if len(steps) >= MIN_STEPS and step["loss"] <= MAX_LOSS_RATIO * steps[0]["loss"]:
                break
        warm = steps[1:]  # the first step compiles kernels
        self.events.facts(
            tokens_per_second=sum(step["tokens"] for step in warm) / sum(step["seconds"] for step in warm),
            peak_memory_bytes=warm[-1]["peak_memory_bytes"],
        )
        first, last = steps[0]["loss"], steps[-1]["loss"]
        self._first_loss = first
        history = f"it went from {first:.3g} to {last:.3g} in {len(steps)} steps"
        if self.smoke_model.files.name == BUILT_IN:
            limit, message = MAX_LOSS_RATIO, f"the loss did not fall by a fifth: {history}"
        else:
            limit, message = MAX_LOSS_RATIO_OF_REAL_MODEL, f"the loss did not fall: {history}"
        return Deviation(last / first, limit, "the loss", message)

    @torch.no_grad()
    def check_reload(self, folder: Path) -> Deviation:
        """Saves the adapter, reloads it with PEFT and compares the losses.

        Both sides run the same code, so only the files can differ.
        """
        trained = self._trained.losses(self.batch, per_token=True).cpu()
        folder.mkdir()
        self.builder.save(
            self._model, self.builder.gather(self._model, self.world, final=True), folder, final=True
        )
        del self._model, self._trained
        gc.collect()  # two copies of a large model may not fit
        base = load_model(
            self.smoke_model.files.folder, self.compute, as_stored=self.builder.backend_name == "engine"
        )
        reloaded = PeftModel.from_pretrained(base, str(folder), torch_device="cpu")
        error = relative_error(self._backend(reloaded).losses(self.batch, per_token=True), trained)
        return Deviation(error, RELOAD_TOLERANCE, "the output of the saved and reloaded adapter")

    def check_four_bit_steps(self) -> None:
        """Trains a few QLoRA steps, and checks that the loss falls."""
        builder = replace(self.builder, four_bit=True)
        model = builder.load()
        backend = builder.build_backend(model, MemoryPlan(), self.world)
        losses = []
        for step in self._train(model, backend, FOUR_BIT_STEPS):
            losses.append(step["loss"])
            self.events.progress(f"4-bit step {step['step']} of {FOUR_BIT_STEPS}")
        if losses[0] == self._first_loss:
            raise Failure("the model was loaded with no layer in 4 bits")
        if losses[-1] >= losses[0]:
            raise Failure(f"in 4 bits the loss did not fall: from {losses[0]:.3g} to {losses[-1]:.3g}")

    def check_generation(self) -> Deviation:
        """Checks generation on the untrained model, whose next token depends on the whole context."""
        return check_generation(self._backend(self.builder.load()), self.smoke_model.rows)

    def _backend(self, model: Any) -> Backend:
        return self.builder.build_backend(model, MemoryPlan(), self.world)

    def _require_ram(self, what: str, bytes_per_parameter: int, layers: int | None) -> None:
        """Raises if RAM is too short: Skip for a model cut to `layers`, and Failure for the whole model."""
        config = load_config(self.smoke_model.files.folder, layers=layers)
        needed = bytes_per_parameter * meta_model(config).num_parameters()
        free = free_host_memory_bytes()
        if needed > free:
            cause = f"{what} needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free"
            raise Skip(cause) if layers else Failure(cause, blame="machine", hint="try a smaller model")

    def _loss_and_gradients(self, model: Any, loss: Tensor, scale: float) -> dict[str, Tensor]:
        mean = loss / len(self.batch.targets)
        torch.autograd.backward(mean * scale)
        gradients = {
            f"the gradient of `{name.removeprefix('base_model.model.')}`": parameter.grad / scale
            for name, parameter in trained_parameters(model).items()
            if parameter.grad is not None
        }
        return {"the loss": mean, **gradients}

    def _train(self, model: Any, backend: Backend, steps: int) -> Iterator[dict[str, Any]]:
        trainer = Trainer(
            backend=backend,
            parameters=list(trained_parameters(model).values()),
            compute=self.compute,
            world=self.world,
            settings=SETTINGS,
        )
        for number in range(1, steps + 1):
            yield trainer.step(number, self.smoke_model.rows, self.smoke_model.learning_rate)
