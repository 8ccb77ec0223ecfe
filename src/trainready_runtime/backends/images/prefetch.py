"""Decodes and resizes images in worker threads. That takes about as long as a GPU needs to train on them."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

AHEAD = 8  # results that may wait in memory
_MOST_THREADS = 4

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Prefetcher(Generic[Key, Value]):
    """Calls `load` ahead of time, for the keys that it is told to expect."""

    def __init__(self, load: Callable[[Key], Value]) -> None:
        self._load = load
        self._pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "images")
        self._waiting: deque[Key] = deque()
        self._started: dict[Key, Future[Value]] = {}

    def expect(self, keys: Iterable[Key], *, afterwards: bool = False) -> None:
        """Says which keys will be asked for, in their order: next, or `afterwards` those already expected."""
        if afterwards:
            self._waiting.extend(keys)
        else:
            self._waiting, earlier, self._started = deque(dict.fromkeys(keys)), self._started, {}
            while self._waiting and self._waiting[0] in earlier:
                key = self._waiting.popleft()
                self._started[key] = earlier[key]
        self._start_more()

    def get(self, key: Key) -> Value:
        """Returns `load(key)`, whether or not the key was expected."""
        if key not in self._started:
            return self._load(key)
        while (first := next(iter(self._started))) != key:  # the caller did without these
            del self._started[first]
        future = self._started.pop(key)
        self._start_more()
        return future.result()

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < AHEAD:
            key = self._waiting.popleft()
            if key not in self._started:
                self._started[key] = self._pool.submit(self._load, key)
