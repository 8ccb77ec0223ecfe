"""What a run's events amount to, and the files that the manager keeps of them in the output folder."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

from msgspec.structs import replace

from trainready import __version__
from trainready.core import documents
from trainready.core.reporter import redact
from trainready.core.text import command_line
from trainready.env.store.evidence import Evidence
from trainready.train import plot
from trainready.train.curves import read_curves
from trainready.train.folder import RunRecord, Status
from trainready.train.request import TrainRequest
from trainready_runtime.core import ownership
from trainready_runtime.core.protocol import Event, Finished, Planned


class Journal:
    def __init__(
        self, order: TrainRequest, evidence: Evidence, words: Sequence[str], show: Callable[[Event], None]
    ) -> None:
        self.order, self.evidence, self.words, self.show = order, evidence, words, show
        self.notices: list[str] = []
        self.unlogged = b""  # for `train.log`, once the folder is this run's
        self.attempt = secrets.token_hex(8)
        self.started = documents.now()
        self.step = order.earlier.step if order.earlier and order.continues else 0
        self.loss: float | None = None
        self.planned: Planned | None = None
        self.finished: Finished | None = None
        self.training = False
        self.complete = False
        self.saved_step: int | None = None
        self.record: RunRecord | None = None  # None until the folder is this run's
        self.cure: list[str] = []  # flags, for a run that diverged
        # Whether the folder still holds the work that `--overwrite` is to replace.
        self.sparing = bool(
            order.mode.overwrite and order.earlier and order.folder and order.folder.holds_work(order.earlier)
        )

    def notice(self, message: str) -> None:
        self.take({"event": "notice", "message": message})

    def take(self, event: Event) -> None:
        """Note an event, and then show it."""
        self._note(event)
        self.show(event)

    def _note(self, event: Event) -> None:
        if event["event"] == "notice":
            self.notices.append(redact(event["message"]))
            self.log_warning(self.notices[-1])
        elif event["event"] == "planned" and not self.planned:
            self.planned = event
            if not self.sparing:
                self._begin(event)
        elif event["event"] == "claiming" and self.sparing and self.planned:
            self.sparing = False
            self._begin(self.planned)
        elif event["event"] == "training":
            self.training, self.step = True, event["after_step"]
            self.saved_step = self.step or None
        elif event["event"] == "trained":
            self.step, self.loss = event["metrics"]["step"], event["metrics"].get("loss")
        elif event["event"] == "saved":
            self.step = self.saved_step = event["step"]
            self.complete |= event["final"]
            self._update()
        elif event["event"] == "set_back":
            self.saved_step, self.cure = event["saved_step"] or None, event["cure"]
        elif event["event"] == "finished" and not self.finished:  # the others only follow the first to fail
            self.finished = event

    def _begin(self, event: Planned) -> None:
        folder, earlier = self.order.folder, self.order.earlier
        if not folder:
            return
        if earlier and (backup := folder.adopt(earlier)):
            self.notice(f"the stored run's small files were copied to {backup}, in case they were edited")
        if earlier and not self.order.continues:
            folder.clear(earlier)
        record = RunRecord(
            status="running",
            step=self.step,
            saved_step=folder.saved_step(),
            attempt=self.attempt,
            settings=self.order.settings,
            plan=dict(event["plan"]),
            created=earlier.created if earlier and self.order.continues else self.started,
            started=self.started,
            command=command_line(self.words).encode(errors="backslashreplace").decode(),
            version=__version__,
        )
        if not earlier:  # first of all, since a folder with files and no `run.json` is the user's
            documents.write(folder.record_file, replace(record, attempt="", status="interrupted"))
        folder.open_logs()
        folder.write_own(folder.evidence, documents.encode(self.evidence).encode())
        documents.write(folder.record_file, record)  # the runtime waits for this before it records files
        self.record = record

    def _update(self, **fields: object) -> None:
        if self.record and self.order.folder:
            saved_step = self.order.folder.saved_step()
            self.record = replace(self.record, step=self.step, saved_step=saved_step, **fields)
            with suppress(OSError):  # a full disk must come out as the runtime's error
                documents.write(self.order.folder.record_file, self.record)

    def copy_log(self, stderr: IO[bytes]) -> None:
        if self.record:
            self._log(stderr.read())

    def log_warning(self, message: str) -> None:
        self._log(f"warning: {message}\n".encode(errors="backslashreplace"))

    def _log(self, news: bytes) -> None:
        self.unlogged += news
        if self.record and self.order.folder and self.unlogged:
            with suppress(OSError), self.order.folder.log.open("ab") as log:
                log.write(self.unlogged)
            self.unlogged = b""

    def close(self, status: Status, cause: str = "") -> None:
        if self.record and self.order.continues and not self.training:
            # Such as a checkpoint that refuses other data: the run stays as it was, with its own settings.
            self.record = self.order.earlier
            self._update()
        else:
            self._update(status=status, cause=cause, ended=documents.now())
        if self.record and (folder := self.order.folder):
            with suppress(OSError):
                folder.log.touch()
                if curves := read_curves(folder.metrics):
                    folder.write_own(folder.plot, plot.svg(curves).encode())
            with suppress(OSError):
                ownership.seal(folder.path)
