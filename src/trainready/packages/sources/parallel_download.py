"""Downloads files in parallel, and yields the finished ones while the others continue."""

from __future__ import annotations

import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress

from trainready.core.reporter import Advance
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File

PARALLEL_DOWNLOADS = 8
PARALLEL_LARGE_DOWNLOADS = 3
LARGE_BYTES = 100 * 10**6


def download_in_batches(
    wheelhouse: Wheelhouse, files: Sequence[File], advance: Advance
) -> Generator[list[File], None, None]:
    """Downloads the files, yielding each time a batch of those that have finished since the last."""
    present = [file for file in files if wheelhouse.path_of(file).is_file()]
    missing = sorted((file for file in files if file not in present), key=lambda file: -(file.size or 0))
    large = [file for file in missing if (file.size or 0) >= LARGE_BYTES]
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
                result = results.get(timeout=0.2)
                if isinstance(result, Exception):
                    raise result
                return result

    start(present, PARALLEL_LARGE_DOWNLOADS)
    # The small files come last, to keep the connection busy while the large ones are unpacked.
    start(missing[len(large) :], PARALLEL_DOWNLOADS, after=start(large, PARALLEL_LARGE_DOWNLOADS))
    pending, being_hashed = {file.name for file in files}, {file.name for file in present}
    try:
        while pending:
            batch: list[File] = []
            # Files that are present only need hashing, which is quick, so they all join the first batch.
            while not batch or not results.empty() or pending & being_hashed:
                batch.append(take())
                pending.remove(batch[-1].name)
            yield batch
    finally:
        cancelled.set()
