"""Runs a contender in a process of its own, which can be paused while another is timed."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.tables import Json

SCRIPT = Path(__file__).with_name("peers.py")
_NICEST = 19


class ContenderFailed(Exception):
    """Its message is the end of the contender's log."""


class Contender:
    """A process of peers.py. It imports its libraries at once, and then answers each line with a line."""

    def __init__(self, python: str, kind: str, backend: str, triton_cache: Path) -> None:
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.folder = tempfile.TemporaryDirectory()  # Unsloth writes its compiled code where it runs
        self.pauses: list[tuple[float, float]] = []
        self.child = subprocess.Popen(
            [python, str(SCRIPT), kind, backend, repr(time.time())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
            cwd=self.folder.name,
            env=os.environ | {"TRITON_CACHE_DIR": str(triton_cache)},
        )

    def ask(self, request: Json) -> Json:
        assert self.child.stdin and self.child.stdout
        try:
            print(json.dumps(request), file=self.child.stdin, flush=True)
            answer: Json = json.loads(self.child.stdout.readline())
        except (OSError, ValueError):
            self.log.seek(0)
            raise ContenderFailed(self.log.read()[-2500:]) from None
        return answer

    @contextmanager
    def killed_after(self, seconds: float) -> Iterator[None]:
        def give_up() -> None:
            self.log.seek(0, os.SEEK_END)
            print(f"\nno result after {seconds:g} s; raise `--timeout`", file=self.log, flush=True)
            self.kill()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def lower_priority(self) -> None:
        """Lets other processes have the CPU first. Children that start later inherit this."""
        with suppress(psutil.NoSuchProcess):
            psutil.Process(self.child.pid).nice(getattr(psutil, "IDLE_PRIORITY_CLASS", _NICEST))

    def pause(self) -> None:
        self.pauses.append((time.time(), float("inf")))
        self._for_all_processes("suspend")

    def resume(self) -> None:
        self._for_all_processes("resume")
        self.pauses[-1] = self.pauses[-1][0], time.time()

    def running_seconds(self, start: float, end: float) -> float:
        """Returns the time from `start` to `end`, less the pauses."""
        paused = sum(max(0, min(end, until) - max(start, since)) for since, until in self.pauses)
        return end - start - paused

    def kill(self) -> None:
        self._for_all_processes("kill")

    def close(self) -> None:
        self.kill()
        self.child.communicate()  # also closes the pipes
        self.log.close()
        self.folder.cleanup()

    def _for_all_processes(self, action: str) -> None:
        """Includes the process's own children, such as torch.compile's workers."""
        if self.child.returncode is not None:
            return
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.child.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, action)()
