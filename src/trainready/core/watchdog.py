"""A script that runs a program for as long as its own stdin is open, and prints the program's exit status.

The system closes that pipe however trainready ends, so the program is stopped even after a SIGKILL.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Has Linux kill the program if this script is itself killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))


def main(command: list[str]) -> None:
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            preexec_fn=die_with_parent if sys.platform == "linux" else None,  # noqa: PLW1509 - no threads yet
        )
    except OSError as error:
        sys.exit(f"error: {command[0]} cannot be started: {error.strerror}")

    def watch() -> None:
        with suppress(OSError):
            os.read(0, 1)
        child.kill()

    signal.signal(signal.SIGTERM, lambda *_: child.kill())
    threading.Thread(target=watch, daemon=True).start()
    status = child.wait()
    with suppress(OSError):
        os.write(1, str(status).encode())


if __name__ == "__main__":
    main(sys.argv[1:])
