"""A run from its first step to its result."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core import devices
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.jobs.channel import Channel, finite
from trainready_runtime.models import lora
from trainready_runtime.train import divergence
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import SharedFailure, World, whole
from trainready_runtime.train.fp8 import quantize_fp8
from trainready_runtime.train.memory_planner import gibibytes
from trainready_runtime.train.metrics import MetricsLogger
from trainready_runtime.train.objectives.grpo import Grpo
from trainready_runtime.train.objectives.vllm import Vllm
from trainready_runtime.train.resuming import Inputs
from trainready_runtime.train.saving import Saver
from trainready_runtime.train.setup import Preparation
from trainready_runtime.train.trainer import Diverged, Trainer

SECONDS_BETWEEN_CHECKPOINTS = 300
_VALIDATIONS = 10
_VALIDATED_AT_A_TIME = 256


class Session(ExitStack):
    """Every process goes through the same calls. The first one writes, once `claim` has got it the folder."""

    def __init__(
        self,
        run: Preparation,
        inputs: Inputs,
        world: World,
        channel: Channel,
        resumed: Checkpoint | None,
        claim: Callable[[], None],
    ) -> None:
        super().__init__()
        self.run, self.world, self.channel, self.claim = run, world, channel, claim
        self.resumed = resumed
        self.builder, self.settings = run.builder, run.builder.settings
        model = self.builder.load(resumed.folder(Path(self.settings.output)) if resumed else None)
        network = self.builder.network(model, run.memory, world)
        self.trainer = Trainer(
            network, list(lora.trained_parameters(model).values()), self.builder.compute, world,
            self.settings, run.memory, run.objective, self._leaner, self.builder.sharded,
        )  # fmt: skip
        self.saver = Saver(run, inputs, model, self.trainer, channel)
        if run.vllm and isinstance(run.objective, Grpo):
            vllm = self.enter_context(Vllm(run.vllm, self.saver.weights, channel.notice))
            self.trainer.objective = replace(run.objective, draw=vllm.draw)
        if resumed:
            self.saver.restore(resumed)
        if self.settings.fp8:
            channel.notice(quantize_fp8(network, run.training.take(slice(self.settings.batch_size))))
        self.recorded_step = self.saver.saved_step
        self.records: MetricsLogger | None = None
        self.unbroken_cap = self.settings.max_memory
        devices.reset_peak_memory(world.device)

    def train(self, stop_file: Path) -> None:
        steps, every, saved_at = self.run.schedule.steps, self.settings.save_every, time.monotonic()
        self.channel.send({"event": "training", "after_step": self.recorded_step})
        if self.recorded_step:
            self._open_records()
        for step in range(self.recorded_step + 1, steps + 1):
            with self._keeping_progress():
                metrics = self._advance(step)
            line = {name: finite(value) for name, value in metrics.items()}
            self.channel.send({"event": "trained", "metrics": line})
            self._watch_cap(int(metrics["peak_memory_bytes"]))
            due = step % every == 0 if every else time.monotonic() - saved_at > SECONDS_BETWEEN_CHECKPOINTS
            with self._keeping_progress():
                votes = self.world.sum({"stop": stop_file.exists(), "due": due})
            if votes["stop"] or votes["due"] or step == steps:
                self._checkpoint()
                saved_at = time.monotonic()
            if votes["stop"] and step < steps:
                return
        self.saver.result()

    def _advance(self, step: int) -> dict[str, float]:
        schedule, validating = self.run.schedule, len(self.run.validation) > 0
        baseline = self._validate() if validating and step == 1 else {}
        metrics = self.trainer.step(step, self.run.training.take(schedule.indexes(step)), schedule.rate(step))
        # The first step may replace an earlier run, and no later one will show whether the last did harm.
        if step in (1, schedule.steps):
            self._require_sound_weights(step)
        metrics["epoch"] = step / schedule.epoch_steps
        metrics |= {f"initial_{name}": value for name, value in baseline.items()}
        every = self.settings.validate_every or -(-schedule.steps // _VALIDATIONS)
        try:
            if validating and (step % every == 0 or step == schedule.steps):
                metrics |= self._validate()
        finally:  # the step stands, whatever becomes of its validation
            if step == 1:
                self._open_records()
            if self.records:
                self.records.write(metrics)
            self.recorded_step = step
        return metrics

    def _open_records(self) -> None:
        if self.world.rank == 0:
            self.claim()
            self.records = self.enter_context(
                MetricsLogger(self.settings, self.recorded_step, self.channel.notice)
            )

    def _checkpoint(self) -> None:
        if self.records:
            self.records.secure()
        self.saver.checkpoint(self.recorded_step)

    @contextmanager
    def _keeping_progress(self) -> Iterator[None]:
        try:
            yield
        except Diverged as error:
            raise self._set_back(error) from error
        except Exception as error:
            unsaved = self.saver.saved_step < self.recorded_step == self.trainer.reached
            shared = isinstance(error, SharedFailure)
            if unsaved and not self.builder.sharded and (shared or self.world.rank == 0):
                try:
                    self._checkpoint()
                except Exception as second:  # the first error is the one to mend
                    self.channel.notice(f"no last checkpoint could be written: {describe(second)}")
            if shared:
                with suppress(Exception):
                    self.world.gather(None)  # torchrun ends all as soon as one ends
            raise

    def _set_back(self, error: Diverged) -> Failure:
        """Find what is to blame for a loss that is not finite, and which checkpoint can go on."""
        files, resumed = self.builder.files, self.resumed
        if weight := divergence.broken_weight(files.folder):
            cause = f"{error.cause}, as the model `{files.name}` has NaN or infinite values in `{weight}`"
            return Failure(cause, blame="input", hint="restore the model's files, or download them again")
        failed = max(self.trainer.reached or 0, self.recorded_step)  # the step whose weights these are
        if resumed and failed == resumed.step:
            return self._failed_on_resuming(error, resumed)
        hint, flags = divergence.cure(self.builder.precision, self.run.schedule.peak_rate, updated=failed > 0)
        if failed and failed == self.saver.saved_step:
            self.saver.fall_back()
            if failed == self.saver.saved_step:
                flags = ["--overwrite", *flags]
        self.channel.send({"event": "set_back", "saved_step": self.saver.saved_step, "cure": flags})
        return Failure(error.cause, blame="machine", hint=hint)

    def _failed_on_resuming(self, error: Diverged, resumed: Checkpoint) -> Failure:
        """Nothing has been trained since, so the checkpoint may be sound, and stays."""
        hint, flags = divergence.cure(self.builder.precision, self.run.schedule.peak_rate, updated=False)
        if flags:
            hint = f"{hint}, and need `{' '.join(flags)}`"
            self.channel.send({"event": "set_back", "saved_step": resumed.step, "cure": flags})
        else:
            folder = resumed.folder(Path(self.settings.output))
            hint = (
                f"check that the base model is the one that it was trained on. If it is, {folder} has "
                "diverged: move it away to go on from an earlier checkpoint, or start anew"
            )
        return Failure(error.cause, blame="machine", hint=hint)

    def _watch_cap(self, peak: int) -> None:
        """On a GPU torch holds the cap. On a CPU only the estimate does."""
        if self.unbroken_cap and peak > self.unbroken_cap:
            self.channel.notice(
                f"this run has taken {gibibytes(peak)}, more than the {gibibytes(self.unbroken_cap)} of "
                "`--max-memory`; a lower `--micro-batch-tokens`, or `--recompute`, takes less"
            )
            self.unbroken_cap = None

    def _validate(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        weights: Counter[str] = Counter()
        for start in range(0, len(self.run.validation), _VALIDATED_AT_A_TIME):
            rows = self.run.validation.take(slice(start, start + _VALIDATED_AT_A_TIME))
            means, count = self.trainer.evaluate(rows)
            for name, mean in means.items():
                weight = count if name in ("loss", "kl") else len(rows)
                sums.update({name: mean * weight})
                weights[name] += weight
        return {f"validation_{name}": sums[name] / weights[name] for name in sums}

    def _require_sound_weights(self, step: int) -> None:
        if self.settings.method == "grpo":
            loss = float(whole(torch.nn.utils.get_total_norm(self.trainer.parameters)))
        else:
            loss = self.trainer.evaluate(self.run.training.take(slice(1)))[0]["loss"]
        if not abs(loss) < torch.inf:
            raise Diverged(f"the update of step {step} left weights that compute {loss}")

    def _leaner(self, failed: MemoryPlan) -> MemoryPlan:
        plan = self.run.fitting.after_oom(failed)
        how = f"{plan.tokens} tokens at a time; {plan.describe(self.run.fitting.work.layers)}"
        self.channel.notice(f"memory ran out, so this step starts again with {how}")
        return plan
