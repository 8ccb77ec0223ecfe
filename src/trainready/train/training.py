"""Runs a training request: starts the runtime, follows its events, and returns the outcome."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import IO

from trainready.core import process
from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.process import Exit
from trainready.core.reporter import Reporter
from trainready.env.runtime_client import EXIT_SECONDS, RuntimeClient, start_runtime
from trainready.train import crashes, disk_full, index, launch
from trainready.train.journal import Journal
from trainready.train.outcome import RunOutcome, already_done, outcome_of
from trainready.train.request import TrainRequest, require_free, require_ours
from trainready.train.scratch import scratch_folder
from trainready.train.silence import Silence
from trainready_runtime import startup
from trainready_runtime.core import protocol
from trainready_runtime.core.protocol import Event, TrainJob


class Watcher:
    """Receives a run's events, and can ask it to stop. This base class shows nothing."""

    stop_asked = False
    """Any thread or signal handler may set this: once to stop after a checkpoint, again to stop at once."""

    def show(self, event: Event) -> None:
        """Called with every event except `alive`."""

    def stopping(self) -> None:
        """Called once the runtime has been asked to write a checkpoint and stop."""


def train(request: TrainRequest, home: Home, watcher: Watcher, argv: Sequence[str]) -> RunOutcome:
    """Trains, and returns the outcome. Raises only if the runtime was never started.

    `argv` is the command line that began the run, from which hints build the next command.
    """
    if request.is_done:
        return already_done(request)
    try:
        return _train(request, home, watcher, argv)
    except OSError as error:
        reported = str(error)
        if not disk_full.says_full(reported):
            raise
        full_disk = disk_full.explain_full(home, request.settings.output, reported)
        if not full_disk:
            raise
        cause, hint = full_disk
        raise TrainreadyError(cause, hint=hint) from None


def _train(request: TrainRequest, home: Home, watcher: Watcher, argv: Sequence[str]) -> RunOutcome:
    def say(message: str) -> None:
        watcher.show({"event": "progress", "message": message})

    with ExitStack() as stack:
        if folder := request.folder:
            require_ours(request, folder)
            stack.enter_context(folder.locked())
            require_free(request, folder)
        environment = launch.verified_environment(home)
        stack.callback(os.close, startup.hold(str(environment.generation.venv)))
        scratch = stack.enter_context(scratch_folder(environment.generation, say))
        journal = Journal(request, environment.evidence, argv, watcher.show)
        for warning in request.warnings:
            journal.notice(warning)
        _check_environment(environment, home, journal)
        if folder:
            index.note(home, folder.path, request.settings)
        try:
            ended = _run(environment, home, scratch, journal, watcher)
        except BaseException as error:
            journal.close("failed" if isinstance(error, Exception) else "interrupted", str(error))
            raise
        outcome = outcome_of(journal, ended, home)
        _record_outcome(outcome, ended, journal, home)
        return outcome


def _check_environment(environment: launch.Environment, home: Home, journal: Journal) -> None:
    """Refuses an environment that does not suit the run. A dry run only warns."""
    request = journal.request
    refusals = (
        launch.idle_gpu_refusal(environment.record, home),
        launch.generation_refusal(environment.evidence, request.settings),
    )
    for refusal in filter(None, refusals):
        if not request.mode.dry_run:
            raise refusal
        journal.notice(f"{refusal.message}; {refusal.hint}")


def _record_outcome(outcome: RunOutcome, ended: Exit | None, journal: Journal, home: Home) -> None:
    for warning in outcome.loss_warnings:
        journal.log_warning(warning)
    if outcome.status != "planned":
        journal.close(outcome.status, outcome.error.message if outcome.error and ended else "")
    if outcome.status == "failed" and ended and not journal.record:  # there is no `train.log` to hold it
        Reporter(home.log).log(ended.output)


def _run(
    environment: launch.Environment, home: Home, scratch: Path, journal: Journal, watcher: Watcher
) -> Exit | None:
    """Runs the runtime to its end. Returns None if the watcher had it killed."""
    request, candidate = journal.request, environment.record.candidate
    gpus = launch.gpus_of(environment, home)
    processes, notice = launch.process_count(
        request.settings, candidate.backend, len(gpus), environment.record.os
    )
    if notice:
        journal.notice(notice)
    other_nodes = request.settings.nodes - 1
    if other_nodes:
        machines = "machine" if other_nodes == 1 else "machines"
        waiting = f"waiting for {other_nodes} more {machines} at {request.settings.rendezvous}"
        watcher.show({"event": "progress", "message": waiting})
    job_file, stop_file, log = scratch / "job.json", scratch / "stop", scratch / "stderr"
    job = TrainJob(
        format=protocol.FORMAT,
        device=candidate.backend,
        unified_memory=candidate.backend == "mps" or any(gpu.unified_memory for gpu in gpus),
        disabled=candidate.disabled | environment.evidence.switched_off,
        settings=asdict(request.settings) | {"processes": processes},
        dry_run=request.mode.dry_run,
        resume=request.mode.resume,
        scratch=str(scratch / "data"),
        stop_file=str(stop_file),
        attempt=journal.attempt,
    )
    Path(job["scratch"]).mkdir()
    job_file.write_text(json.dumps(job), encoding="utf-8")
    command = launch.train_command(environment.generation, job_file, request.settings, processes)
    env = launch.thread_variables(candidate.backend, processes) | environment.env
    torchrun = processes * request.settings.nodes > 1
    # Two handles, so that reading does not move the position that the runtime writes at.
    with log.open("ab") as appended, log.open("rb") as stderr:
        with start_runtime(command, env, appended, training=True, torchrun=torchrun) as runtime:
            ended_by_itself = _follow(runtime, stderr, stop_file, journal, watcher)
            status = runtime.wait(0)
        journal.copy_log(stderr)
        output = process.tail(stderr)
    return crashes.first_worker_failure(Exit(status, output)) if ended_by_itself else None


def _follow(
    runtime: RuntimeClient, stderr: IO[bytes], stop_file: Path, journal: Journal, watcher: Watcher
) -> bool:
    """Records the runtime's events until it ends. Returns False if it must be killed at the user's wish."""
    finished_at = None
    silence = Silence()
    for event in runtime.events:
        if event:
            journal.on_event(event)
            silence.heard()
        elif warning := silence.warning("training"):
            journal.notice(warning)
        journal.copy_log(stderr)
        if journal.finished:  # after one worker has failed, another may still write a checkpoint
            finished_at = finished_at or time.monotonic()
            if time.monotonic() - finished_at > EXIT_SECONDS:
                return True
        elif watcher.stop_asked:
            if not journal.training or journal.keeps_earlier_run or stop_file.exists():
                return False
            stop_file.touch()
            watcher.stop_asked = False
            watcher.stopping()
    runtime.wait()
    return True
