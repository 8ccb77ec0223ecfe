"""Shows a run's progress on stderr with tqdm, which draws in a terminal and in Jupyter."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from tqdm.auto import tqdm

from trainready.api.arguments import with_keywords
from trainready.core.reporter import redact
from trainready.core.text import memory_size, plural
from trainready_runtime.core.protocol import RunPlan
from trainready_runtime.train.callbacks import Callbacks

_SHOWN = ("loss", "accuracy", "reward", "validation_loss", "validation_accuracy", "validation_reward")
_SECONDS_BETWEEN_LINES = 30  # in a log, where each update is added to the last


class Progress:
    """Without `enabled`, it shows only warnings."""

    def __init__(self, *, enabled: bool) -> None:
        self.enabled = enabled
        self._bar: Any = None
        self._steps = 0
        self._last_stage = ""
        self._latest: dict[str, str] = {}

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)

    def stage(self, message: str) -> None:
        """Shows the first of the messages about one stage, such as a download."""
        stage = message.partition(" ")[0]
        if self.enabled and stage != self._last_stage:
            self.say(redact(message))
        self._last_stage = stage

    def plan(self, plan: RunPlan) -> None:
        self._steps = plan["steps"]
        if self.enabled:
            examples = plural(plan["data"]["examples"], "example")
            memory = memory_size(sum(plan["memory"].values()))
            self.say(
                f"{plural(plan['steps'], 'step')} on {examples}; {plan['device_name']}, {plan['precision']}, "
                f"{plan['path']} path; {memory} with {plan['memory_strategy']}"
            )

    def start(self, after_step: int) -> None:
        is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar = tqdm(
            desc="training",
            total=self._steps,
            initial=after_step,
            unit="step",
            disable=not self.enabled,
            mininterval=0.2 if is_live else _SECONDS_BETWEEN_LINES,
            maxinterval=_SECONDS_BETWEEN_LINES,
        )

    def step(self, metrics: Mapping[str, Any]) -> None:
        self._latest |= {name: f"{metrics[name]:.4f}" for name in _SHOWN if metrics.get(name) is not None}
        self._bar.set_postfix(self._latest, refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class ProgressCallbacks(Callbacks):
    """Shows the stages and the warnings of work that has no steps."""

    def __init__(self, display: Progress) -> None:
        self._display = display

    def on_progress(self, message: str) -> None:
        self._display.stage(message)

    def on_notice(self, message: str) -> None:
        self._display.say(f"warning: {with_keywords(redact(message))}")
