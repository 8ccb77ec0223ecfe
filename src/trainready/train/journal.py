"""Tracks a run's state from its events, and writes `run.json`, `train.log` and `loss.svg`."""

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
from trainready.train import plot
from trainready.train.curves import read_curves
from trainready.train.folder import RunRecord, Status
from trainready.train.request import TrainRequest
from trainready_runtime.core import ownership
from trainready_runtime.core.protocol import Event, Finished, Planned


class Journal:
    """The state of one attempt at a run."""

    def __init__(
        self, request: TrainRequest, evidence: object, argv: Sequence[str], show: Callable[[Event], None]
    ) -> None:
        """`evidence` is the environment's verification. It is None where trainready did not install it."""
        self.request = request
        self.evidence = evidence
        self.argv = argv
        self.show = show
        self.notices: list[str] = []
        self.unlogged = b""  # buffered for `train.log` until this run has claimed the folder
        self.attempt = secrets.token_hex(8)
        self.started = documents.now()
        self.step = request.earlier.step if request.earlier and request.continues else 0
        self.loss: float | None = None
        self.planned: Planned | None = None
        self.finished: Finished | None = None
        self.training = False
        self.complete = False
        self.saved_step: int | None = None
        self.record: RunRecord | None = None  # None until this run has claimed the folder
        self.retry_flags: list[str] = []  # suggested after the loss diverged
        # With `--overwrite`, the earlier run stays until this one has completed a step.
        earlier, folder = request.earlier, request.folder
        self.keeps_earlier_run = bool(
            request.mode.overwrite and earlier and folder and folder.holds_work(earlier)
        )

    def notice(self, message: str) -> None:
        self.on_event({"event": "notice", "message": message})

    def on_event(self, event: Event) -> None:
        """Records an event, and then shows it."""
        self._record(event)
        self.show(event)

    def _record(self, event: Event) -> None:
        if event["event"] == "notice":
            self.notices.append(redact(event["message"]))
            self.log_warning(self.notices[-1])
        elif event["event"] == "planned" and not self.planned:
            self.planned = event
            if not self.keeps_earlier_run:
                self._claim_folder(event)
        elif event["event"] == "claiming" and self.keeps_earlier_run and self.planned:
            self.keeps_earlier_run = False
            self._claim_folder(self.planned)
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
            self.saved_step, self.retry_flags = event["saved_step"] or None, event["cure"]
        elif event["event"] == "finished" and not self.finished:  # the first worker to fail has the cause
            self.finished = event

    def _claim_folder(self, event: Planned) -> None:
        """Clears an earlier run that is being replaced, and writes this run's record."""
        folder, earlier = self.request.folder, self.request.earlier
        if not folder:
            return
        if earlier and (backup := folder.adopt(earlier)):
            self.notice(f"the stored run's small files were copied to {backup}, in case they were edited")
        if earlier and not self.request.continues:
            folder.clear(earlier)
        record = RunRecord(
            status="running",
            step=self.step,
            saved_step=folder.saved_step(),
            attempt=self.attempt,
            settings=self.request.settings,
            plan=dict(event["plan"]),
            created=earlier.created if earlier and self.request.continues else self.started,
            started=self.started,
            command=command_line(self.argv).encode(errors="backslashreplace").decode(),
            version=__version__,
        )
        if not earlier:  # written first, since a folder with files but no `run.json` counts as the user's
            documents.write(folder.record_file, replace(record, attempt="", status="interrupted"))
        folder.open_logs()
        if self.evidence:
            folder.write_own(folder.evidence, documents.encode(self.evidence).encode())
        documents.write(folder.record_file, record)  # the runtime waits for this before it records files
        self.record = record

    def _update(self, **fields: object) -> None:
        if self.record and self.request.folder:
            saved_step = self.request.folder.saved_step()
            self.record = replace(self.record, step=self.step, saved_step=saved_step, **fields)
            with suppress(OSError):  # the runtime reports a full disk
                documents.write(self.request.folder.record_file, self.record)

    def copy_log(self, stderr: IO[bytes]) -> None:
        """Appends the runtime's new output to `train.log`."""
        if self.record:
            self._log(stderr.read())

    def log_warning(self, message: str) -> None:
        self._log(f"warning: {message}\n".encode(errors="backslashreplace"))

    def _log(self, output: bytes) -> None:
        self.unlogged += output
        if self.record and self.request.folder and self.unlogged:
            with suppress(OSError), self.request.folder.log.open("ab") as log:
                log.write(self.unlogged)
            self.unlogged = b""

    def close(self, status: Status, cause: str = "") -> None:
        """Writes the final record and the plot, and records the logs' final content."""
        if self.record and self.request.continues and not self.training:
            # The resumed run never began to train, so the earlier record and its settings stay.
            self.record = self.request.earlier
            self._update()
        else:
            self._update(status=status, cause=cause, ended=documents.now())
        folder = self.request.folder
        if self.record and folder:
            with suppress(OSError):
                folder.log.touch()
                if curves := read_curves(folder.metrics):
                    folder.write_own(folder.plot, plot.svg(curves).encode())
            with suppress(OSError):
                ownership.seal(folder.path)
