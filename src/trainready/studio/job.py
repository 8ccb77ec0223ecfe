"""A script that runs one trainready command, and interrupts it when a `stop` file appears in its folder.

It uses a file because on Windows no signal reaches a process that has left its console.
"""

import os
import runpy
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from trainready.core.storage import try_lock

LOCK_WAIT_SECONDS = 60  # studio takes the lock for a moment whenever it checks whether the job runs


def watch(stop: Path) -> None:
    while True:
        time.sleep(0.3)
        with suppress(OSError):
            stop.unlink()
            if sys.platform == "win32":
                signal.raise_signal(signal.SIGTERM)
            else:  # this also wakes a main thread that waits
                os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    folder = Path(sys.argv.pop(1))
    with try_lock(folder / "lock", wait=LOCK_WAIT_SECONDS):
        threading.Thread(target=watch, args=[folder / "stop"], daemon=True).start()
        runpy.run_module("trainready", run_name="__main__")
