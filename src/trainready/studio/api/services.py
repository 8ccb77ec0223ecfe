"""The objects that the endpoints of all views share."""

from __future__ import annotations

from pathlib import Path

from trainready.studio import catalog, train_form
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.chat.chats import Chats
from trainready.studio.downloads import Downloads
from trainready.studio.fits import Fits
from trainready.studio.jobs import Job, Jobs
from trainready.studio.runs.history import History
from trainready.studio.tools import Tools


class Services:
    def __init__(self, places: AllowedFolders, tools_file: Path) -> None:
        self.places, self.jobs = places, Jobs(places)
        self.catalog, self.form = catalog.Catalog(places), train_form.TrainForm(places)
        self.fits = Fits(places.home)
        self.history = History(places, self.catalog, self.jobs, self.form)
        self.chats = Chats(places, Tools(tools_file, places.own / "mcp.log"))
        self.downloads = Downloads()

    def discard(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.jobs.stop(job)
            self.jobs.forget(job)

    def free_memory(self) -> None:
        """Stops previews and unloads chat models, because a run plans with the memory that is free."""
        self.discard(self.jobs.all("preview"))
        self.fits.stop()
        self.chats.engines.unload()
