"""Lets an operation report its progress without knowing whether there is a terminal."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

Advance = Callable[[str, int], None]
"""Is called with a file's name and the number of its bytes that have been downloaded."""

MAX_LOG_BYTES = 4 * 2**20


def redact(text: str) -> str:
    """Removes credentials from URLs: the part before the host, and the query."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^\s?]{1,2000})\?[^\s`'\")]+", r"\1", text)


class Reporter:
    """Writes to the log, if there is one. The command line's subclass also prints."""

    def __init__(self, log: Path | None = None) -> None:
        self.log_file = log

    def log(self, text: str) -> None:
        if self.log_file is None or not text.strip():
            return
        with suppress(OSError):  # a full disk should be reported by the operation, not by its log
            if self.log_file.exists() and self.log_file.stat().st_size > MAX_LOG_BYTES:
                self.log_file.write_bytes(self.log_file.read_bytes()[-MAX_LOG_BYTES // 2 :])
            with self.log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(redact(text).rstrip() + "\n")

    def say(self, text: str) -> None:
        self.log(text)

    def warn(self, text: str) -> None:
        self.log(f"warning: {text}")

    @contextmanager
    def working(self, text: str) -> Iterator[Callable[[str], None]]:
        """Reports a slow step. Yields a function that updates the description of its progress."""
        self.log(text)
        yield lambda detail: None

    @contextmanager
    def transfers(self, sizes: Mapping[str, int | None]) -> Iterator[Advance]:
        """Reports the download of files of these sizes. Yields the function that records progress."""
        yield lambda name, done: None
