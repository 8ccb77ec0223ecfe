"""The endpoints of the Machine view, and those that every view calls."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from trainready import __version__
from trainready.core.documents import FORMAT
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.reporter import Reporter
from trainready.doctor.api import DoctorRequest, examine
from trainready.env.api.choices import Choices
from trainready.env.store import state
from trainready.hardware.manifests import load_manifests
from trainready.install.plan import make_plan
from trainready.studio import stamps
from trainready.studio.api.services import Services
from trainready.studio.jobs import problem
from trainready.studio.load import Load

CHORES = {"install": ["install", "--yes"], "verify": ["verify"], "repair": ["doctor", "--fix", "--yes"]}


class MachineApi:
    def __init__(self, services: Services) -> None:
        self.places = services.places
        self.jobs = services.jobs
        self.load = Load(load_manifests(self.places.home.manifests))

    def get_about(self) -> object:
        folders = list(map(str, self.places.folders))
        return {"version": __version__, "folders": folders}

    def get_load(self) -> object:
        return self.load.read()

    def get_plan(self) -> dict[str, Any]:
        return {"format": FORMAT} | make_plan(
            self.places.home, Choices(), Reporter(), offline=True
        ).document()

    def get_doctor(self) -> object:
        return {"format": FORMAT} | examine(self.places.home, DoctorRequest(), Reporter()).document()

    def get_environment(self) -> dict[str, Any]:
        home = self.places.home
        stamp = stamps.environment_stamp(home)
        try:
            generation = state.active_generation(home)
        except TrainreadyError as error:
            chore = self._last_chore([home.state])
            return {"problem": problem(error), "evidence": None, "chore": chore, "stamp": stamp}
        record = generation.readable_record()
        return {
            "number": generation.number,
            "evidence": generation.evidence(),
            "torch_version": record and record.candidate.version,
            "failed_builds": record.failed_builds if record else (),
            "chore": self._last_chore([home.state, generation.evidence_file]),
            "stamp": stamp,
        }

    def _last_chore(self, records: list[Path]) -> dict[str, Any] | None:
        """Returns the newest chore, unless a later command has rewritten one of the environment's records."""
        job = next(iter(self.jobs.all("chore")), None)
        if job is None:
            return None
        chore = self.jobs.state(job)
        is_outdated = not chore["running"] and max(map(stamps.modified, records)) > self.jobs.ended(job)
        return None if is_outdated else chore

    def post_chore(self, name: Literal["install", "verify", "repair"]) -> object:
        with self.jobs.lock:
            if any(map(self.jobs.is_running, self.jobs.all("chore"))):
                raise BadInput("the environment is being worked on already", hint="let that finish")
            return self.jobs.state(self.jobs.start("chore", CHORES[name]))

    def get_job(self, id: str) -> object:
        return self.jobs.state(self.jobs.named(id))

    def post_job_stop(self, id: str) -> None:
        self.jobs.stop(self.jobs.named(id))
