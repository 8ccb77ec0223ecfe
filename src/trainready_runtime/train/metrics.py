"""Logs each step's metrics to `metrics.jsonl`, and on request to TensorBoard or W&B."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainready_runtime.core import ownership
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.events import finite
from trainready_runtime.core.settings import Settings
from trainready_runtime.train.callbacks import Callbacks

FORMAT = 1


def require_reporters(names: Sequence[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise Failure(
                f"`--report-to {name}` needs a package that is not installed",
                blame="input",
                hint=f"trainready add {name}",
            )


def _survives_rewind(line: bytes, step: int) -> bool:
    """Returns whether a line of `metrics.jsonl` stays when the run goes back to `step`."""
    try:
        return bool(json.loads(line)["step"] <= step)
    except ValueError:
        return not line.startswith((b"{", b"\0"))  # a power cut can leave zeros
    except (KeyError, TypeError):
        return True


class MetricsLogger(ExitStack):
    def __init__(self, settings: Settings, after_step: int, callbacks: Callbacks) -> None:
        super().__init__()
        output = Path(settings.output)
        self._reporters: list[Callable[[int, dict[str, float]], object]] = []
        if "tensorboard" in settings.report_to:
            self._open_tensorboard(output, after_step)
        if "wandb" in settings.report_to:
            self._open_wandb(output, settings, callbacks)
        self._file = self.enter_context((output / "metrics.jsonl").open("a+b"))
        self._rewind_to(after_step)

    def write(self, metrics: Mapping[str, float]) -> None:
        line = {name: finite(value) for name, value in metrics.items()}
        self._file.write(json.dumps({"format": FORMAT, **line}).encode() + b"\n")
        self._file.flush()
        for report in self._reporters:
            report(int(metrics["step"]), {name: value for name, value in metrics.items() if name != "step"})

    def fsync(self) -> None:
        os.fsync(self._file.fileno())

    def _rewind_to(self, step: int) -> None:
        """Deletes the lines of later steps, which will be trained again.

        It also deletes the half line that a killed run may leave, but keeps a user's notes.
        """
        self._file.seek(0)
        end = 0
        with suppress(ValueError, KeyError, TypeError):
            for line in self._file:
                if json.loads(line)["step"] > step or not line.endswith(b"\n"):
                    break
                end += len(line)
        self._file.seek(end)
        kept = [line.rstrip(b"\n") + b"\n" for line in self._file if _survives_rewind(line, step)]
        self._file.truncate(end)
        self._file.writelines(kept)

    def _open_tensorboard(self, output: Path, after_step: int) -> None:
        from torch.utils.tensorboard.writer import SummaryWriter

        folder = output / "tensorboard"
        before = set(ownership.files_in(folder))
        writer: Any = SummaryWriter(folder, purge_step=after_step + 1, flush_secs=10)
        new = set(ownership.files_in(folder)) - before
        ownership.record_growing(output, [f"{folder.name}/{name}" for name in new])
        self.callback(writer.close)

        def report(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        self._reporters.append(report)

    def _open_wandb(self, output: Path, settings: Settings, callbacks: Callbacks) -> None:
        wandb = importlib.import_module("wandb")
        run_id = callbacks.run_id()
        try:
            run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "trainready"),
                name=os.environ.get("WANDB_NAME", output.name),
                id=run_id,
                resume="allow",
                dir=output,
                config=asdict(settings),
            )
        except Exception as error:  # an earlier run may already be overwritten, so this one must not fail
            hint = "log in with `trainready run -- wandb login`, or set `WANDB_MODE=offline`"
            callbacks.on_notice(
                f"W&B cannot start, so the run continues without it: {describe(error)}; {hint}"
            )
            return
        self.callback(run.finish)
        run.define_metric("*", step_metric="step")  # its own counter cannot go back to a checkpoint
        self._reporters.append(lambda step, metrics: run.log({"step": step, **metrics}))
