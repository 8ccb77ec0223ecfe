"""Runs the chat's llama-servers: starts them on demand, and stops them to free memory for training."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.llamacpp.provide import require_llama
from trainready.llamacpp.server import Server
from trainready.serve.hosting import Endpoint, hosted
from trainready.serve.models import Model

DEFAULT_CONTEXT = 8192  # the longest context that fits would leave no memory for a second model
IDLE_SECONDS = 600

Engine = tuple[Server, Endpoint]


class Engines:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._lock = threading.Lock()
        self._loaded: dict[tuple[Path, int, int], tuple[ExitStack, Engine]] = {}  # by file, time, context
        self._last_use = 0.0

    @property
    def names(self) -> list[str]:
        return [endpoint.model for _, (_, endpoint) in list(self._loaded.values())]

    @contextmanager
    def using(self, models: Sequence[Model], context: int, reporter: Reporter) -> Iterator[list[Engine]]:
        """Yields a running server for each model, and stops the servers of other models."""
        with self._lock:
            keys = [(model.file, model.file.stat().st_mtime_ns, context) for model in models]
            for key, (_, (server, _)) in list(self._loaded.items()):
                if key not in keys or server.ended():
                    stack, _ = self._loaded.pop(key)
                    stack.close()
            try:
                for key, model in zip(keys, models, strict=True):
                    if key not in self._loaded:
                        llama, stack = require_llama(self.home, reporter), ExitStack()
                        hosting = hosted(llama, model, self.home, reporter, context=context)
                        self._loaded[key] = stack, stack.enter_context(hosting)
                yield [self._loaded[key][1] for key in keys]
            finally:
                self._last_use = time.monotonic()
                timer = threading.Timer(IDLE_SECONDS + 1, self.unload, [IDLE_SECONDS])
                timer.daemon = True
                timer.start()

    def unload(self, idle_seconds: float = 0) -> None:
        """Stops the servers if they have been idle for so long, unless an answer is in progress."""
        if time.monotonic() - self._last_use >= idle_seconds and self._lock.acquire(blocking=False):
            try:
                while self._loaded:
                    _, (stack, _) = self._loaded.popitem()
                    stack.close()
            finally:
                self._lock.release()
