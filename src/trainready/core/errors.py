"""Failures that the user is told about, each with its exit status."""

from __future__ import annotations

MORE_ROOM = "free some space, or set TRAINREADY_HOME to a larger drive; then run it again"
REPORT_IT = (
    "this is a bug in trainready; please report it with this message "
    "and the file that `trainready doctor --report report.json` writes"
)


class TrainreadyError(Exception):
    """What failed (`message`), how things stand (`details`) and what to do next (`hint`)."""

    exit_status = 1

    def __init__(self, message: str, *, hint: str, details: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.details = details


class BadInput(TrainreadyError):
    exit_status = 2


class NoPlan(TrainreadyError):
    exit_status = 3


class BuildFault(TrainreadyError):
    """This build cannot be had or does not work here. The next on the ladder may."""


class Unreachable(TrainreadyError):
    """A server did not answer, so nothing is known of what it holds."""


class Damaged(TrainreadyError):
    """A file that trainready stored cannot be read."""


class InternalError(TrainreadyError):
    """A bug of ours. Neither the user nor another build can cure it."""

    def __init__(self, cause: str, *, details: str = "") -> None:
        super().__init__(f"internal error: {cause}", hint=REPORT_IT, details=details)
        self.cause = cause


def runtime_failure(cause: str, blame: str | None, hint: str = "", *, details: str = "") -> TrainreadyError:
    """The error to show for a failure that the runtime reported. `blame` is None if it only died."""
    if blame == "internal":
        return InternalError(cause, details=details)
    if blame == "input":
        return BadInput(cause, hint=hint or "correct that, then run it again", details=details)
    return TrainreadyError(cause, hint=hint or "trainready doctor --deep", details=details)
