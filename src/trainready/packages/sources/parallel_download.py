"""Fetches files side by side, and hands them over while the others are still on their way."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress

from trainready.core.reporter import Advance
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File

SIDE_BY_SIDE = 8
LARGE_SIDE_BY_SIDE = 3
LARGE_BYTES = 100 * 10**6


def arrivals(
    wheelhouse: Wheelhouse, files: Sequence[File], advance: Advance
) -> Generator[list[File], None, None]:
    """Yields whatever has arrived since it was last asked."""
    here = [file for file in files if wheelhouse.path_of(file).is_file()]
    away = sorted((file for file in files if file not in here), key=lambda file: -(file.size or 0))
    large = [file for file in away if (file.size or 0) >= LARGE_BYTES]
    results: queue.SimpleQueue[File | Exception] = queue.SimpleQueue()
    cancelled = threading.Event()

    def work(waiting: Iterator[File], after: Sequence[threading.Thread]) -> None:
        for thread in after:
            thread.join()
        try:
            for file in waiting:
                results.put(wheelhouse.fetch(file, advance, cancelled))
        except Exception as error:
            results.put(error)

    def start(
        group: list[File], count: int, after: Sequence[threading.Thread] = ()
    ) -> list[threading.Thread]:
        waiting = iter(group)
        # Daemon threads, so that Ctrl-C does not wait for a stalled connection.
        threads = [threading.Thread(target=work, args=(waiting, after), daemon=True) for _ in group[:count]]
        for thread in threads:
            thread.start()
        return threads

    def take() -> File:
        while True:
            with suppress(queue.Empty):  # with a timeout, since on Windows a plain wait ignores Ctrl-C
                if isinstance(result := results.get(timeout=0.2), Exception):
                    raise result
                return result

    start(here, LARGE_SIDE_BY_SIDE)
    # The small files come last, so that the line is busy with them while the large ones are unpacked.
    start(away[len(large) :], SIDE_BY_SIDE, after=start(large, LARGE_SIDE_BY_SIDE))
    pending, being_hashed = {file.name for file in files}, {file.name for file in here}
    try:
        while pending:
            batch: list[File] = []
            # What is here already needs only hashing: too short a wait to be worth a batch of its own.
            while not batch or not results.empty() or pending & being_hashed:
                batch.append(take())
                pending.remove(batch[-1].name)
            yield batch
    finally:
        cancelled.set()
