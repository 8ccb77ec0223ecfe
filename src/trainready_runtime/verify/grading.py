"""Running a check, and deciding what its outcome means for the run."""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.protocol import Feature, Status
from trainready_runtime.jobs.channel import Channel, finite


@dataclass(frozen=True)
class Deviation:
    """How far a result lies from what it should be."""

    error: float
    tolerance: float
    subject: str  # what was measured, as in "the gradient of `x` in bf16"
    complaint: str = ""  # replaces the usual wording

    @property
    def acceptable(self) -> bool:
        return self.error <= self.tolerance  # never true of NaN

    def __str__(self) -> str:
        if self.complaint:
            return self.complaint
        if not math.isfinite(self.error):
            return f"{self.subject} is NaN, infinite or was never written"
        return f"{self.subject} is off by {self.error:.3g}, where {self.tolerance:.3g} is allowed"


class Skip(Exception):
    """The check does not apply here, and nothing is wrong."""


Check = Callable[[], Deviation | None]
"""Raises when it cannot be carried out, or when it finds a fault that has no measure."""


class Grader:
    def __init__(self, channel: Channel, disabled: dict[Feature, str]) -> None:
        self._channel = channel
        self._off = dict(disabled)
        self.device_works: Callable[[], bool] = lambda: True

    def is_on(self, feature: Feature) -> bool:
        return feature not in self._off

    def leave_out(self, feature: Feature, reason: str) -> None:
        """Do without a part that this hardware does not have, which calls for no warning."""
        self._off.setdefault(feature, reason)

    def announce(self, name: str, feature: Feature | None = None) -> None:
        """From now on, a crash or a hang is this check's."""
        self._channel.send({"event": "check_started", "name": name, "feature": feature})

    def require(self, name: str, check: Check, *, hint: str = "") -> None:
        """Run a check that nothing can stand in for: the run ends unless it passes."""
        self._run(name, check, None, hint, wrong_is_fatal=True)

    def attempt(
        self, name: str, feature: Feature, check: Check, *, wrong_is_fatal: bool = False, hint: str = ""
    ) -> None:
        """Run a check of a part that has a fallback, and switch the part off unless it passes."""
        if self.is_on(feature):
            self._run(name, check, feature, hint, wrong_is_fatal=wrong_is_fatal)
        else:
            self.announce(name)
            self._finish(name, "skipped", self._off[feature])

    def record(self, name: str, check: Check) -> None:
        """Run a check of something that training does not need: if it fails, the run goes on."""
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
        self._off[feature] = reason
        self._channel.send({"event": "switched_off", "feature": feature, "reason": reason})
        if not self.device_works():
            # After a fault such as an illegal address, only a new process can use the GPU. Dying within
            # the part's check makes the manager start one without that part.
            for clean_up in self._channel.before_sudden_exit:
                clean_up()
            os.abort()

    def _finish(self, name: str, status: Status, detail: str, deviation: Deviation | None = None) -> None:
        self._channel.send(
            {
                "event": "check_finished",
                "name": name,
                "status": status,
                "error": finite(deviation.error) if deviation else None,
                "tolerance": deviation.tolerance if deviation else None,
                "detail": detail,
            }
        )
