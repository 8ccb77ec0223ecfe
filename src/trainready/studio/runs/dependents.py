"""Finds what depends on a run's folder or on an export: later stages, and commands that are running."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from trainready.core.errors import BadInput
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.jobs import Jobs, flag_values, is_lock_held
from trainready.studio.moves import is_within
from trainready.studio.runs.history import Run
from trainready.train.folder import LOCK, Folder
from trainready.train.paths import local_inputs

ACTIVITIES = {"train": "a training run", "export": "an export", "eval": "an evaluation"}
MODEL_FLAGS = ("--model", "--from-adapter", "--against")


def naming(place: Path, runs: Iterable[Run]) -> list[Run]:
    """Returns the other runs that lie in `place`, or whose records name something in it."""
    found = []
    for run in runs:
        if run.record and run.path != place:
            earlier = [stage["folder"] for stage in run.record.plan.get("stages", ())]
            paths = [run.path, *local_inputs(run.record.settings), *earlier]
            if any(is_within(str(path), place) for path in paths):
                found.append(run)
    return found


def is_adapter_on(run: Run, place: Path) -> bool:
    """Returns whether a run's adapter has its base model in `place`. Every copy of it names that path."""
    settings = run.require_record().settings
    return settings.method != "full" and is_within(settings.model, place)


def needs_weights_in(run: Run, place: Path) -> bool:
    """Returns whether a run could no longer be loaded or resumed without the weights in `place`."""
    settings = run.require_record().settings
    if run.status == "finished":
        return is_adapter_on(run, place)
    lacks_own_copy = is_within(settings.from_adapter, place) and not Folder(run.path).saved_step()
    return lacks_own_copy or is_within(settings.model, place)


def require_idle(place: Path, runs: Sequence[Run], jobs: Jobs, places: AllowedFolders) -> None:
    """Refuses a run or an export that is being trained, or that another command is reading."""
    if is_lock_held(place / LOCK) or any(run.path == place and run.is_live for run in runs):
        raise BadInput(f"{place.name} is training", hint="stop it first")
    if busy := next((run for run in naming(place, runs) if run.is_live), None):
        raise BadInput(
            f"{busy.path.name} uses {place.name}, and is training", hint="let that finish, or stop it"
        )
    for job in jobs.all():
        if job.kind in ACTIVITIES and jobs.is_running(job):
            models = [text for flag in MODEL_FLAGS for text in flag_values(job.argv, flag)]
            paths = [(places.folders[0] / text).resolve() for text in (job.subject, *models)]
            if any(path.is_relative_to(place) for path in paths):
                raise BadInput(
                    f"{ACTIVITIES[job.kind]} is using {place.name}", hint="let that finish, or stop it"
                )
