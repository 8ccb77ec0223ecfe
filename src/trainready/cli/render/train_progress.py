"""A run as it goes, on stderr: one live line on a terminal, and plain lines in a log."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from trainready.cli.render import output, train_report
from trainready.cli.render.progress import SECONDS_BETWEEN_LINES
from trainready.core.reporter import redact
from trainready.core.text import memory_size
from trainready.train.request import TrainRequest
from trainready.train.training import Watcher
from trainready_runtime.core.protocol import Event

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def _figures(metrics: Mapping[str, Any], prefix: str = "") -> list[str]:
    shown = {"reward": ".4f"} if f"{prefix}reward" in metrics else {"loss": ".4f", "accuracy": ".0%"}
    values = ((name, metrics.get(prefix + name)) for name in shown)
    return [f"{name} {value:{shown[name]}}" for name, value in values if value is not None]


def step_line(metrics: Mapping[str, Any], steps: int, seconds_left: float) -> str:
    return ", ".join(
        [
            f"step {metrics['step']}/{steps}",
            *_figures(metrics),
            f"{metrics['tokens_per_second']:,.0f} tokens/s",
            memory_size(metrics["peak_memory_bytes"]),
            *([f"{duration(seconds_left)} left"] if metrics["step"] < steps else []),
        ]
    )


def validation_line(metrics: Mapping[str, Any], step: int, steps: int) -> str:
    """A line of its own, or the step's would not fit 80 columns. Step 0 is before training."""
    figures = _figures(metrics, "validation_" if step else "initial_validation_")
    return f"step {step}/{steps}, validation {', '.join(figures)}" if figures else ""


class ConsoleWatcher(Watcher):
    def __init__(self, order: TrainRequest) -> None:
        self.order = order
        self.on_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self.live: Live | None = None
        self.steps = 0
        self.first_step = 1
        self.timed_from = 0, time.monotonic()
        self.last_line = -float("inf")
        self.last_stage = ""

    def show(self, event: Event) -> None:
        with _unless_unread():
            if event["event"] == "progress":
                self._show_stage(redact(event["message"]))
            elif event["event"] == "notice":
                self.close()
                output.labelled("warning", redact(event["message"]), sys.stderr)
            elif event["event"] == "planned" and not self.order.mode.dry_run:
                self.close()
                self.steps = event["plan"]["steps"]
                train_report.show_plan(self.order.settings, event["plan"], sys.stderr)
            elif event["event"] == "training":
                self.first_step = event["after_step"] + 1
                self.timed_from = event["after_step"], time.monotonic()
                self._say(f"Resuming after step {event['after_step']}" if event["after_step"] else "Training")
            elif event["event"] == "trained":
                self._show_step(event["metrics"])

    def stopping(self) -> None:
        with _unless_unread():
            self._say("Writing a checkpoint after this step; a second Ctrl-C stops at once")

    def close(self) -> None:
        """Takes the live line away, until there is something new to draw."""
        live, self.live = self.live, None
        if live:
            with _unless_unread():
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
            from rich.spinner import Spinner
            from rich.text import Text

            self._draw(Spinner("line", Text(output.plain(message))))
        elif stage != self.last_stage or self._is_time_for_a_line():
            self._say(f"  {message}")
        self.last_stage = stage

    def _show_step(self, metrics: Mapping[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        since_step, since = self.timed_from
        line = step_line(metrics, self.steps, (now - since) / max(step - since_step, 1) * (self.steps - step))
        if step == self.first_step:  # it compiles kernels, so it says little of the others' pace
            self.timed_from = step, now
        self._show_validation(metrics, 0)
        if step in (self.first_step, self.steps) or (not self.on_terminal and self._is_time_for_a_line()):
            self._say(f"  {line}")
        self._show_validation(metrics, step)
        if self.on_terminal:
            from rich.progress_bar import ProgressBar
            from rich.table import Table
            from rich.text import Text

            row = Table.grid(padding=(0, 1), expand=True)
            row.add_column(no_wrap=True)
            row.add_column(ratio=1)  # the bar takes what room the numbers leave
            row.add_row(Text(f"  {line}"), ProgressBar(self.steps, step))
            self._draw(row)

    def _show_validation(self, metrics: Mapping[str, Any], step: int) -> None:
        if line := validation_line(metrics, step, self.steps):
            self.close()
            output.say(f"  {line}", sys.stderr)

    def _draw(self, what: RenderableType) -> None:
        from rich.console import Console
        from rich.live import Live

        if self.live:
            self.live.update(what)
            return
        console = Console(stderr=True)
        self.live = Live(what, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
        self.live.start(refresh=True)


@contextmanager
def _unless_unread() -> Iterator[None]:
    """Ctrl-C also ends a `tee`, and a terminal may close. Neither may cost the checkpoint."""
    try:
        yield
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
