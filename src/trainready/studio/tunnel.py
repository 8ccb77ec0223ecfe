"""Gives studio a public address through the user's own cloudflared."""

from __future__ import annotations

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from trainready.core import process
from trainready.core.errors import TrainreadyError
from trainready.core.reporter import Reporter

TIMEOUT_SECONDS = 45
NAME = re.compile(r"https://((?!api\.)[a-z0-9-]+\.trycloudflare\.com)\s")  # its errors name the API's host
INSTEAD = "or leave out `--tunnel`, and use the SSH line that studio prints"


def find_program() -> str:
    if program := shutil.which("cloudflared"):
        return program
    raise TrainreadyError("`--tunnel` needs cloudflared, which is not on PATH", hint=f"install it, {INSTEAD}")


@contextmanager
def opened(program: str, url: str, reporter: Reporter) -> Iterator[str]:
    """Runs the tunnel until the block ends, and yields its public host name."""
    argv = [program, "tunnel", "--no-autoupdate", "--url", url]
    with tempfile.TemporaryFile("a+b") as log, process.watched(argv, log) as cloudflared:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not (found := NAME.search(process.tail(log))):
            if cloudflared.has_ended() or time.monotonic() > deadline:
                details, hint = process.tail(log)[-1000:], f"check the connection, {INSTEAD}"
                raise TrainreadyError("cloudflared gave no address", details=details, hint=hint)
            time.sleep(0.1)

        def warn_when_it_ends() -> None:
            cloudflared.has_ended(timeout=None)
            if not cloudflared.stop_requested:
                reporter.warn("cloudflared has ended, so the public address is gone; start studio again")

        threading.Thread(target=warn_when_it_ends, daemon=True).start()
        yield found[1]
