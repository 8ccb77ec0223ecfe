"""Lists training runs with their status, and starts, stops and resumes them."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.studio.allowed_folders import AllowedFolders, Forbidden, Missing
from trainready.studio.catalog import Catalog
from trainready.studio.jobs import Job, Jobs, is_lock_held, problem
from trainready.studio.runs.metrics import CHARTED, Line, Metrics, last_line
from trainready.studio.train_form import TrainForm
from trainready.train import index
from trainready.train.folder import LOCK, Folder, RunRecord
from trainready.train.options import Values
from trainready.train.request import make_request
from trainready_runtime.core.stages import describe_stage

LIVE = ("starting", "running", "stopping")


@dataclass(frozen=True)
class Run:
    """A run as it is now. One that is starting, or that failed to start, has a job and no record."""

    path: Path
    status: str
    record: RunRecord | None
    last_line: Line | None
    job: dict[str, Any] | None
    error: dict[str, str] | None

    @property
    def is_live(self) -> bool:
        return self.status in LIVE

    @property
    def created(self) -> str:
        return self.record.created if self.record else (self.job or {}).get("created", "")

    def require_record(self) -> RunRecord:
        if not self.record:
            raise BadInput(f"{self.path} holds no run that studio can read", hint="reload the page")
        return self.record

    def summary(self) -> dict[str, Any]:
        record, line = self.record, self.last_line
        return {
            "path": str(self.path),
            "name": self.path.name,
            "status": self.status,
            "attempt": record and record.attempt,
            "step": line.step if line else 0,
            "steps": record and record.plan.get("steps"),
            "loss": line and line.loss,
            "model": record and record.settings.model,
            "method": record and record.settings.method,
            "after": list(map(describe_stage, record.plan.get("stages", ()))) if record else [],
            "created": self.created,
        }


def status_of(record: RunRecord | None, job: dict[str, Any] | None, *, locked: bool) -> str:
    """Returns a run's status. `job` is the state of studio's last command for it, if still current."""
    if job and job["running"] and job["stopping"]:
        return "stopping"
    if locked or (job and job["running"]):
        if record and record.status == "running":
            return "running"
        return "running" if job and record and (record.ended or "") > job["created"] else "starting"
    if record:
        return "killed" if record.status == "running" else record.status
    return "interrupted" if job and job["stopping"] else "failed"


def _is_studios(record: RunRecord) -> bool:
    """Returns whether the last attempt looks like a job of studio's, which always asks for JSON."""
    return "--json" in record.command


def labels(paths: Iterable[Path]) -> dict[Path, str]:
    """Names each run by its folder, with as many parent folders as it takes to tell it from the others."""
    by_name = defaultdict(list)
    for path in paths:
        by_name[path.name].append(path)
    found: dict[Path, str] = {}
    for group in by_name.values():
        length = 1
        while len({path.parts[-length:] for path in group}) < len(set(group)):
            length += 1
        found |= {path: str(Path(*path.parts[-length:])) for path in group}
    return found


class History:
    def __init__(self, places: AllowedFolders, catalog: Catalog, jobs: Jobs, form: TrainForm) -> None:
        self.places, self.catalog, self.jobs, self.form = places, catalog, jobs, form
        self._metrics = lru_cache(12)(Metrics)

    def all(self) -> list[Run]:
        """Returns the runs in the allowed folders, after scanning those again."""
        self.catalog.found(anew=True)
        return self._among(index.noted(self.places.home))[0]

    def _among(self, noted: list[Path]) -> tuple[list[Run], int]:
        """Returns the runs, live and new ones first, and how many of `noted` are not in allowed folders."""
        jobs = {Path(job.subject): job for job in reversed(self.jobs.all("train"))}
        inside = list(filter(self.places.allows, {*noted, *self.catalog.found().runs, *jobs}))
        runs = []
        for path in inside:
            with suppress(Missing):
                runs.append(self._read(path, jobs.get(path)))
        runs.sort(key=lambda run: (run.is_live, run.created, run.path), reverse=True)
        return runs, len(set(noted).difference(inside))

    def listing(self) -> dict[str, Any]:
        runs, outside = self._among(index.noted(self.places.home))
        label_of = labels(run.path for run in runs)
        return {"runs": [run.summary() | {"label": label_of[run.path]} for run in runs], "outside": outside}

    def find(self, text: str) -> Run:
        path = self._folder(text)
        return self._read(path, self._job(path))

    def _folder(self, text: str) -> Path:
        return self.places.inside(text).resolve()

    def _job(self, path: Path) -> Job | None:
        return next(iter(self.jobs.all("train", str(path))), None)

    def _read(self, path: Path, job: Job | None) -> Run:
        """Reads the run in an allowed folder."""
        folder, record, line, error = Folder(path), None, None, None
        try:
            for link in filter(Path.is_symlink, (folder.record_file, folder.metrics, path / LOCK)):
                self.places.inside(link)
            record, line = folder.record(), last_line(folder.metrics)
        except TrainreadyError as failure:
            error = problem(failure)
        state: dict[str, Any] | None = self.jobs.state(job) | {"created": job.created} if job else None
        if state and not state["running"]:
            trained_in_terminal = record and record.started > state["created"] and not _is_studios(record)
            output_was_deleted = (state["result"] or {}).get("plan") and not record
            if trained_in_terminal or output_was_deleted:
                state = None
        if not (record or state or error):
            raise Missing(f"{path} holds no run", hint="it may have been renamed, moved or deleted")
        if record and record.cause:
            error = {"message": record.cause, "details": f"Its log is {folder.log}.", "hint": ""}
        locked = bool(record and record.status == "running" and is_lock_held(path / LOCK))
        status = status_of(record, state, locked=locked)
        if record and status == "running" and not (state and state["running"]):
            stop_file = self._stop_file(record)
            status = "stopping" if stop_file and stop_file.exists() else status
        return Run(path, status, record, line, state, (state and state["error"]) or error)

    def _stop_file(self, record: RunRecord) -> Path | None:
        """Returns the file that Ctrl-C writes in the terminal that is training this run."""
        for file in self.places.home.environments.glob("*/scratch/run-*/job.json"):
            with suppress(OSError, ValueError, KeyError):
                if (asked := json.loads(file.read_bytes()))["attempt"] == record.attempt:
                    return Path(asked["stop_file"])
        return None

    def curves(self, text: str, names: tuple[str, ...] = CHARTED) -> dict[str, Any]:
        return self._metrics(self.places.inside(Folder(self._folder(text)).metrics)).read(names)

    def start(self, argv: list[str], path: Path, *, confined: bool = True) -> dict[str, str]:
        with self.jobs.lock:
            job = self._job(path)
            if (job and self.jobs.is_running(job)) or is_lock_held(path / LOCK):
                raise Folder(path).busy()
            self.jobs.start("train", argv, str(path), confined=confined)
        return {"path": str(path)}

    def resume(self, text: str) -> dict[str, str]:
        run = self.find(text)
        path, record = run.path, run.require_record()
        if (nodes := record.settings.nodes) > 1:
            hint = "repeat each machine's command in its terminal, with `--resume`"
            raise BadInput(f"{path.name} trains on {nodes} machines, and studio starts only one", hint=hint)
        argv, values = ["train", "--output", str(path), "--resume"], {"output": str(path), "resume": True}
        try:
            confined = self._check_resume(path, values)
        except Forbidden as error:
            advice = (error.advice, "; or in a terminal: ", Command(*argv))
            raise Forbidden(error.message, hint=advice) from None
        return self.start(argv, path, confined=confined)

    def _check_resume(self, path: Path, values: Values) -> bool:
        """Refuses a file or code that only `run.json` names. Returns whether the run must be confined."""
        entry = index.read(self.places.home, path) or index.Entry(str(path))
        settings = make_request(values).settings
        if not entry.allows_code(settings):
            message = f"{path.name} would run the code of {settings.model}, which you have not allowed here"
            raise Forbidden(message, hint="if you trust that code, press “Use for a new run”")
        if entry.allows_inputs(settings):  # the user has named these same files in a terminal
            return False
        self.form.request(values)
        return True

    def stop(self, text: str, *, at_once: bool = False) -> None:
        """Asks a run to write a checkpoint and stop. Asking again does nothing, unless `at_once`."""
        run = self.find(text)
        job = self._job(run.path)
        if job and self.jobs.is_running(job):
            with self.jobs.lock:
                if at_once or not self.jobs.state(job)["stopping"]:
                    self.jobs.stop(job)
        elif stop_file := run.record and self._stop_file(run.record):
            stop_file.touch()
        else:
            raise BadInput(f"{run.path.name} is not training here", hint="stop it where it was started")

    def dismiss(self, text: str) -> None:
        """Forgets the jobs of a run that failed to start. The run's own files are not touched."""
        for job in self.jobs.all("train", str(self._folder(text))):
            self.jobs.forget(job)
