"""How the stages tell of their work, without knowing whether a terminal, a log or nobody listens."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

Advance = Callable[[str, int], None]
"""Takes a file's name and how many of its bytes are here."""

MAX_LOG_BYTES = 4 * 2**20


def redact(text: str) -> str:
    """Removes the credentials that URLs carry, before the host or as a query."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(https?://[^\s?]{1,2000})\?[^\s`'\")]+", r"\1", text)


class Reporter:
    """This one writes the log and shows nothing; the command line's draws as well."""

    def __init__(self, log: Path | None = None) -> None:
        self.log_file = log

    def log(self, text: str) -> None:
        if self.log_file is None or not text.strip():
            return
        with suppress(OSError):  # a full disk must come out as the install's error, not the log's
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
        """A stage that takes a while. It may pass on what it is doing just now."""
        self.log(text)
        yield lambda detail: None

    @contextmanager
    def transfers(self, sizes: Mapping[str, int | None]) -> Iterator[Advance]:
        yield lambda name, done: None
