"""The endpoints of the Train view."""

from __future__ import annotations

from trainready.core.reporter import Reporter
from trainready.core.text import command_line
from trainready.env.api.choices import Choices
from trainready.install.plan import make_plan
from trainready.studio import catalog, train_form
from trainready.studio.allowed_folders import Missing
from trainready.studio.api.machine import MachineApi
from trainready.studio.api.services import Services
from trainready_runtime.core.host_limits import read_host_limits

MAX_PREVIEWS = 8  # of all tabs; a hidden tab fetches its result only when it is shown again


class TrainApi:
    def __init__(self, services: Services, machine: MachineApi) -> None:
        self.services, self.machine = services, machine
        self.places = services.places
        self.jobs = services.jobs
        self.catalog = services.catalog
        self.form = services.form
        self.history = services.history
        self.chats = services.chats

    def get_form(self) -> object:
        return train_form.form()

    def get_models(self, search: str = "") -> object:
        models = catalog.search_hub(search) if search.strip() else self.catalog.models()
        evidence = self.machine.get_environment()["evidence"]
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
            self.services.discard(own + previews[MAX_PREVIEWS:])
            self.chats.engines.unload()
            return self.jobs.state(self.jobs.start("preview", argv, tab, stamp))

    def post_train(self, options: dict[str, str]) -> object:
        argv, folder = self.form.training(options)
        self.services.free_memory()
        return self.history.start(argv, folder)
