"""Shows a run's progress on stderr: one live line on a terminal, and plain lines in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from trainready.cli.render import output, train_report
from trainready.cli.render.progress import SECONDS_BETWEEN_LINES
from trainready.cli.render.terminal import StreamConsole
from trainready.core.reporter import redact
from trainready.core.text import memory_size
from trainready.train.request import TrainRequest
from trainready.train.training import Watcher
from trainready_runtime.core.protocol import Event


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def _main_metrics(metrics: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Returns the reward if there is one, and otherwise the loss and the accuracy."""
    formats = {"reward": ".4f"} if f"{prefix}reward" in metrics else {"loss": ".4f", "accuracy": ".0%"}
    parts = []
    for name, number_format in formats.items():
        value = metrics.get(prefix + name)
        if value is not None:
            parts.append(f"{name} {value:{number_format}}")
    return parts


def step_line(metrics: Mapping[str, Any], steps: int, seconds_left: float) -> str:
    parts = [
        f"step {metrics['step']}/{steps}",
        *_main_metrics(metrics),
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        memory_size(metrics["peak_memory_bytes"]),
    ]
    if metrics["step"] < steps:
        parts.append(f"{duration(seconds_left)} left")
    return ", ".join(parts)


def validation_line(metrics: Mapping[str, Any], step: int, steps: int) -> str:
    """Returns the validation metrics as a line, or "" if there are none. Step 0 is before training."""
    parts = _main_metrics(metrics, "validation_" if step else "initial_validation_")
    return f"step {step}/{steps}, validation {', '.join(parts)}" if parts else ""


class ConsoleWatcher(Watcher):
    def __init__(self, request: TrainRequest) -> None:
        self.is_dry_run, self.settings = request.mode.dry_run, request.settings
        self.console = StreamConsole(sys.stderr)
        self.on_terminal = self.console.is_interactive
        self.live: Live | None = None
        self.steps = 0
        self.first_step = 1
        self.timed_from = 0, time.monotonic()
        self.last_line = -float("inf")
        self.last_stage = ""

    def show(self, event: Event) -> None:
        with _ignoring_closed_stderr():
            if event["event"] == "progress":
                self._show_stage(redact(event["message"]))
            elif event["event"] == "notice":
                self.close()
                output.warn(redact(event["message"]))
            elif event["event"] == "planned" and not self.is_dry_run:
                self.close()
                self.steps = event["plan"]["steps"]
                train_report.show_plan(self.settings, event["plan"], sys.stderr)
            elif event["event"] == "training":
                self.first_step = event["after_step"] + 1
                self.timed_from = event["after_step"], time.monotonic()
                self._say(f"Resuming after step {event['after_step']}" if event["after_step"] else "Training")
            elif event["event"] == "trained":
                self._show_step(event["metrics"])

    def stopping(self) -> None:
        with _ignoring_closed_stderr():
            self._say("Writing a checkpoint after this step; a second Ctrl-C stops at once")

    def close(self) -> None:
        """Removes the live line until there is something new to draw."""
        live, self.live = self.live, None
        if live:
            with _ignoring_closed_stderr():
                live.stop()

    def _say(self, text: str) -> None:
        self.close()
        self.last_line = time.monotonic()
        output.say(text, sys.stderr)

    def _is_time_for_a_line(self) -> bool:
        return time.monotonic() - self.last_line > SECONDS_BETWEEN_LINES

    def _show_stage(self, message: str) -> None:
        stage = message.partition(" ")[0]
        if self.on_terminal:
            self._draw(Spinner("line", Text(output.plain(message))))
        elif stage != self.last_stage or self._is_time_for_a_line():
            self._say(f"  {message}")
        self.last_stage = stage

    def _show_step(self, metrics: Mapping[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        since_step, since = self.timed_from
        seconds_per_step = (now - since) / max(step - since_step, 1)
        line = step_line(metrics, self.steps, seconds_per_step * (self.steps - step))
        if step == self.first_step:  # it compiles kernels, so it is left out of the estimate
            self.timed_from = step, now
        self._show_validation(metrics, 0)
        if step in (self.first_step, self.steps) or (not self.on_terminal and self._is_time_for_a_line()):
            self._say(f"  {line}")
        self._show_validation(metrics, step)
        if self.on_terminal:
            row = Table.grid(padding=(0, 1), expand=True)
            row.add_column(no_wrap=True)
            row.add_column(ratio=1)  # the bar fills the remaining width
            row.add_row(Text(f"  {line}"), ProgressBar(self.steps, step))
            self._draw(row)

    def _show_validation(self, metrics: Mapping[str, Any], step: int) -> None:
        if line := validation_line(metrics, step, self.steps):
            self.close()
            output.say(f"  {line}", sys.stderr)

    def _draw(self, what: RenderableType) -> None:
        if self.live:
            self.live.update(what)
            return
        self.live = Live(
            what, console=self.console, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        self.live.start(refresh=True)


@contextmanager
def _ignoring_closed_stderr() -> Iterator[None]:
    """Lets the run write its checkpoint even if the terminal has closed, or Ctrl-C has ended a `tee`."""
    try:
        yield
    except OSError:
        output.discard(sys.stderr)
