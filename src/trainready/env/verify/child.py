"""One run of the runtime. Its death or its silence is a result to explain, never a crash of the manager."""

from __future__ import annotations

import json
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from typing import IO, cast

from msgspec import Struct

from trainready_runtime.core import protocol
from trainready_runtime.core.protocol import Event

CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE", "SIGBUS")
WINDOWS_EXCEPTIONS = 0xC0000000
WINDOWS_ABORT = 3
EXIT_SECONDS = 20  # for a GPU's runtime to shut down, once all is said
MAX_OUTPUT_BYTES = 2**18


class Ending(Struct, frozen=True):
    status: int | None  # None where it hung, and was stopped
    output: str  # the end of what it printed

    @property
    def signal_name(self) -> str | None:
        with suppress(ValueError):
            return signal.Signals(-(self.status or 0)).name
        return None

    @property
    def fault_name(self) -> str:
        return self.signal_name or f"exception {self.status:#x}"

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:300]

    @property
    def crashed(self) -> bool:
        """By a fault in its own code, as against being killed from outside."""
        aborted = sys.platform == "win32" and self.status == WINDOWS_ABORT
        return aborted or self.signal_name in CRASH_SIGNALS or (self.status or 0) >= WINDOWS_EXCEPTIONS


def run_runtime(
    command: Sequence[str],
    env: Mapping[str, str],
    job: object,
    on_event: Callable[[Event], None],
    patience: float,
) -> Ending:
    """`patience` is how many seconds may pass between two signs of progress."""
    # A runtime that is killed cannot clear up after itself.
    with (
        tempfile.TemporaryFile() as output,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        env = {**env, "TMPDIR": folder}
        child = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=output
        )
        assert child.stdin
        status = None
        try:
            with suppress(OSError), child.stdin:  # it may be dead already
                child.stdin.write(json.dumps(job).encode() + b"\n")
            if _relay(child, on_event, patience):
                with suppress(subprocess.TimeoutExpired):
                    status = child.wait(EXIT_SECONDS)
        finally:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # inside a wedged driver even a kill has no effect
                child.wait(5)
        return Ending(status, tail(output))


def tail(output: IO[bytes]) -> str:
    output.seek(max(output.seek(0, 2) - MAX_OUTPUT_BYTES, 0))
    return output.read().decode("utf-8", errors="replace")


def _relay(child: subprocess.Popen[bytes], on_event: Callable[[Event], None], patience: float) -> bool:
    """Whether the runtime came to an end by itself."""
    deadline = time.monotonic() + patience
    for event in events(child):
        if event:
            on_event(event)
            if event["event"] == "finished":
                return True
            deadline = time.monotonic() + patience
        elif time.monotonic() > deadline:
            return False
    return True


def events(child: subprocess.Popen[bytes]) -> Generator[Event | None, None, None]:
    """None several times a second while there is no news. Closing this closes the runtime's pipe."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    unwanted = threading.Event()

    def read(pipe: IO[bytes]) -> None:
        with pipe:
            while (line := pipe.readline()) and not unwanted.is_set():
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, args=[child.stdout], daemon=True).start()
    try:
        while True:
            ended = child.poll() is not None  # a process that it started may still hold the pipe
            try:
                line = lines.get(timeout=0.5 if ended else 0.1)
            except queue.Empty:
                line = b"" if ended else b"\n"
            if not line:
                return
            event = _parse(line)
            yield event if event and event["event"] != "alive" else None
    finally:
        unwanted.set()


def _parse(line: bytes) -> Event | None:
    """Whatever else runs as Python starts can print before the runtime has taken the descriptor."""
    with suppress(ValueError):
        event = json.loads(line)
        if isinstance(event, dict) and event.get("format") == protocol.FORMAT and "event" in event:
            return cast("Event", event)
    return None
