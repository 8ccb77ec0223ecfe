"""Sends events to the manager, as JSON lines on stdout."""

from __future__ import annotations

import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import FORMAT, Event


class _Log(io.FileIO):
    """A log that ignores write errors. On a full disk, printing a traceback would fail and hide its cause."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class Channel(Events):
    """Sends events from any thread, and exits the process once the manager is gone."""

    def __init__(self, descriptor: int) -> None:
        self._stream = os.fdopen(descriptor, "wb")
        self._lock = threading.Lock()
        self._finished = False
        self.quiet = False  # send only heartbeats and failures, as all local ranks but the first do
        self.before_sudden_exit: list[Callable[[], object]] = []

    @classmethod
    def take_stdout(cls) -> Channel:
        """Reserves stdout for events. Whatever libraries print, native ones too, goes to stderr."""
        channel = cls(os.dup(1))
        os.dup2(2, 1)
        log = _Log(2, "w", closefd=False)
        sys.stdout = sys.stderr = io.TextIOWrapper(log, "utf-8", "backslashreplace", write_through=True)
        threading.Thread(target=channel._send_heartbeats, name="heartbeat", daemon=True).start()
        return channel

    def send(self, event: Event) -> None:
        is_failure = event["event"] == "finished" and not event["passed"]
        if self.quiet and event["event"] != "alive" and not is_failure:
            return
        line = json.dumps({"format": FORMAT, **event}, allow_nan=False).encode() + b"\n"
        with self._lock:
            if self._finished:
                return
            self._finished = event["event"] == "finished"
            try:
                self._stream.write(line)
                self._stream.flush()
            except OSError:
                try:
                    self._clean_up()
                finally:
                    os._exit(1)

    def abort(self) -> None:
        """Crashes the process on purpose, after cleaning up."""
        self._clean_up()
        os.abort()

    def _clean_up(self) -> None:
        for clean_up in self.before_sudden_exit:
            clean_up()

    def _send_heartbeats(self) -> None:
        while True:
            self.send({"event": "alive"})
            time.sleep(1)
