"""Saves and restores checkpoints, and saves the final result."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from trainready_runtime.core import run_files
from trainready_runtime.train import checkpoints
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import full_tensor, shard_like
from trainready_runtime.train.preparation import PreparedRun
from trainready_runtime.train.reference import REFERENCE_FILE, ReferenceAdapter
from trainready_runtime.train.resuming import TOKENISATION, Inputs
from trainready_runtime.train.trainer import Trainer


class Saver:
    """Rank 0 writes the files. The other ranks are needed only to gather sharded weights."""

    def __init__(
        self,
        run: PreparedRun,
        inputs: Inputs,
        model: Any,
        trainer: Trainer,
        reference: ReferenceAdapter | None,
        callbacks: Callbacks,
    ) -> None:
        self.run, self.model, self.trainer, self.callbacks = run, model, trainer, callbacks
        self.builder, self.world, self.output = run.builder, trainer.world, Path(trainer.settings.output)
        self.inputs, self.reference = inputs, reference
        self.saved_step = 0

    def save_checkpoint(self, step: int) -> None:
        def to_cpu(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: to_cpu(each) for key, each in value.items()}
            if not isinstance(value, torch.Tensor):
                return value
            gathered = full_tensor(value)
            return gathered.cpu() if self.world.rank == 0 else None

        def fill(folder: Path) -> None:
            self.builder.save(self.model, values, folder, final=False)
            self.run.save_tokenizer_and_processor(folder)
            torch.save(state, folder / run_files.OPTIMIZER)
            if reference_values:
                save_file(reference_values, folder / REFERENCE_FILE)

        values = self.builder.gather(self.model, self.world, final=False)
        state = to_cpu(self.trainer.optimizer.state_dict()["state"])
        reference_values = self.reference.gather() if self.reference else None
        checkpoint = Checkpoint(
            step=step,
            fingerprint=self.inputs.tokens,
            model_revision=self.builder.files.revision,
            micro_batch_tokens=self.trainer.plan.tokens,
            loss_scale=self.trainer.scale,
            precision=self.builder.precision,
            max_length=self.run.max_length,
            model_fingerprint=self.inputs.model,
            columns=self.inputs.columns,
            tokenisation=TOKENISATION,
            stages=self.run.earlier_stages,
            end_tokens=self.run.end_tokens,
            linears_only=self.builder.linears_only,
        )
        if self.world.rank == 0:
            checkpoints.write(self.output, checkpoint, fill)
        self.saved_step = step
        self.callbacks.on_save(step, checkpoint.folder(self.output), final=False)

    def save_weights(self, folder: Path) -> None:
        """Saves the current weights alone. Only for a run with one process."""
        values = self.builder.gather(self.model, self.world, final=False)
        self.builder.save(self.model, values, folder, final=False)

    def discard_newest(self) -> None:
        """Deletes the newest checkpoint, whose weights have diverged, unless it is the only one."""
        if self.world.rank == 0 and len(run_files.saved_steps(self.output)) > 1:
            checkpoints.discard(run_files.checkpoint_folder(self.output, self.saved_step))
            self.saved_step = run_files.saved_steps(self.output)[-1]
        self.saved_step = self.world.gather(self.saved_step)[0]

    def restore(self, checkpoint: Checkpoint) -> None:
        optimizer, folder = self.trainer.optimizer, checkpoint.folder(self.output)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        try:
            state = torch.load(folder / run_files.OPTIMIZER, weights_only=True)
        except Exception as error:
            raise checkpoints.damaged(folder, error) from error
        if self.builder.sharded:
            for index, moments in state.items():
                state[index] = {name: shard_like(parameters[index], value) for name, value in moments.items()}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        if self.reference:
            self.reference.restore(folder)
        if checkpoint.precision == self.builder.precision:
            self.trainer.scale = checkpoint.loss_scale
        self.saved_step = checkpoint.step

    def save_result(self) -> None:
        def fill(folder: Path) -> None:
            self.builder.save(self.model, values, folder, final=True)
            self.builder.save_generation_config(self.model, tuple(self.run.end_tokens), folder)
            self.run.save_tokenizer_and_processor(folder)

        values = self.builder.gather(self.model, self.world, final=True)
        if self.world.rank == 0:
            checkpoints.publish(self.output, fill)
            checkpoints.prune(self.output, 1)
        self.world.gather(None)  # no rank reports success before rank 0 has saved
        self.callbacks.on_save(self.saved_step, self.output, final=True)
