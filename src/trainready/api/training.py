"""Runs a training request in this process. The manager's own code checks it and keeps the run's records."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trainready.api import environment, process
from trainready.api.arguments import keywords, with_keywords
from trainready.api.callback import Callback
from trainready.api.data import StagedData
from trainready.api.progress import Progress
from trainready.api.result import Result, read_metrics
from trainready.api.rewards import RewardFunction
from trainready.core.errors import BadInput, TrainreadyError, runtime_failure
from trainready.train import index
from trainready.train.curves import read_curves
from trainready.train.diagnostics import loss_warnings
from trainready.train.folder import Folder
from trainready.train.journal import Journal
from trainready.train.options import Values, as_argv
from trainready.train.request import TrainRequest, make_request, require_free, require_ours
from trainready_runtime.core.errors import as_failure
from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import Event
from trainready_runtime.jobs.train import EventCallbacks, run_id_of
from trainready_runtime.train import run


def train(
    given: Values,
    staged: StagedData,
    functions: Mapping[str, RewardFunction],
    callbacks: Sequence[Callback],
    *,
    show_progress: bool,
) -> Result:
    if given.get("processes", 1) > 1 or given.get("nodes", 1) > 1:
        raise BadInput("`finetune` trains on one device, in this process", hint=process.ONE_DEVICE_HINT)
    request = make_request(given)
    stored = replace(request, settings=staged.as_stored(request.settings))
    if request.is_done:
        assert request.earlier
        return _result("finished", stored, request.earlier.step, request.earlier.plan, [])

    with ExitStack() as stack:
        if folder := request.folder:
            require_ours(request, folder)
            stack.enter_context(folder.locked())
            require_free(request, folder)
            staged.require_free(folder)
            if home := environment.find_home():
                index.note(home, folder.path, stored.settings)  # so that studio lists the run
        argv = [
            "train",
            *as_argv({name: getattr(stored.settings, name, value) for name, value in given.items()}),
        ]
        attempt = _Attempt(stored, argv, staged, callbacks, Progress(enabled=show_progress))
        stack.callback(attempt.display.close)
        return attempt.run(request, functions)


def _result(
    status: Any, request: TrainRequest, step: int, plan: Mapping[str, Any], warnings: list[str]
) -> Result:
    output = Path(request.settings.output)
    metrics = [] if status == "planned" else read_metrics(Folder(output).metrics)
    return Result(status, output, step, metrics, plan, [*map(with_keywords, warnings)], request.settings)


class _Attempt(Events):
    """Passes the runtime's events to the journal, the progress bar and the user's callbacks."""

    def __init__(
        self,
        stored: TrainRequest,
        argv: list[str],
        staged: StagedData,
        callbacks: Sequence[Callback],
        display: Progress,
    ) -> None:
        self.journal = Journal(stored, environment.read_evidence(), argv, self._show)
        self.staged, self.callbacks, self.display = staged, callbacks, display
        self._deferred: BaseException | None = None  # raised once a checkpoint is saved

    def run(self, request: TrainRequest, functions: Mapping[str, RewardFunction]) -> Result:
        """`request` names the staged data, where the journal's names the copies in the output folder."""
        journal = self.journal
        for warning in request.warnings:
            journal.notice(warning)
        try:
            with self._deferring_interrupt():
                outcome = run.train(
                    request.settings,
                    _RuntimeCallbacks(self),
                    hardware=process.this_hardware(),
                    resume=request.mode.resume,
                    dry_run=request.mode.dry_run,
                    reward_functions=functions,
                )
            if outcome.status == "finished" and request.folder:
                for warning in loss_warnings(read_curves(request.folder.metrics)):
                    journal.notice(warning)
        except BaseException as error:
            self._close_after(error)
            raise
        journal.close("finished" if outcome.status == "finished" else "interrupted")
        if self._deferred:
            self.display.close()
            self.display.say(self._how_to_go_on())
            raise self._deferred
        return _result(outcome.status, journal.request, outcome.step, outcome.plan, journal.notices)

    def send(self, event: Event) -> None:
        had_folder = self.journal.record is not None
        self.journal.on_event(event)
        if self.journal.record and not had_folder and (folder := self.journal.request.folder):
            self.staged.copy_to(folder)

    def should_stop(self) -> bool:
        answers = self._call_hooks(lambda callback: callback.should_stop())
        return any(answers) or self._deferred is not None

    def _show(self, event: Event) -> None:
        if event["event"] == "progress":
            self.display.stage(event["message"])
        elif event["event"] == "notice":
            message = with_keywords(self.journal.notices[-1])
            self.display.say(f"warning: {message}")
            self._call_hooks(lambda callback: callback.on_warning(message))
        elif event["event"] == "planned":
            self.display.plan(event["plan"])
        elif event["event"] == "training":
            self.display.start(event["after_step"])
        elif event["event"] == "trained":
            metrics = event["metrics"]
            self.display.step(metrics)
            self._call_hooks(lambda callback: callback.on_step(metrics))
        elif event["event"] == "saved":
            step, folder = event["step"], Path(event["folder"])
            self._call_hooks(lambda callback: callback.on_save(step, folder))

    def _call_hooks(self, hook: Callable[[Callback], Any]) -> list[Any]:
        try:
            return [hook(callback) for callback in self.callbacks]
        except Exception as error:
            if not self.journal.training:
                raise
            self._deferred = self._deferred or error
            return []

    @contextmanager
    def _deferring_interrupt(self) -> Iterator[None]:
        """Makes the first interrupt during training, from Ctrl-C or Jupyter, wait for a checkpoint."""

        def interrupt(*_: object) -> None:
            if self._deferred or not self.journal.training or self.journal.keeps_earlier_run:
                raise KeyboardInterrupt
            self._deferred = KeyboardInterrupt()
            self.display.say("Writing a checkpoint after this step; a second interrupt stops at once")

        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            yield
            return
        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _close_after(self, error: BaseException) -> None:
        """Records a failure. Raises an error with advice in its place, unless its traceback says more."""
        if not isinstance(error, Exception):
            self.journal.close("interrupted")
            return
        failure = as_failure(error)
        self.journal.close("failed", failure.cause)
        if failure.blame != "internal" and not isinstance(error, TrainreadyError):
            raise runtime_failure(failure.cause, failure.blame, failure.hint, details=self._how_to_go_on())

    def _how_to_go_on(self) -> str:
        journal, output = self.journal, self.journal.request.settings.output
        changes = keywords(journal.retry_flags)
        if journal.complete:
            return f"The run has finished, and its result is in {output}."
        if journal.keeps_earlier_run:
            return f"The earlier run in {output} is untouched."
        if journal.saved_step and "--overwrite" not in journal.retry_flags:
            arguments = ", ".join(filter(None, ["resume=True", changes]))
            return (
                f"The checkpoint of step {journal.saved_step} is kept. To go on, call it with `{arguments}`."
            )
        return f"To try again, call it with `{changes}`." if changes else ""


class _RuntimeCallbacks(EventCallbacks):
    def __init__(self, attempt: _Attempt) -> None:
        super().__init__(attempt)
        self._attempt = attempt

    def should_stop(self) -> bool:
        return self._attempt.should_stop()

    def run_id(self) -> str:
        return run_id_of(Path(self._attempt.journal.request.settings.output))
