"""The endpoints of the Runs view."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from trainready.export.request import Format
from trainready.studio.api.services import Services

WeightType = Annotated[str, Meta(pattern=r"^[a-z0-9_]{0,20}\Z")]  # it becomes part of a file's name


class RunsApi:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.history = services.history

    def get_runs(self) -> object:
        return self.history.listing()

    def get_run(self, path: str) -> object:
        return self.history.detail(path)

    def get_run_loss(self, path: str) -> object:
        return self.history.curves(path, ("loss",))["curves"].get("loss", [])

    def post_run_stop(self, path: str, at_once: bool = False) -> None:
        self.history.stop(path, at_once=at_once)

    def post_run_resume(self, path: str) -> object:
        self.services.free_memory()
        return self.history.resume(path)

    def post_run_dismiss(self, path: str) -> None:
        self.history.dismiss(path)

    def post_run_export(self, path: str, format: Format, type: WeightType = "") -> object:
        return self.history.export(path, format, type)
