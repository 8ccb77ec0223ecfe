"""Starts the runtime in an environment, sends it jobs, and reads its events.

Verification, profile checks, training and export all go through this client. A runtime that crashes or
hangs yields an `Exit` to explain, never a crash of the manager. `trainready_runtime.core.protocol`
defines the messages.
"""

from __future__ import annotations

import json
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO, TypedDict, cast

from trainready.core import process
from trainready.core.errors import Damaged, TrainreadyError, runtime_failure
from trainready.core.home import Home
from trainready.core.process import Argv, Child, Env, Exit
from trainready.core.reporter import Reporter
from trainready.env.store.generation import REBUILD
from trainready_runtime.core import protocol
from trainready_runtime.core.evaluation import EvalJob
from trainready_runtime.core.inspection import MemoryJob, TablesJob
from trainready_runtime.core.protocol import Device, Event, ExportStep, VerifyJob

EXIT_SECONDS = 20  # for the GPU's libraries to shut down after the last event
TORCHRUN_SECONDS = 35  # after SIGTERM it waits 30 s for its workers, and then kills them
NOT_STARTED = 127  # the status that a shell gives for a missing program


class ProfileJob(TypedDict):
    check: str  # `module:function`
    device: Device
    archs: list[str]


class CannotStart(Damaged):
    """The environment's Python is missing or cannot be executed."""


class RuntimeClient:
    """One running runtime process."""

    def __init__(self, child: Child, log: IO[bytes]) -> None:
        self._child = child
        self._log = log
        self.events = _read_events(child)
        """Yields each event, and None several times a second while there is none. Ends with the process."""

    def send(self, message: VerifyJob | ProfileJob | ExportStep | EvalJob | TablesJob | MemoryJob) -> None:
        """Writes a message to the runtime's stdin. If the runtime is dead, `events` ends instead."""
        assert self._child.stdin
        with suppress(OSError):
            self._child.stdin.write(json.dumps(message).encode() + b"\n")
            self._child.stdin.flush()

    def close_input(self) -> None:
        if self._child.stdin:
            with suppress(OSError):  # closing flushes what a dead process never read
                self._child.stdin.close()

    def wait(self, timeout: float = EXIT_SECONDS) -> int | None:
        """Returns the exit status, or None if the runtime is still running after `timeout` seconds."""
        return process.wait(self._child, timeout)

    def output(self) -> str:
        """Returns the end of the runtime's stderr."""
        return process.tail(self._log)


@contextmanager
def start_runtime(
    argv: Argv, env: Env, log: IO[bytes], *, training: bool = False, torchrun: bool = False
) -> Iterator[RuntimeClient]:
    """Runs the runtime until the block ends, and then kills it. Its stderr goes to `log`.

    A `training` runtime has no stdin, and does not get the terminal's Ctrl-C: the manager asks it for a
    checkpoint instead. `torchrun` says that `argv` starts torchrun, whose workers must be stopped too.
    """
    stdin = process.DEVNULL if training else process.PIPE
    try:
        child = process.spawn(argv, env=env, stdin=stdin, stdout=process.PIPE, stderr=log, own_group=training)
    except OSError as error:
        raise CannotStart(f"{argv[0]} cannot be started: {error.strerror}", hint=REBUILD) from None
    runtime = RuntimeClient(child, log)
    try:
        with closing(runtime.events):
            yield runtime
    finally:
        if torchrun:  # each worker has a session of its own, so only torchrun can stop them
            child.terminate()
            process.wait(child, TORCHRUN_SECONDS)
        if training:
            process.kill_group(child)
        else:
            process.kill(child)
        runtime.close_input()


def await_answer(
    runtime: RuntimeClient,
    show: Callable[[str], None],
    home: Home,
    reporter: Reporter,
    explain_crash: Callable[[Exit], TrainreadyError],
) -> object:
    """Reports the runtime's progress and notices until it answers. Raises if it fails or dies instead."""
    for event in filter(None, runtime.events):
        if event["event"] == "answer":
            return event["value"]
        if event["event"] == "progress":
            show(event["message"])
        elif event["event"] == "notice":
            reporter.warn(event["message"])
        elif event["event"] == "finished":
            reporter.log(runtime.output())
            details = f"The traceback is in {home.log}." if event["blame"] == "internal" else ""
            raise runtime_failure(event["cause"], event["blame"], event["hint"], details=details)
    ended = Exit(runtime.wait(), runtime.output())
    reporter.log(ended.output)
    raise explain_crash(ended)


def run_job(
    argv: Argv, env: Env, job: VerifyJob | ProfileJob, on_event: Callable[[Event], None], timeout: float
) -> Exit:
    """Runs one job to its end. The runtime is killed if `timeout` seconds pass between two events."""
    # A runtime that is killed cannot delete its temporary files, so they go into a folder of ours.
    with tempfile.TemporaryFile() as log, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            with start_runtime(argv, {**env, "TMPDIR": folder}, log) as runtime:
                runtime.send(job)
                runtime.close_input()
                ended = _relay(runtime, on_event, timeout)
                status = runtime.wait() if ended else None
        except CannotStart as error:
            return Exit(NOT_STARTED, error.message)
        return Exit(status, runtime.output())


def _relay(runtime: RuntimeClient, on_event: Callable[[Event], None], timeout: float) -> bool:
    """Passes events on until the last one. Returns False if the runtime timed out."""
    deadline = time.monotonic() + timeout
    with closing(runtime.events) as events:
        for event in events:
            if event:
                on_event(event)
                if event["event"] == "finished":
                    return True
                deadline = time.monotonic() + timeout
            elif time.monotonic() > deadline:
                return False
    return True


def _read_events(child: Child) -> Generator[Event | None, None, None]:
    """Reads the child's stdout in a thread. Closing the generator closes the pipe, which ends the runtime."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    closed = threading.Event()

    def read(pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                if closed.is_set():
                    break
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, args=[child.stdout], daemon=True).start()
    try:
        while True:
            ended = child.poll() is not None  # a process that it started may keep the pipe open
            try:
                line = lines.get(timeout=0.5 if ended else 0.1)
            except queue.Empty:
                if ended:
                    return
                yield None
                continue
            if not line:
                return
            event = _parse(line)
            yield event if event and event["event"] != "alive" else None
    finally:
        closed.set()


def _parse(line: bytes) -> Event | None:
    """Returns None for other output: a `.pth` file can print before the runtime has taken over stdout."""
    with suppress(ValueError):
        event = json.loads(line)
        if isinstance(event, dict) and event.get("format") == protocol.FORMAT and "event" in event:
            return cast("Event", event)
    return None
