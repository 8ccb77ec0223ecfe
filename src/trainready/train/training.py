"""Carries an order out: starts the runtime, follows its events, and says how it ended."""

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
    """Hears of a run and may ask it to stop. This one shows nothing."""

    stop_asked = False
    """Any thread or signal handler may set it: once for a checkpoint, and again to stop at once."""

    def show(self, event: Event) -> None:
        """Every event but `alive`."""

    def stopping(self) -> None:
        """The runtime was asked for a checkpoint."""


def train(order: TrainRequest, home: Home, watcher: Watcher, words: Sequence[str]) -> RunOutcome:
    """Raises only where the runtime was never started. `words` are the command's own."""
    if order.is_done:
        return already_done(order)
    try:
        return _train(order, home, watcher, words)
    except OSError as error:
        full = disk_full.says_full(str(error)) and disk_full.explain_full(
            home, order.settings.output, str(error)
        )
        if not full:
            raise
        raise TrainreadyError(full[0], hint=full[1]) from None


def _train(order: TrainRequest, home: Home, watcher: Watcher, words: Sequence[str]) -> RunOutcome:
    def say(message: str) -> None:
        watcher.show({"event": "progress", "message": message})

    with ExitStack() as stack:
        if folder := order.folder:
            require_ours(order, folder)
            stack.enter_context(folder.locked())
            require_free(order, folder)
        environment = launch.proven_environment(home)
        stack.callback(os.close, startup.hold(str(environment.generation.venv)))
        scratch = stack.enter_context(scratch_folder(environment.generation, say))
        journal = Journal(order, environment.evidence, words, watcher.show)
        refusals = (
            launch.idle_gpu_refusal(environment.record, home),
            launch.generation_refusal(environment.evidence, order.settings),
        )
        for refusal in filter(None, refusals):
            if not order.mode.dry_run:
                raise refusal
            journal.notice(f"{refusal.message}; {refusal.hint}")
        if folder:
            index.note(home, folder.path)
        try:
            ending = _run(environment, home, scratch, journal, watcher)
        except BaseException as error:
            journal.close("failed" if isinstance(error, Exception) else "interrupted", str(error))
            raise
        outcome = outcome_of(journal, ending, home)
        for doubt in outcome.doubts:
            journal.log_warning(doubt)
        if outcome.status != "planned":
            journal.close(outcome.status, outcome.error.message if outcome.error and ending else "")
        if outcome.status == "failed" and ending and not journal.record:
            Reporter(home.log).log(ending.output)
        return outcome


def _run(
    environment: launch.Environment, home: Home, scratch: Path, journal: Journal, watcher: Watcher
) -> Exit | None:
    """None where the watcher had it stopped at once."""
    order, candidate = journal.order, environment.record.candidate
    gpus = launch.gpus_of(environment, home)
    processes, notice = launch.process_count(
        order.settings, candidate.backend, len(gpus), environment.record.os
    )
    if notice:
        journal.notice(notice)
    if others := order.settings.nodes - 1:
        waiting = f"waiting for {others} more machine{'s' * (others > 1)} at {order.settings.rendezvous}"
        watcher.show({"event": "progress", "message": waiting})
    job_file, stop_file, log = scratch / "job.json", scratch / "stop", scratch / "stderr"
    job = TrainJob(
        format=protocol.FORMAT,
        device=candidate.backend,
        unified_memory=candidate.backend == "mps" or any(gpu.unified_memory for gpu in gpus),
        disabled=candidate.disabled | environment.evidence.switched_off,
        settings=asdict(order.settings) | {"processes": processes},
        dry_run=order.mode.dry_run,
        resume=order.mode.resume,
        scratch=str(scratch / "data"),
        stop_file=str(stop_file),
        attempt=journal.attempt,
    )
    Path(job["scratch"]).mkdir()
    job_file.write_text(json.dumps(job), encoding="utf-8")
    command = launch.train_command(environment.generation, job_file, order.settings, processes)
    env = launch.thread_variables(candidate.backend, processes) | environment.env
    torchrun = processes * order.settings.nodes > 1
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
            journal.take(event)
            silence.heard()
        elif warning := silence.warning("training"):
            journal.notice(warning)
        journal.copy_log(stderr)
        if journal.finished:  # after one worker has failed, another may still write a checkpoint
            finished_at = finished_at or time.monotonic()
            if time.monotonic() - finished_at > EXIT_SECONDS:
                return True
        elif watcher.stop_asked:
            if not journal.training or journal.sparing or stop_file.exists():
                return False
            stop_file.touch()
            watcher.stop_asked = False
            watcher.stopping()
    runtime.wait()
    return True
