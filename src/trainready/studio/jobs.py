"""Runs trainready's commands as detached processes. A job's folder has all of its state."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import sys
import threading
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec import Struct, field

from trainready.core import documents, process
from trainready.core.errors import Damaged, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import redact
from trainready.core.storage import is_locked
from trainready.core.text import command_line
from trainready.studio.allowed_folders import AllowedFolders, Missing
from trainready.studio.moves import relocate_in
from trainready.studio.stamps import modified
from trainready_runtime.core.image_log import IMAGE_LOG, changed_images
from trainready_runtime.core.protocol import IMAGE_FOLDERS, PYTHON_FLAGS

PYTHON = (sys.executable, *PYTHON_FLAGS, "-m")  # -I: the user's folder may hold a json.py
MAX_KEPT_JOBS = 100
KEPT_WITH_THEIR_RUN = ("export", "eval")  # the kinds whose jobs are the only record of their results


class Job(Struct, frozen=True):
    id: str
    kind: str
    subject: str  # the run that it concerns, or the browser tab of a preview
    argv: list[str] = field(name="words")
    created: str
    stamp: str = ""  # identifies its inputs, to tell later whether its result is out of date


def _new_id() -> str:
    return f"{time.time_ns():x}{secrets.token_hex(2)}"  # ids sort by time


def record_finished(
    home: Home, kind: str, argv: list[str], subject: str, stamp: str, *, result: object
) -> None:
    """Records a command that ran in a terminal, so that studio shows its result. Errors are ignored."""
    if IMAGE_FOLDERS in os.environ:  # studio has started this command, so it is a job already
        return
    job = Job(_new_id(), kind, subject, argv, documents.now(), stamp)
    folder = home.studio / "jobs" / job.id
    with suppress(OSError, UnicodeError):
        home.studio.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(parents=True)
        documents.write(folder / "result", result)
        documents.write(folder / "job.json", job)


def flag_values(argv: list[str], flag: str) -> list[str]:
    """Returns the values that a command line gives a flag."""
    return [value for before, value in pairwise(argv) if before == flag]


def is_lock_held(lock: Path) -> bool:
    with suppress(OSError):
        return is_locked(lock)
    return False


def problem(error: TrainreadyError) -> dict[str, str]:
    """Returns an error as JSON for the page, without the credentials in any URL."""
    return {name: redact(getattr(error, name)) for name in ("message", "details", "hint")}


class Jobs:
    def __init__(self, places: AllowedFolders) -> None:
        self.root = places.own / "jobs"
        self.env = os.environ | {"TRAINREADY_HOME": str(places.home.root)}
        self.confined_env = self.env | places.variables()
        self.lock = threading.RLock()  # callers also take it, to check for a job and then start one
        self._children: dict[str, process.Child] = {}
        self._read: dict[Path, Job] = {}

    def start(
        self,
        kind: str,
        argv: list[str],
        subject: str = "",
        stamp: str = "",
        *,
        confined: bool = True,
        image_log: Path | None = None,
    ) -> Job:
        """Starts a command. If `confined`, it reads only the images that are in the allowed folders.

        It logs the images that it looks for in `image_log`, or else in its own folder.
        """
        with self.lock:
            for old in self.all()[MAX_KEPT_JOBS:]:
                if old.kind not in KEPT_WITH_THEIR_RUN or not Path(old.subject, "run.json").is_file():
                    self.forget(old)
            job = Job(_new_id(), kind, subject, argv, documents.now(), stamp)
            folder = self.root / job.id
            folder.mkdir()
            env = self.confined_env if confined else self.env
            with (folder / "result").open("wb") as result, (folder / "log").open("wb") as log:
                self._children[job.id] = process.spawn(
                    [*PYTHON, "trainready.studio.job", str(folder), *argv, "--json"],
                    env=env | {IMAGE_LOG: str(image_log or folder / "images")},
                    stdout=result,
                    stderr=log,
                    own_group=True,
                    hidden=True,
                )
            documents.write(folder / "job.json", job)
        return job

    def all(self, kind: str | None = None, subject: str | None = None) -> list[Job]:
        """Returns the jobs of a kind and subject, newest first."""
        jobs, known = [], self._read
        for file in sorted(self.root.glob("*/job.json"), reverse=True):
            with suppress(TrainreadyError):
                known[file] = known.get(file) or documents.read(file, Job, Damaged, "")
                jobs.append(known[file])
        return [job for job in jobs if kind in (None, job.kind) and subject in (None, job.subject)]

    def named(self, name: str) -> Job:
        if job := next((job for job in self.all() if job.id == name), None):
            return job
        raise Missing("that job is no longer known", hint="start it again")

    def is_running(self, job: Job) -> bool:
        with self.lock:
            child = self._children.get(job.id)  # our own child may not have taken its lock yet
            return child.poll() is None if child else is_lock_held(self.root / job.id / "lock")

    def ended(self, job: Job) -> float:
        """Returns the time at which a job that is no longer running last wrote anything."""
        return max(modified(self.root / job.id / name) for name in ("result", "log"))

    def has_changed_images(self, job: Job) -> bool:
        return bool(changed_images(self.root / job.id / "images"))

    def stop(self, job: Job) -> None:
        if self.is_running(job):
            for name in ("stopping", "stop"):
                (self.root / job.id / name).touch()

    def forget(self, job: Job) -> None:
        if not self.is_running(job):
            shutil.rmtree(self.root / job.id, ignore_errors=True)

    def follow_move(self, old: Path, new: Path) -> None:
        """Updates the paths in the commands and results of the jobs that have ended."""
        with self.lock:
            for job in self.all():
                if not self.is_running(job):
                    relocate_in(self.root / job.id / "result", old, new)
                    relocate_in(self.root / job.id / "job.json", old, new)
            self._read = {}

    def state(self, job: Job) -> dict[str, Any]:
        """Returns a job's status, its last lines of output and its result, for the page."""
        folder, running = self.root / job.id, self.is_running(job)
        lines: list[str] = []
        result = error = None
        with suppress(OSError), (folder / "log").open("rb") as log:
            lines = [line.strip() for line in process.tail(log).splitlines() if line.strip()]
        stopping = (folder / "stopping").exists()
        if not running:
            try:
                result = json.loads((folder / "result").read_bytes())
                error = result.get("error")
            except (OSError, ValueError):
                message = "it was stopped" if stopping else "it ended without an answer, as if it was killed"
                error = {"message": message, "details": "\n".join(lines[-5:]), "hint": "start it again"}
        return {
            "id": job.id,
            "kind": job.kind,
            "command": command_line(job.argv),
            "running": running,
            "stopping": stopping,
            "lines": lines[-40:],
            "notices": [re.sub("^warning: ", "", line) for line in lines if line.startswith("warning: ")],
            "result": result,
            "error": error,
        }
