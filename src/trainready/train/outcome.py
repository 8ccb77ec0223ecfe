"""Works out how a run ended, and what the user should do next."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import Hint, Interrupted, TrainreadyError, hint_text, runtime_failure
from trainready.core.home import Home
from trainready.core.process import Exit
from trainready.core.text import command_line, listed
from trainready.train import crashes, disk_full
from trainready.train.curves import read_curves
from trainready.train.diagnostics import loss_warnings
from trainready.train.folder import Folder
from trainready.train.journal import Journal
from trainready.train.options import SPECS, flag
from trainready.train.request import TrainRequest
from trainready_runtime.core.protocol import Blame, Sample


class RunOutcome(Struct, frozen=True):
    """The result of `train`."""

    status: Literal["planned", "finished", "interrupted", "failed"]
    steps: int  # the step that was reached
    loss: float | None
    plan: Mapping[str, Any] | None
    samples: Sequence[Sample] = ()
    error: TrainreadyError | None = None
    notices: Sequence[str] = ()  # the warnings that were shown during the run
    loss_warnings: Sequence[str] = ()  # warnings that a finished run may be useless

    @property
    def warnings(self) -> list[str]:
        return [*self.notices, *self.loss_warnings]


def already_done(request: TrainRequest) -> RunOutcome:
    """Returns the outcome for resuming a run that has nothing left to do."""
    assert request.earlier
    return RunOutcome("finished", request.earlier.step, _last_loss(request), request.earlier.plan)


def outcome_of(journal: Journal, ended: Exit | None, home: Home) -> RunOutcome:
    """Returns the outcome. `ended` is None if the runtime was killed at the user's wish."""
    return replace(_outcome(journal, ended, home), notices=journal.notices)


def _outcome(journal: Journal, ended: Exit | None, home: Home) -> RunOutcome:
    request, planned = journal.request, journal.planned
    plan, samples = (planned["plan"], planned["samples"]) if planned else (None, [])
    passed = bool(journal.finished and journal.finished["passed"])
    if journal.complete and (passed or not journal.finished):  # the result was saved before any crash
        loss = _last_loss(request) if journal.loss is None else journal.loss
        warnings = list(loss_warnings(read_curves(request.folder.metrics))) if request.folder else []
        return RunOutcome("finished", journal.step, loss, plan, loss_warnings=warnings)
    if passed and request.mode.dry_run:
        return RunOutcome("planned", 0, None, plan, samples)
    if passed or ended is None:
        return RunOutcome("interrupted", journal.step, journal.loss, plan, error=_interruption(journal))
    return RunOutcome("failed", journal.step, journal.loss, plan, error=_failure(journal, ended, home))


def _last_loss(request: TrainRequest) -> float | None:
    curve = read_curves(Folder(Path(request.settings.output)).metrics).get("loss")
    return curve[-1][1] if curve else None


def _resume_command(journal: Journal) -> str:
    return command_line([*journal.request.resume_argv(journal.argv), *journal.retry_flags])


def _restart_command(journal: Journal) -> str:
    if journal.request.mode.resume:  # a resuming command need not name the model or the data
        return f"the command that began the run, with `{' '.join(journal.retry_flags)}`"
    return command_line(
        [*(argument for argument in journal.argv if argument != "--overwrite"), *journal.retry_flags]
    )


def _earlier_run_note(journal: Journal) -> str:
    if not journal.keeps_earlier_run:
        return ""
    return f"The earlier run in {journal.request.settings.output} is untouched."


def _checkpoint_note(journal: Journal) -> str:
    step = journal.saved_step
    return f"The checkpoint of step {step} is kept." if step else "It has no checkpoint."


def _interruption(journal: Journal) -> Interrupted:
    if not journal.training or journal.keeps_earlier_run:
        hint = "run the same command again; finished downloads are kept"
        return Interrupted("interrupted before training began", details=_earlier_run_note(journal), hint=hint)
    hint = _resume_command(journal)
    if journal.request.settings.nodes > 1:
        hint = f"on each machine its own command, here: {hint}"
    return Interrupted(f"interrupted after step {journal.step}", details=_checkpoint_note(journal), hint=hint)


def _next_command(journal: Journal) -> str:
    """Returns a sentence with the command to run next, or nothing if the same command would work."""
    where = ", on each machine its own command, here" if journal.request.settings.nodes > 1 else ""
    checkpoint = _checkpoint_note(journal)
    if "--overwrite" in journal.retry_flags:  # the only checkpoint holds the weights that diverged
        return f"{checkpoint} It has diverged too. To start again{where}: {_restart_command(journal)}"
    if journal.training and journal.step:
        how = "go on from it" if journal.saved_step else "start again from step 1"
        return f"{checkpoint} To {how}{where}: {_resume_command(journal)}"
    if journal.retry_flags:
        return f"To try again{where}: {command_line([*journal.argv, *journal.retry_flags])}"
    return ""


def _with_next_command(hint: Hint) -> Hint:
    """Extends a hint for a folder that now holds work, where repeating the command would be refused."""
    text = hint_text(hint)
    fixed_flags = [
        f"`{flag(name)}`"
        for name, spec in SPECS.items()
        if spec.option.fixed and re.search(rf"{flag(name)}[ `]", text)
    ]
    advice = "; for the next attempt, use the command above"
    if fixed_flags:
        advice += f"; a change to {listed(fixed_flags)} needs the first command, with `--overwrite`"
    return hint, advice


def _diagnose(journal: Journal, ended: Exit, home: Home) -> tuple[str, Blame | None, Hint]:
    """Returns the cause of a failed run, whose fault it is, and the next step."""
    finished = journal.finished
    hint: Hint
    # When one worker is killed, the others can only report that their peer is gone.
    if finished and not (ended.crashed or ended.out_of_memory):
        cause, blame, hint = finished["cause"], finished["blame"], finished["hint"]
    else:
        cause, hint = crashes.explain(ended)
        blame = None
    if blame in (None, "build", "internal") or disk_full.says_full(cause):
        full_disk = disk_full.explain_full(home, journal.request.settings.output, cause)
        if full_disk:
            return full_disk[0], "machine", full_disk[1]
    return cause, blame, runtime_failure(cause, blame, hint).advice  # which fills in a default hint


def _failure(journal: Journal, ended: Exit, home: Home) -> TrainreadyError:
    cause, blame, hint = _diagnose(journal, ended, home)
    next_command = _next_command(journal)
    if next_command and journal.retry_flags:
        hint = (hint, "; the command above allows for that")
    elif next_command:
        hint = _with_next_command(hint)
    if journal.training and journal.step:
        cause = f"training stopped after step {journal.step}: {cause}"
    details = []
    if blame != "input":
        folder = journal.request.folder
        details.append(f"The runtime's output is in {folder.log if journal.record and folder else home.log}.")
    details += [_earlier_run_note(journal), next_command]
    return runtime_failure(cause, blame, hint, details="\n".join(filter(None, details)))
