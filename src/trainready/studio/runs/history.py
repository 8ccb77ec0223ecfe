"""Lists training runs with their status, and stops, resumes and exports them."""

from __future__ import annotations

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.studio.allowed_folders import AllowedFolders, Missing
from trainready.studio.catalog import Catalog
from trainready.studio.jobs import Job, Jobs, is_lock_held, problem
from trainready.studio.runs.metrics import CHARTED, Metrics, last_line
from trainready.studio.stamps import modified
from trainready.studio.train_form import TrainForm, unused
from trainready.train import index
from trainready.train.folder import LOCK, Folder, RunRecord
from trainready_runtime.core.stages import describe_stage

LIVE = ("starting", "running", "stopping")
CLOCK_SLACK_SECONDS = 2  # an export may be on another file system than its job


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


class History:
    def __init__(self, places: AllowedFolders, catalog: Catalog, jobs: Jobs, form: TrainForm) -> None:
        self.places, self.catalog, self.jobs, self.form = places, catalog, jobs, form
        self._metrics = lru_cache(12)(Metrics)

    def listing(self) -> dict[str, Any]:
        jobs = {Path(job.subject): job for job in reversed(self.jobs.all("train"))}
        noted = set(index.noted(self.places.home))
        inside = list(filter(self.places.allows, {*noted, *self.catalog.found().runs, *jobs}))
        runs = []
        for path in inside:
            with suppress(Missing):
                runs.append(self._summary(path, jobs.get(path))[0])
        runs.sort(key=lambda run: (run["status"] in LIVE, run["created"]), reverse=True)
        return {"runs": runs, "outside": len(noted.difference(inside))}

    def _folder(self, text: str) -> Path:
        return self.places.inside(text).resolve()

    def _job(self, path: Path) -> Job | None:
        return next(iter(self.jobs.all("train", str(path))), None)

    def _summary(self, path: Path, job: Job | None) -> tuple[dict[str, Any], RunRecord | None]:
        folder, record, line, error = Folder(path), None, None, None
        try:
            for file in (folder.record_file, folder.metrics, path / LOCK):
                self.places.inside(file)
            record, line = folder.record(), last_line(folder.metrics)
        except TrainreadyError as failure:
            error = problem(failure)
        state: dict[str, Any] | None = self.jobs.state(job) | {"created": job.created} if job else None
        if state and not state["running"]:
            trained_in_terminal = (
                record and record.started > state["created"] and "--json" not in record.command
            )
            output_was_deleted = (state["result"] or {}).get("plan") and not record
            if trained_in_terminal or output_was_deleted:
                state = None
        if not (record or state or error):
            raise Missing(f"{path} holds no run", hint="it may have been moved or deleted")
        if record and record.cause:
            error = {"message": record.cause, "details": f"Its log is {folder.log}.", "hint": ""}
        locked = bool(record and record.status == "running" and is_lock_held(path / LOCK))
        created = state["created"] if state else ""
        summary = {
            "path": str(path),
            "name": path.name,
            "status": status_of(record, state, locked=locked),
            "step": line.step if line else 0,
            "steps": record and record.plan.get("steps"),
            "loss": line and line.loss,
            "model": record and record.settings.model,
            "method": record and record.settings.method,
            "after": list(map(describe_stage, record.plan.get("stages", ()))) if record else [],
            "created": record.created if record else created,
            "error": (state and state["error"]) or error,
            "job": state,
        }
        return summary, record

    def curves(self, text: str, names: tuple[str, ...] = CHARTED) -> dict[str, Any]:
        return self._metrics(self.places.inside(Folder(self._folder(text)).metrics)).read(names)

    def detail(self, text: str) -> dict[str, Any]:
        path = self._folder(text)
        summary, record = self._summary(path, self._job(path))
        exports = self._exports(path, record) if record else []
        command = record.command.removesuffix(" --json") if record else (summary["job"] or {}).get("command")
        return {
            **summary,
            **self.curves(text),
            "plan": record and record.plan,
            "settings": record and record.settings,
            "saved_step": Folder(path).saved_step() if record else 0,
            "command": command,
            "exports": exports,
        }

    def _exports(self, path: Path, record: RunRecord) -> list[dict[str, Any]]:
        """Returns the exports of the run's present weights, without those that were moved or changed."""
        exports = []
        for job in self.jobs.all("export", str(path)):
            state = self.jobs.state(job)
            is_current = job.stamp == record.attempt
            if output := (state["result"] or {}).get("output"):
                is_current &= 0 < modified(Path(output)) <= self.jobs.ended(job) + CLOCK_SLACK_SECONDS
            if is_current or state["running"]:
                exports.append(state)
        return exports

    def start(self, argv: list[str], path: Path) -> dict[str, str]:
        with self.jobs.lock:
            job = self._job(path)
            if (job and self.jobs.is_running(job)) or is_lock_held(path / LOCK):
                raise Folder(path).busy()
            self.jobs.start("train", argv, str(path))
        return {"path": str(path)}

    def resume(self, text: str) -> dict[str, str]:
        path = self._folder(text)
        argv = ["train", "--output", str(path), "--resume"]
        self.places.inside(Folder(path).record_file)
        try:
            self.form.request({"output": str(path), "resume": True})
        except BadInput as error:
            hint = (error.advice, f"; or in a terminal: {Command(*argv)}")
            raise type(error)(error.message, hint=hint, details=error.details) from None
        return self.start(argv, path)

    def stop(self, text: str, *, at_once: bool = False) -> None:
        """Asks a run to write a checkpoint and stop. Asking again does nothing, unless `at_once`."""
        path = self._folder(text)
        job = self._job(path)
        _, record = self._summary(path, job)
        if job and self.jobs.is_running(job):
            with self.jobs.lock:
                if at_once or not self.jobs.state(job)["stopping"]:
                    self.jobs.stop(job)
            return None
        # The run was started in a terminal. Write the stop file that Ctrl-C there would write.
        for file in self.places.home.environments.glob("*/scratch/run-*/job.json"):
            with suppress(OSError, ValueError):
                if record and (asked := json.loads(file.read_bytes()))["attempt"] == record.attempt:
                    return Path(asked["stop_file"]).touch()
        raise BadInput(f"{path.name} is not training here", hint="stop it where it was started")

    def dismiss(self, text: str) -> None:
        """Forgets the jobs of a run that failed to start. The run's own files are not touched."""
        for job in self.jobs.all("train", str(self._folder(text))):
            self.jobs.forget(job)

    def export(self, text: str, kind: str, weights: str) -> dict[str, Any]:
        path = self.places.tree_inside(self._folder(text))
        name = "-".join(filter(None, [path.name, "" if kind == "gguf" else kind, weights]))
        suffix = ".gguf" if "gguf" in kind else ""
        with self.jobs.lock:
            if any(map(self.jobs.is_running, self.jobs.all("export", str(path)))):
                raise BadInput(f"{path.name} is being exported already", hint="let that finish")
            target = self.places.inside(unused(self.places.folders[0] / "exports", name, suffix))
            target.parent.mkdir(exist_ok=True)
            argv = ["export", str(path), "--format", kind, "--output", str(target)]
            if weights:
                argv += ["--type", weights]
            record = Folder(path).record()
            job = self.jobs.start("export", argv, str(path), record.attempt if record else "")
            return self.jobs.state(job)
