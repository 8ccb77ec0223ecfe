"""How a run ended, and what the user should do next."""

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
from trainready.train.diagnostics import doubts
from trainready.train.folder import Folder
from trainready.train.journal import Journal
from trainready.train.options import SPECS, flag
from trainready.train.request import TrainRequest
from trainready_runtime.core.protocol import Blame, Sample


class RunOutcome(Struct, frozen=True):
    status: Literal["planned", "finished", "interrupted", "failed"]
    steps: int  # the step that was reached
    loss: float | None
    plan: Mapping[str, Any] | None
    samples: Sequence[Sample] = ()
    error: TrainreadyError | None = None
    notices: Sequence[str] = ()  # shown while it ran
    doubts: Sequence[str] = ()  # of a finished run that may be of no use

    @property
    def warnings(self) -> list[str]:
        return [*self.notices, *self.doubts]


def already_done(order: TrainRequest) -> RunOutcome:
    assert order.earlier
    return RunOutcome("finished", order.earlier.step, _last_loss(order), order.earlier.plan)


def outcome_of(journal: Journal, ending: Exit | None, home: Home) -> RunOutcome:
    """`ending` is None for a runtime that was stopped at the user's wish."""
    return replace(_outcome(journal, ending, home), notices=journal.notices)


def _outcome(journal: Journal, ending: Exit | None, home: Home) -> RunOutcome:
    order, planned = journal.order, journal.planned
    plan, samples = (planned["plan"], planned["samples"]) if planned else (None, [])
    passed = bool(journal.finished and journal.finished["passed"])
    if journal.complete and (passed or not journal.finished):  # the result is whole, whatever came after
        loss = _last_loss(order) if journal.loss is None else journal.loss
        warnings = list(doubts(read_curves(order.folder.metrics))) if order.folder else []
        return RunOutcome("finished", journal.step, loss, plan, doubts=warnings)
    if passed and order.mode.dry_run:
        return RunOutcome("planned", 0, None, plan, samples)
    if passed or ending is None:
        return RunOutcome("interrupted", journal.step, journal.loss, plan, error=_interruption(journal))
    return RunOutcome("failed", journal.step, journal.loss, plan, error=_failure(journal, ending, home))


def _last_loss(order: TrainRequest) -> float | None:
    curve = read_curves(Folder(Path(order.settings.output)).metrics).get("loss")
    return curve[-1][1] if curve else None


def _resuming(journal: Journal) -> str:
    return command_line([*journal.order.resuming_words(journal.words), *journal.cure])


def _starting_anew(journal: Journal) -> str:
    if journal.order.mode.resume:  # its words need not name the model or the data
        return f"the command that began the run, with `{' '.join(journal.cure)}`"
    return command_line([*(word for word in journal.words if word != "--overwrite"), *journal.cure])


def _spared(journal: Journal) -> str:
    return f"The earlier run in {journal.order.settings.output} is untouched." * journal.sparing


def _kept(journal: Journal) -> str:
    step = journal.saved_step
    return f"The checkpoint of step {step} is kept." if step else "It has no checkpoint."


def _interruption(journal: Journal) -> Interrupted:
    if not journal.training or journal.sparing:
        hint = "run the same command again; finished downloads are kept"
        return Interrupted("interrupted before training began", details=_spared(journal), hint=hint)
    hint = "on each machine its own command, here: " * (journal.order.settings.nodes > 1) + _resuming(journal)
    return Interrupted(f"interrupted after step {journal.step}", details=_kept(journal), hint=hint)


def _way_on(journal: Journal) -> str:
    """Nothing where the same command would do."""
    where = ", on each machine its own command, here" * (journal.order.settings.nodes > 1)
    if "--overwrite" in journal.cure:  # the only checkpoint has the weights that failed
        return f"{_kept(journal)} It has diverged too. To start again{where}: {_starting_anew(journal)}"
    if journal.training and journal.step:
        how = "go on from it" if journal.saved_step else "start again from step 1"
        return f"{_kept(journal)} To {how}{where}: {_resuming(journal)}"
    return f"To try again{where}: {command_line([*journal.words, *journal.cure])}" if journal.cure else ""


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


def _diagnose(journal: Journal, ending: Exit, home: Home) -> tuple[str, Blame | None, Hint]:
    """Returns the cause of a failed run, whose fault it is, and the next step."""
    finished = journal.finished
    hint: Hint
    # When one worker is killed, the others can only report that their peer is gone.
    if finished and not (ending.crashed or ending.out_of_memory):
        cause, blame, hint = finished["cause"], finished["blame"], finished["hint"]
    else:
        cause, hint = crashes.explain(ending)
        blame = None
    if blame in (None, "build", "internal") or disk_full.says_full(cause):
        full_disk = disk_full.explain_full(home, journal.order.settings.output, cause)
        if full_disk:
            return full_disk[0], "machine", full_disk[1]
    return cause, blame, runtime_failure(cause, blame, hint).advice  # which fills in a default hint


def _failure(journal: Journal, ending: Exit, home: Home) -> TrainreadyError:
    cause, blame, hint = _diagnose(journal, ending, home)
    next_command = _way_on(journal)
    if next_command and journal.cure:
        hint = (hint, "; the command above allows for that")
    elif next_command:
        hint = _with_next_command(hint)
    if journal.training and journal.step:
        cause = f"training stopped after step {journal.step}: {cause}"
    details = []
    if blame != "input":
        folder = journal.order.folder
        details.append(f"The runtime's output is in {folder.log if journal.record and folder else home.log}.")
    details += [_spared(journal), next_command]
    return runtime_failure(cause, blame, hint, details="\n".join(filter(None, details)))
