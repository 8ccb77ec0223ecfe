"""The endpoints of the Train view."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta

from trainready.core.text import command_line
from trainready.studio import catalog, reward_files, train_form, uploads
from trainready.studio.api.services import Services
from trainready.studio.jobs import problem
from trainready.studio.tables import Tables
from trainready_runtime.core.inspection import ASSUMED_LENGTH
from trainready_runtime.data.columns import KNOWN_COLUMNS

MAX_PREVIEWS = 8  # of all tabs; a hidden tab fetches its result only when it is shown again
ModelNames = Annotated[list[str], Meta(max_length=1000)]


class TrainApi:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.places = services.places
        self.jobs = services.jobs
        self.catalog = services.catalog
        self.form = services.form
        self.history = services.history
        self.chats = services.chats
        self.tables = Tables(services.form)

    def get_form(self) -> object:
        """Returns the facts from which the page builds the form."""
        return {
            "options": train_form.form(),
            "roles": list(KNOWN_COLUMNS),
            "uploads": {
                "max_bytes": uploads.MAX_BYTES,
                "max_files": uploads.MAX_FILES,
                "data": catalog.DATA_FILE.pattern,
                "pictures": catalog.PICTURE_FILE.pattern,
            },
        }

    def post_form_check(self, options: dict[str, str]) -> object:
        """Checks each field by itself, so the form need not be complete."""
        values, problems = self.form.check(options)
        return {
            "problems": {name: problem(error) for name, error in problems.items()},
            "max_memory": values.get("max_memory"),
            "tables_stamp": self.tables.stamp(options).text,
        }

    def post_tables(self, options: dict[str, str], downloads: list[str], tab: str, number: int) -> object:
        return self.tables.read(options, downloads, tab, number)

    def get_models(self, search: str = "") -> object:
        if not search.strip():
            return self.catalog.models()
        self.services.fits.forget_failures()
        return catalog.search_hub(search)

    def post_models_fit(self, names: ModelNames) -> object:
        models = {name: self.catalog.model_folder(name) for name in names}
        return {"models": self.services.fits.of(models), "assumed_length": ASSUMED_LENGTH}

    def get_data(self) -> object:
        return self.catalog.data()

    def get_rewards(self) -> object:
        return reward_files.rewards(self.catalog.found(anew=True).scripts, self.places)

    def post_upload_begin(self) -> object:
        return {"batch": uploads.begin_batch(self.places.uploads)}

    def post_upload_finish(self, batch: str, name: str) -> object:
        return {"path": self.places.short(uploads.finish_batch(self.places.uploads, batch, name))}

    def post_upload_delete(self, name: str) -> None:
        uploads.delete(self.places.uploads, name)

    def post_command(self, options: dict[str, str]) -> object:
        argv, folder = self.form.training(options)
        settings = self.form.dry_run_settings(options)
        return {
            "command": command_line(argv),
            "output": self.places.short(folder),
            "inherited": train_form.inherited(settings),
            "stamp": self.form.stamp(settings).text,
        }

    def post_preview(self, options: dict[str, str], tab: str = "") -> object:
        """Starts a dry run in place of that tab's earlier one, unless that one still holds."""
        argv, stamp = self.form.preview(options), self.form.stamp(self.form.dry_run_settings(options))
        with self.jobs.lock:
            previews = self.jobs.all("preview")
            own = [job for job in previews if job.subject == tab]
            if own and own[0].stamp == stamp.text:
                earlier = self.jobs.state(own[0])
                # A failure or a lack of memory may have a cause that no stamp covers, so it is tried again.
                is_good = earlier["running"] or (earlier["result"] or {}).get("fits")
                if is_good and not earlier["stopping"]:
                    return earlier
            self.services.discard(own + previews[MAX_PREVIEWS:])
            self.chats.engines.unload()
            job = self.jobs.start("preview", argv, tab, stamp.text, image_log=stamp.image_log)
            return self.jobs.state(job)

    def post_train(self, options: dict[str, str]) -> object:
        argv, folder = self.form.training(options)
        self.services.free_memory()
        return self.history.start(argv, folder)
