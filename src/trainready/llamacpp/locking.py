"""One process at a time fetches or builds llama.cpp. Installs and training go on beside it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.storage import locked


@contextmanager
def taking_turns(home: Home, reporter: Reporter) -> Iterator[None]:
    home.llama.mkdir(parents=True, exist_ok=True)
    with locked(home.llama / "lock", reporter.say, "getting llama.cpp"):
        yield
