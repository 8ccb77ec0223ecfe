"""Runs a check, and decides whether a failure ends the run or only turns a feature off."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.events import Events, finite
from trainready_runtime.core.protocol import Feature, Status


@dataclass(frozen=True)
class Deviation:
    """How far a result lies from what it should be."""

    error: float
    tolerance: float
    subject: str  # what was measured, as in "the gradient of `x` in bf16"
    message: str = ""  # replaces the usual wording

    @property
    def acceptable(self) -> bool:
        return self.error <= self.tolerance  # never true of NaN

    def __str__(self) -> str:
        if self.message:
            return self.message
        if not math.isfinite(self.error):
            return f"{self.subject} is NaN, infinite or was never written"
        return f"{self.subject} is off by {self.error:.3g}, where {self.tolerance:.3g} is allowed"


class Skip(Exception):
    """The check does not apply here, and nothing is wrong."""


Check = Callable[[], Deviation | None]
"""Returns its measured error, if it has one. It raises on any other failure."""


class Grader:
    """Runs checks and reports them. `abort` is called when a failed check has left the GPU unusable."""

    def __init__(self, events: Events, disabled: dict[Feature, str], *, abort: Callable[[], None]) -> None:
        self._events = events
        self._abort = abort
        self.disabled = dict(disabled)
        self.device_works: Callable[[], bool] = lambda: True

    def is_on(self, feature: Feature) -> bool:
        return feature not in self.disabled

    def disable(self, feature: Feature, reason: str) -> None:
        """Turns off a feature that this hardware lacks, without a warning."""
        self.disabled.setdefault(feature, reason)

    def announce(self, name: str, feature: Feature | None = None) -> None:
        """Reports that a check starts, so that the manager can attribute a crash or a hang to it."""
        self._events.send({"event": "check_started", "name": name, "feature": feature})

    def require(self, name: str, check: Check, *, hint: str = "") -> None:
        """Runs a check that has no fallback. The run ends unless it passes."""
        self._run(name, check, None, hint, wrong_is_fatal=True)

    def attempt(
        self, name: str, feature: Feature, check: Check, *, wrong_is_fatal: bool = False, hint: str = ""
    ) -> None:
        """Runs the check of a feature that has a fallback, and turns the feature off unless it passes."""
        if self.is_on(feature):
            self._run(name, check, feature, hint, wrong_is_fatal=wrong_is_fatal)
        else:
            self.announce(name)
            self._finish(name, "skipped", self.disabled[feature])

    def record(self, name: str, check: Check) -> None:
        """Runs a check of something that training does not need. The run continues if it fails."""
        with suppress(Failure):  # `require` has reported the check as failed
            self.require(name, check)

    def _run(
        self, name: str, check: Check, feature: Feature | None, hint: str, *, wrong_is_fatal: bool
    ) -> None:
        self.announce(name, feature)
        deviation = None
        try:
            deviation = check()
        except Skip as reason:
            self._finish(name, "skipped", str(reason))
            return
        except Exception as error:
            if not isinstance(error, Failure) or error.__cause__:
                traceback.print_exc()
            failure = as_failure(error, verifying=True)
            fatal = failure.blame in ("machine", "input")
        else:
            if deviation is None or deviation.acceptable:
                self._finish(name, "passed", "", deviation)
                return
            failure, fatal = Failure(str(deviation)), wrong_is_fatal

        if fatal or feature is None:
            self._finish(name, "failed", failure.cause, deviation)
            raise Failure(f"`{name}` failed: {failure.cause}", blame=failure.blame, hint=failure.hint or hint)
        self._switch_off(feature, failure.cause)
        self._finish(name, "skipped", failure.cause, deviation)

    def _switch_off(self, feature: Feature, reason: str) -> None:
        self.disabled[feature] = reason
        self._events.send({"event": "switched_off", "feature": feature, "reason": reason})
        if not self.device_works():
            # After a fault such as an illegal address, only a new process can use the GPU. A crash during
            # this feature's check makes the manager start a new process without the feature.
            self._abort()

    def _finish(self, name: str, status: Status, detail: str, deviation: Deviation | None = None) -> None:
        self._events.send(
            {
                "event": "check_finished",
                "name": name,
                "status": status,
                "error": finite(deviation.error) if deviation else None,
                "tolerance": deviation.tolerance if deviation else None,
                "detail": detail,
            }
        )
