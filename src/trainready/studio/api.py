"""The endpoints that studio's page calls. A method's parameters come from the query or the JSON body."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from trainready import __version__
from trainready.core.documents import FORMAT
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.reporter import Reporter
from trainready.core.text import command_line
from trainready.doctor.api import DoctorRequest, examine
from trainready.env.api.choices import Choices
from trainready.env.store import state
from trainready.export.request import Format
from trainready.hardware.manifests import load_manifests
from trainready.install.plan import make_plan
from trainready.studio import catalog, stamps, train_form, uploads
from trainready.studio.allowed_folders import AllowedFolders, Missing
from trainready.studio.chats import Chats
from trainready.studio.conversations import Setup
from trainready.studio.history import History
from trainready.studio.jobs import Job, Jobs, problem
from trainready.studio.load import Load
from trainready.studio.tools import Tools, read_servers
from trainready_runtime.core.host_limits import read_host_limits

CHORES = {"install": ["install", "--yes"], "verify": ["verify"], "repair": ["doctor", "--fix", "--yes"]}
MAX_PREVIEWS = 8  # of all tabs; a hidden tab fetches its result only when it is shown again
WeightType = Annotated[str, Meta(pattern=r"^[a-z0-9_]{0,20}\Z")]  # it becomes part of a file's name


class Api:
    """Routes by method name: `get_run_loss` answers GET /api/run/loss, and `post_train` POST /api/train."""

    def __init__(self, places: AllowedFolders, tools_file: Path) -> None:
        self.places, self.jobs = places, Jobs(places)
        self.load = Load(load_manifests(places.home.manifests))
        self.catalog, self.form = catalog.Catalog(places), train_form.TrainForm(places)
        self.history = History(places, self.catalog, self.jobs, self.form)
        self.chats = Chats(places, Tools(tools_file, places.own / "mcp.log"))

    def routes(self) -> list[tuple[str, str, Callable[..., object]]]:
        routes = []
        for name in dir(self):
            verb, _, path = name.partition("_")
            if verb in ("get", "post"):
                routes.append((verb, f"/api/{path.replace('_', '/')}", getattr(self, name)))
        return routes

    def get_about(self) -> object:
        folders = list(map(str, self.places.folders))
        return {"version": __version__, "folders": folders, "upload_limit": uploads.MAX_BYTES}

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

    def get_form(self) -> object:
        return train_form.form()

    def get_models(self, search: str = "") -> object:
        models = catalog.search_hub(search) if search.strip() else self.catalog.models()
        evidence = self.get_environment()["evidence"]
        memory = evidence and self._training_memory(evidence.device)
        bytes_per_weight = 4 if evidence and evidence.device == "cpu" else 2
        return [
            model | {"fit": catalog.fit(model["parameters"], memory, bytes_per_weight)} for model in models
        ]

    def _training_memory(self, device: str) -> int | None:
        if device in ("cpu", "mps"):
            return read_host_limits().usable_bytes
        plan = make_plan(self.places.home, Choices(), Reporter(), offline=True).plan
        return max((gpu.memory_bytes or 0 for gpu in plan.gpus), default=None)

    def get_data(self) -> object:
        return self.catalog.data()

    def post_upload_delete(self, name: str) -> None:
        file = next((each for each in self.places.uploads.iterdir() if each.name == name), None)
        if file is None:
            raise Missing("there is no such upload", hint="reload the page")
        file.unlink()

    def post_command(self, options: dict[str, str]) -> object:
        argv, folder = self.form.training(options)
        return {
            "command": command_line(argv),
            "output": self.places.short(folder),
            "inherited": self.form.inherited(options),
            "stamp": self.form.stamp(options),
        }

    def post_preview(self, options: dict[str, str], tab: str = "") -> object:
        """Starts a dry run in place of that tab's earlier one, unless that one still holds."""
        argv, stamp = self.form.preview(options), self.form.stamp(options)
        with self.jobs.lock:
            previews = self.jobs.all("preview")
            own = [job for job in previews if job.subject == tab]
            if own and own[0].stamp == stamp:
                earlier = self.jobs.state(own[0])
                # A failure or a lack of memory may have a cause that no stamp covers, so it is tried again.
                is_good = earlier["running"] or (earlier["result"] or {}).get("fits")
                if is_good and not earlier["stopping"]:
                    return earlier
            self._discard(own + previews[MAX_PREVIEWS:])
            self.chats.engines.unload()
            return self.jobs.state(self.jobs.start("preview", argv, tab, stamp))

    def _discard(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.jobs.stop(job)
            self.jobs.forget(job)

    def _free_memory(self) -> None:
        """Stops previews and unloads chat models, because a run plans with the memory that is free."""
        self._discard(self.jobs.all("preview"))
        self.chats.engines.unload()

    def post_train(self, options: dict[str, str]) -> object:
        argv, folder = self.form.training(options)
        self._free_memory()
        return self.history.start(argv, folder)

    def get_runs(self) -> object:
        return self.history.listing()

    def get_run(self, path: str) -> object:
        return self.history.detail(path)

    def get_run_loss(self, path: str) -> object:
        return self.history.curves(path, ("loss",))["curves"].get("loss", [])

    def post_run_stop(self, path: str, at_once: bool = False) -> None:
        self.history.stop(path, at_once=at_once)

    def post_run_resume(self, path: str) -> object:
        self._free_memory()
        return self.history.resume(path)

    def post_run_dismiss(self, path: str) -> None:
        self.history.dismiss(path)

    def post_run_export(self, path: str, format: Format, type: WeightType = "") -> object:
        return self.history.export(path, format, type)

    def get_chat_choices(self) -> object:
        files = self.catalog.found(anew=True).ggufs
        runs = [run for run in self.history.listing()["runs"] if run["status"] == "finished"]
        try:
            servers, fault = list(read_servers(self.chats.tools.file)), None
        except BadInput as error:
            servers, fault = [], problem(error)
        return {
            "runs": [{"path": run["path"], "name": self.places.short(Path(run["path"]))} for run in runs],
            "files": [{"path": str(file), "name": self.places.short(file)} for file in files],
            "tools": {"file": str(self.chats.tools.file), "servers": servers, "problem": fault},
        }

    def get_tools(self) -> object:
        return self.chats.tools.overview()

    def get_chats(self) -> object:
        return {"chats": self.chats.saved.listing(), "loaded": self.chats.engines.names}

    def get_chat(self, id: str, seen: int = 0, first: int = 0) -> object:
        return self.chats.view(id, seen, first)

    def post_chat(self, question: str, setup: Setup, id: str | None = None) -> object:
        return {"id": self.chats.ask(id, question, setup)}

    def post_chat_consent(self, id: str, call: str, allow: bool) -> None:
        self.chats.decide(id, call, allow=allow)

    def post_chat_stop(self, id: str) -> None:
        self.chats.stop(id)

    def post_chat_delete(self, id: str) -> None:
        self.chats.delete(id)

    def post_unload(self) -> None:
        self.chats.engines.unload()
