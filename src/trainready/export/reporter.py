"""A reporter that collects an export's warnings, and warns when its progress stops."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from trainready.core.reporter import Advance, Reporter
from trainready.train.silence import Silence

POLL_SECONDS = 5.0


class ExportReporter(Reporter):
    """Forwards everything to `reporter`, each warning only once."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(reporter.log_file)
        self.warnings: list[str] = []
        self._reporter = reporter
        self._silence = Silence()

    def say(self, text: str) -> None:
        self._silence.heard()
        self._reporter.say(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)
            self._reporter.warn(text)

    @contextmanager
    def working(self, text: str) -> Iterator[Callable[[str], None]]:
        self._silence.heard()
        with self._reporter.working(text) as show:

            def heard(detail: str) -> None:
                self._silence.heard()
                show(detail)

            yield heard

    @contextmanager
    def transfers(self, sizes: Mapping[str, int | None]) -> Iterator[Advance]:
        with self._reporter.transfers(sizes) as advance:

            def heard(name: str, done: int) -> None:
                self._silence.heard()
                advance(name, done)

            yield heard

    @contextmanager
    def warning_on_stall(self) -> Iterator[None]:
        """Warns of a long silence, from a thread, since the export blocks on its child processes."""
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(POLL_SECONDS):
                if warning := self._silence.warning("the export"):
                    self._reporter.warn(warning)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
