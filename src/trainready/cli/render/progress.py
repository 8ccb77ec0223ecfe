"""Shows progress on stderr: bars on a terminal, and plain lines in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from trainready.cli.render import output
from trainready.core.reporter import Advance, Reporter, redact
from trainready.core.text import download_size

OWN_BAR_BYTES = 20 * 10**6  # a smaller file counts only in the total
SECONDS_BETWEEN_LINES = 5


class ConsoleReporter(Reporter):
    """Prints on stderr, and also writes to the log."""

    def say(self, text: str) -> None:
        super().say(text)
        output.say(redact(text), sys.stderr)

    def warn(self, text: str) -> None:
        super().warn(text)
        output.warn(redact(text))

    @contextmanager
    def working(self, text: str) -> Iterator[Callable[[str], None]]:
        self.say(text)
        if not sys.stderr.isatty():
            with _newest_lines() as show:
                yield show
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("starting") as status:
            yield lambda detail: status.update(Text(output.plain(detail)))

    @contextmanager
    def transfers(self, sizes: Mapping[str, int | None]) -> Iterator[Advance]:
        done = dict.fromkeys(sizes, 0)
        total = sum(size or 0 for size in sizes.values())
        display = _bars if sys.stderr.isatty() and sizes else _rate_lines
        with display(sizes, total) as draw:

            def advance(name: str, count: int) -> None:
                done[name] = count
                draw(name, count, sum(done.values()))

            yield advance


@contextmanager
def _newest_lines() -> Iterator[Callable[[str], None]]:
    """Prints the newest line every few seconds, so a long step that reports only its start is named too."""
    waiting: deque[str] = deque(maxlen=1)
    done = threading.Event()

    def print_newest() -> None:
        while not done.wait(SECONDS_BETWEEN_LINES):
            if waiting:
                output.say(f"  {waiting.pop()}", sys.stderr)

    thread = threading.Thread(target=print_newest, daemon=True)
    thread.start()
    try:
        yield waiting.append
    finally:
        done.set()
        thread.join()


Draw = Callable[[str, int, int], None]
"""Is called with a file's name, its downloaded bytes, and the downloaded bytes of all files."""


@contextmanager
def _rate_lines(sizes: Mapping[str, int | None], total: int) -> Iterator[Draw]:
    started = last_line = time.monotonic()
    resumed: dict[str, int] = {}  # bytes from an earlier run do not count towards the rate

    def line(done: int) -> str:
        rate = max(done - sum(resumed.values()), 1) / (time.monotonic() - started)
        left = max(total - done, 0) / rate
        return f"{download_size(done)} of {download_size(total)}, {rate / 1e6:.1f} MB/s, {left:.0f} s left"

    def draw(name: str, count: int, done: int) -> None:
        nonlocal last_line
        resumed.setdefault(name, count)
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            output.say(f"  {line(done)}", sys.stderr)

    yield draw


@contextmanager
def _bars(sizes: Mapping[str, int | None], total: int) -> Iterator[Draw]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("  {task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bars:
        large = {name: size for name, size in sizes.items() if size and size >= OWN_BAR_BYTES}
        tasks = {name: bars.add_task(name.partition("-")[0], total=size) for name, size in large.items()}
        whole = bars.add_task("total", total=total or None)

        def draw(name: str, count: int, done: int) -> None:
            if name in tasks:
                bars.update(tasks[name], completed=count)
            bars.update(whole, completed=done)

        yield draw
