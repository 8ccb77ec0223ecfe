"""The training loop: steps, validation, checkpoints, and recovery from failures."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core import devices
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.models import lora
from trainready_runtime.train import divergence
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import SharedFailure, full_tensor
from trainready_runtime.train.fp8 import quantize_fp8
from trainready_runtime.train.memory_planner import gibibytes
from trainready_runtime.train.metrics import MetricsLogger
from trainready_runtime.train.objectives.grpo import GRPO
from trainready_runtime.train.objectives.vllm import Vllm
from trainready_runtime.train.preparation import PreparedRun
from trainready_runtime.train.reference import ReferenceAdapter, needs_reference_adapter
from trainready_runtime.train.resuming import Inputs
from trainready_runtime.train.saving import Saver
from trainready_runtime.train.trainer import Diverged, Trainer

SECONDS_BETWEEN_CHECKPOINTS = 300
_VALIDATIONS_PER_RUN = 10
_VALIDATION_CHUNK_ROWS = 256


class Session(ExitStack):
    """Loads the model and trains it. Every rank makes the same calls; rank 0 writes, after `claim_output`."""

    def __init__(
        self, run: PreparedRun, inputs: Inputs, callbacks: Callbacks, claim_output: Callable[[], None]
    ) -> None:
        super().__init__()
        self.run, self.callbacks, self._claim_output = run, callbacks, claim_output
        self.builder, self.settings, self.world = run.builder, run.settings, run.world
        checkpoint = run.resumed.folder(Path(self.settings.output)) if run.resumed else None
        model = self.builder.load(checkpoint, on_host=bool(run.memory.offloaded_layers))
        backend = self.builder.build_backend(model, run.memory, self.world, callbacks.on_notice)
        reference = ReferenceAdapter(backend, model) if needs_reference_adapter(self.settings) else None
        self.trainer = Trainer(
            backend=reference or backend,
            parameters=list(lora.trained_parameters(model).values()),
            compute=self.builder.compute,
            world=self.world,
            settings=self.settings,
            plan=run.memory,
            objective=run.objective,
            after_oom=self._plan_after_oom,
            sharded=self.builder.sharded,
        )
        self.saver = Saver(run, inputs, model, self.trainer, reference, callbacks)
        if run.vllm and isinstance(run.objective, GRPO):
            vllm = self.enter_context(Vllm(run.vllm, self.saver.save_weights, callbacks.on_notice))
            self.trainer.objective = replace(run.objective, sampler=vllm.sample)
        if run.resumed:
            self.saver.restore(run.resumed)
        if self.settings.fp8:
            callbacks.on_notice(quantize_fp8(backend, run.training.take(slice(self.settings.batch_size))))
        self.last_step = self.saver.saved_step  # the last one that was trained and logged
        self.history: list[dict[str, float]] = []
        self._logger: MetricsLogger | None = None
        self._warned_of_memory_cap = False
        devices.reset_peak_memory(self.world.device)

    def train(self) -> bool:
        """Trains the remaining steps and saves the result. Returns False if it was asked to stop early."""
        steps = self.run.schedule.steps
        saved_at = time.monotonic()
        self.callbacks.on_train_begin(self.last_step)
        if self.last_step:
            self._open_logger()
        for step in range(self.last_step + 1, steps + 1):
            with self._saving_on_failure():
                metrics = self._train_step(step)
            self.history.append(metrics)
            self.callbacks.on_step(metrics)
            self._check_memory_caps(int(metrics["peak_memory_bytes"]))
            due = self._is_checkpoint_due(step, saved_at)
            with self._saving_on_failure():
                votes = self.world.sum({"stop": self.callbacks.should_stop(), "due": due})
            if votes["stop"] or votes["due"] or step == steps:
                self._save_checkpoint()
                saved_at = time.monotonic()
            if votes["stop"] and step < steps:
                return False
        self.saver.save_result()
        return True

    def _train_step(self, step: int) -> dict[str, float]:
        """Trains one step, validates if that is due, and logs and returns the metrics."""
        schedule = self.run.schedule
        has_validation = len(self.run.validation) > 0
        baseline = self._validate() if has_validation and step == 1 else {}
        rows = self.run.training.take(schedule.indexes(step))
        has_next_images = self.run.processor and step < schedule.steps
        upcoming = self.run.training.take(schedule.indexes(step + 1)) if has_next_images else []
        metrics = self.trainer.step(step, rows, schedule.rate(step), upcoming)
        # Step 1 may replace an earlier run, and no later loss would reveal a bad last update.
        if step in (1, schedule.steps):
            self._require_finite_weights(step)
        metrics["epoch"] = step / schedule.epoch_steps
        metrics |= {f"initial_{name}": value for name, value in baseline.items()}
        interval = self.settings.validate_every or math.ceil(schedule.steps / _VALIDATIONS_PER_RUN)
        try:
            if has_validation and (step % interval == 0 or step == schedule.steps):
                metrics |= self._validate()
        finally:  # the step is logged even if its validation fails
            if step == 1:
                self._open_logger()
            if self._logger:
                self._logger.write(metrics)
            self.last_step = step
        return metrics

    def _validate(self) -> dict[str, float]:
        """Returns the validation metrics: losses averaged over their terms, and the rest over rows."""
        sums: dict[str, float] = defaultdict(float)
        weights: dict[str, int] = defaultdict(int)
        for start in range(0, len(self.run.validation), _VALIDATION_CHUNK_ROWS):
            rows = self.run.validation.take(slice(start, start + _VALIDATION_CHUNK_ROWS))
            means, count = self.trainer.evaluate(rows)
            for name, mean in means.items():
                weight = count if name in ("loss", "kl") else len(rows)
                sums[name] += mean * weight
                weights[name] += weight
        return {f"validation_{name}": sums[name] / weights[name] for name in sums}

    def _open_logger(self) -> None:
        if self.world.rank == 0:
            self._claim_output()
            self._logger = self.enter_context(MetricsLogger(self.settings, self.last_step, self.callbacks))

    def _is_checkpoint_due(self, step: int, saved_at: float) -> bool:
        if self.settings.save_every:
            return step % self.settings.save_every == 0
        return time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def _save_checkpoint(self) -> None:
        if self._logger:
            self._logger.fsync()
        self.saver.save_checkpoint(self.last_step)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves a last checkpoint when the body fails, provided that the weights are intact."""
        try:
            yield
        except Diverged as error:
            raise self._explain_divergence(error) from error
        except Exception as error:
            has_unsaved_steps = self.saver.saved_step < self.last_step
            weights_intact = self.trainer.weights_step == self.last_step
            on_all_ranks = isinstance(error, SharedFailure)
            can_save = not self.builder.sharded and (on_all_ranks or self.world.rank == 0)
            if has_unsaved_steps and weights_intact and can_save:
                try:
                    self._save_checkpoint()
                except Exception as second:  # the first error is the one to report
                    self.callbacks.on_notice(f"no last checkpoint could be written: {describe(second)}")
            if on_all_ranks:
                with suppress(Exception):
                    self.world.gather(None)  # wait for rank 0: torchrun kills all ranks once one exits
            raise

    def _explain_divergence(self, error: Diverged) -> Failure:
        """Finds the cause of a loss that is not finite, and the checkpoint that the run can resume from."""
        files, resumed = self.builder.files, self.run.resumed
        if weight := divergence.broken_weight(files.folder):
            cause = f"{error.cause}, as the model `{files.name}` has NaN or infinite values in `{weight}`"
            return Failure(cause, blame="input", hint="restore the model's files, or download them again")
        bad_step = max(self.trainer.weights_step or 0, self.last_step)  # whose weights gave the bad loss
        if resumed and bad_step == resumed.step:
            return self._explain_divergence_on_resume(error, resumed)
        hint, flags = divergence.advice(
            self.builder.precision, self.run.schedule.peak_rate, updated=bad_step > 0
        )
        if bad_step and bad_step == self.saver.saved_step:
            self.saver.discard_newest()
            if bad_step == self.saver.saved_step:  # it was the only checkpoint
                flags = ["--overwrite", *flags]
        self.callbacks.on_divergence(self.saver.saved_step, flags)
        return Failure(error.cause, blame="machine", hint=hint)

    def _explain_divergence_on_resume(self, error: Diverged, resumed: Checkpoint) -> Failure:
        """Explains a failure in the first step after a checkpoint.

        The checkpoint may be fine, so it stays.
        """
        hint, flags = divergence.advice(self.builder.precision, self.run.schedule.peak_rate, updated=False)
        if flags:
            hint = f"{hint}, and need `{' '.join(flags)}`"
            self.callbacks.on_divergence(resumed.step, flags)
        else:
            folder = resumed.folder(Path(self.settings.output))
            hint = (
                f"check that the base model is the one that it was trained on. If it is, {folder} has "
                "diverged: move it away to resume from an earlier checkpoint, or start a new run"
            )
        return Failure(error.cause, blame="machine", hint=hint)

    def _check_memory_caps(self, peak: int) -> None:
        """Warns once if the run exceeds a limit. torch can enforce one on VRAM, but not on RAM."""
        host = peak if self.world.device.type == "cpu" else devices.process_memory_bytes()
        limits = {
            "--max-memory": (peak, self.settings.max_memory),
            "--max-host-memory": (host, self.settings.max_host_memory),
        }
        for flag, (used, cap) in limits.items():
            if cap and used > cap and not self._warned_of_memory_cap:
                self._warned_of_memory_cap = True
                self.callbacks.on_notice(
                    f"this run has used {gibibytes(used)}, more than the {gibibytes(cap)} of `{flag}`; "
                    f"the estimate was too low, so lower the limit by {gibibytes(used - cap, math.ceil)}"
                )

    def _require_finite_weights(self, step: int) -> None:
        """Raises Diverged if the update of `step` has left NaN or infinite weights or losses."""
        if self.settings.method == "grpo":  # its loss would need a round of generation
            value = float(full_tensor(torch.nn.utils.get_total_norm(self.trainer.parameters)))
        else:
            metrics, _ = self.trainer.evaluate(self.run.training.take(slice(1)))
            value = metrics["loss"]
        if not math.isfinite(value):
            raise Diverged(f"the update of step {step} left weights that compute {value}")

    def _plan_after_oom(self, failed: MemoryPlan) -> MemoryPlan:
        plan = self.run.planner.after_oom(failed)
        strategy = plan.describe(self.run.planner.work)
        self.callbacks.on_notice(
            f"memory ran out, so this step starts again with {plan.tokens} tokens at a time; {strategy}"
        )
        return plan
