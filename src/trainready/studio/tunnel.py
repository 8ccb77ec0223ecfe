"""A public address from the user's own cloudflared, for as long as studio runs."""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trainready.core import watchdog
from trainready.core.errors import TrainreadyError
from trainready.core.process import tail
from trainready.core.reporter import Reporter

PATIENCE_SECONDS = 45
NAME = re.compile(r"https://((?!api\.)[a-z0-9-]+\.trycloudflare\.com)\s")  # its errors name the API's host
INSTEAD = "or leave out `--tunnel`, and use the SSH line that studio prints"


def find_program() -> str:
    if program := shutil.which("cloudflared"):
        return program
    raise TrainreadyError("`--tunnel` needs cloudflared, which is not on PATH", hint=f"install it, {INSTEAD}")


@contextmanager
def opened(program: str, url: str, reporter: Reporter) -> Iterator[str]:
    """Yields the public host's name."""
    command = [
        sys.executable,
        "-I",
        "-S",
        watchdog.__file__,
        program,
        "tunnel",
        "--no-autoupdate",
        "--url",
        url,
    ]
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
    with (
        tempfile.TemporaryFile("a+b") as log,
        subprocess.Popen(  # leaving closes its stdin, at which the tether ends cloudflared
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=log,
            start_new_session=True,
            creationflags=flags,
        ) as child,
    ):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := NAME.search(tail(log))):
            if child.poll() is not None or time.monotonic() > deadline:
                hint = f"check the connection, {INSTEAD}"
                raise TrainreadyError("cloudflared gave no address", details=tail(log)[-1000:], hint=hint)
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.1)

        def watch() -> None:
            child.wait()
            if child.stdin and not child.stdin.closed:
                reporter.warn("cloudflared has ended, so the public address is gone; start studio again")

        threading.Thread(target=watch, daemon=True).start()
        yield found[1]
