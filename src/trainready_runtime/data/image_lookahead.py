"""Checks and downloads the images of the next rows in threads. A photo takes 60 ms, and its text far less."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import Record

_MOST_THREADS = 8
_ROWS_AHEAD = 16  # each may hold megabytes


class _Waiting(NamedTuple):
    part: Part
    record: Record
    images: list[Any]
    checks: list[Future[object]]


def checked_ahead(
    records: Iterable[tuple[Part, Record]],
    images_of: Callable[[Part, Record], list[Any]],
    check: Callable[[Any, Part], object],
) -> Iterator[tuple[Part, Record]]:
    """Yields the records in their order, each once `check` has run on its images.

    `check` is called for what it caches. Its errors are dropped, since the caller meets them at their row.
    """
    waiting: deque[_Waiting] = deque()

    def first() -> tuple[Part, Record]:
        part, record, _, checks = waiting.popleft()
        if checks:
            wait(checks)
        return part, record

    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1), "image checks")
    try:
        for part, record in records:
            images = images_of(part, record)
            # Consecutive rows often ask several questions about one image.
            new = [image for image in images if not any(image in earlier.images for earlier in waiting)]
            waiting.append(_Waiting(part, record, images, [pool.submit(check, each, part) for each in new]))
            while waiting and (len(waiting) > _ROWS_AHEAD or not any(each.images for each in waiting)):
                yield first()
        while waiting:
            yield first()
    finally:
        pool.shutdown(cancel_futures=True)
