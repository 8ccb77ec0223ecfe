"""A log of the image files that a job has looked for, from which studio sees when its result is out of date.

Only the readers know which files a dataset names. Each line has a path, and the version that the job saw.
"""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

IMAGE_LOG = "TRAINREADY_IMAGE_LOG"  # a variable with the log's path; without it, nothing is logged
MAX_IMAGES = 2000  # studio checks each of them every few seconds

Version = list[int]
"""A file's size and modification time. It is empty for a missing file."""


class ImageLog:
    def __init__(self) -> None:
        self._file = os.environ.get(IMAGE_LOG)
        self._noted: set[Path] = set()

    def note(self, image: Path) -> None:
        if not self._file or image in self._noted or len(self._noted) >= MAX_IMAGES:
            return
        self._noted.add(image)
        with suppress(OSError), Path(self._file).open("a", encoding="ascii") as log:
            print(json.dumps([str(image.absolute()), _version(image)]), file=log)


def changed_images(log: Path) -> dict[str, Version]:
    """Returns the present version of each image that has changed since it was first logged."""
    first_seen: dict[str, Version] = {}
    with suppress(OSError, ValueError), log.open("rb") as lines:  # the last line may be half written
        for line in lines:
            path, version = json.loads(line)
            first_seen.setdefault(path, version)
    present = {path: _version(Path(path)) for path in first_seen}
    return {path: version for path, version in present.items() if version != first_seen[path]}


def _version(image: Path) -> Version:
    with suppress(OSError, ValueError):
        status = image.stat()
        return [status.st_size, status.st_mtime_ns]
    return []
