"""The endpoints of the Runs view."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from trainready.evaluation.request import DEFAULT_SAMPLES
from trainready.export.request import Format
from trainready.studio.api.services import Services
from trainready.studio.runs import settings
from trainready.studio.runs.deleting import Deleting
from trainready.studio.runs.evaluations import Evaluations
from trainready.studio.runs.exports import Exports
from trainready.studio.runs.renaming import Renaming
from trainready.train.folder import Folder

WeightType = Annotated[str, Meta(pattern=r"^[a-z0-9_]{0,20}\Z")]  # it becomes part of a file's name
Samples = Annotated[int, Meta(ge=0, le=100)]


class RunsApi:
    def __init__(self, services: Services) -> None:
        self.services, self.places, self.history = services, services.places, services.history
        self.exports = Exports(self.places, services.jobs)
        self.evaluations = Evaluations(self.places, services.jobs)
        self.renaming = Renaming(self.history, self.exports, services.chats)
        self.deleting = Deleting(self.history, self.exports, services.chats)

    def get_runs(self) -> object:
        return self.history.listing()

    def get_run(self, path: str) -> object:
        run = self.history.find(path)
        detail = {
            **run.summary(),
            **self.history.curves(path),
            "folder": self.places.short(run.path),
            "error": run.error,
            "job": run.job,
            "command": run.job and run.job["command"],
            "plan": None,
            "exports": self.exports.of(run),
            "evaluations": self.evaluations.of(run),
        }
        if record := run.record:
            detail |= settings.describe(record, run.path, self.places)
            detail |= {
                "plan": record.plan,
                "settings": record.settings,
                "saved_step": Folder(run.path).saved_step(),
            }
        return detail

    def get_run_loss(self, path: str) -> object:
        return self.history.curves(path, ("loss",))["curves"].get("loss", [])

    def get_run_settings(self, path: str) -> object:
        run = self.history.find(path)
        return settings.describe(run.require_record(), run.path, self.places)["options"]

    def post_run_stop(self, path: str, at_once: bool = False) -> None:
        self.history.stop(path, at_once=at_once)

    def post_run_resume(self, path: str) -> object:
        self.services.free_memory()
        return self.history.resume(path)

    def post_run_dismiss(self, path: str) -> None:
        self.history.dismiss(path)

    def post_run_rename(self, path: str, name: str) -> object:
        return {"path": str(self.renaming.rename(path, name))}

    def get_run_deletion(self, path: str) -> object:
        return self.deleting.preview(path)

    def post_run_delete(self, path: str, stamp: str, exports: bool, chats: bool) -> None:
        self.deleting.delete(path, stamp, with_exports=exports, with_chats=chats)

    def post_run_export(self, path: str, format: Format, type: WeightType = "") -> object:
        return self.exports.start(self.history.find(path), format, type)

    def post_run_download(self, path: str, file: str) -> object:
        return {
            "url": self.services.downloads.offer(self.exports.downloadable(self.history.find(path), file))
        }

    def post_run_eval(
        self, path: str, options: dict[str, str], against: str = "", samples: Samples = DEFAULT_SAMPLES
    ) -> object:
        run = self.history.find(path)
        argv = self.evaluations.command(run, options, against, samples)
        self.services.free_memory()
        return self.evaluations.start(run, argv)
