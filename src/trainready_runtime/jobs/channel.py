"""The runtime's line to the manager."""

from __future__ import annotations

import io
import json
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from trainready_runtime.core.protocol import FORMAT, Event


def finite(number: float | None) -> float | None:
    """JSON has no NaN and no infinity."""
    return number if number is not None and math.isfinite(number) else None


class _Log(io.FileIO):
    """Drops what a full disk cannot take. Printing a traceback would otherwise fail, and hide its cause."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


class Channel:
    """Sends events from any thread, and ends the process when nobody listens any more."""

    def __init__(self, descriptor: int) -> None:
        self._stream = os.fdopen(descriptor, "wb")
        self._lock = threading.Lock()
        self._finished = False
        self.quiet = False  # of a machine's processes only the first speaks, unless another fails
        self.before_sudden_exit: list[Callable[[], object]] = []

    @classmethod
    def take_stdout(cls) -> Channel:
        """Keep descriptor 1 for events; what libraries print, native ones too, goes to stderr."""
        channel = cls(os.dup(1))
        os.dup2(2, 1)
        log = _Log(2, "w", closefd=False)
        sys.stdout = sys.stderr = io.TextIOWrapper(log, "utf-8", "backslashreplace", write_through=True)
        threading.Thread(target=channel._beat, name="heartbeat", daemon=True).start()
        return channel

    def send(self, event: Event) -> None:
        if self.quiet and event["event"] != "alive" and event.get("passed", True):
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
                    for clean_up in self.before_sudden_exit:
                        clean_up()
                finally:
                    os._exit(1)

    def facts(self, **facts: object) -> None:
        self.send({"event": "facts", "facts": facts})

    def progress(self, message: str) -> None:
        self.send({"event": "progress", "message": message})

    def notice(self, message: str) -> None:
        self.send({"event": "notice", "message": message})

    def _beat(self) -> None:
        while True:
            self.send({"event": "alive"})
            time.sleep(1)
