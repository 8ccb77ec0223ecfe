"""A child process that is stopped, with all that it has started, when we are interrupted."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

GRACE_SECONDS = 3


@contextmanager
def process_tree(
    command: Sequence[str], env: Mapping[str, str], cwd: Path
) -> Iterator[subprocess.Popen[str]]:
    """The child's `stdout` also carries its stderr."""
    with ExitStack() as stack:
        _interrupt_on_hangup(stack)
        child = subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        stack.enter_context(child)
        try:
            yield child
            child.wait()
        except BaseException:
            _stop(child)
            raise


def _interrupt_on_hangup(stack: ExitStack) -> None:
    """A closing terminal does not signal a child that has its own session, so we must stop it."""
    if sys.platform != "win32":
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup ignores it
            signal.signal(signal.SIGHUP, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGHUP, signal.SIG_DFL)


def _stop(child: subprocess.Popen[str]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(child.pid)], capture_output=True, check=False)
        return
    with suppress(ProcessLookupError, PermissionError):  # the group is gone; macOS says so with the latter
        # SIGTERM first: ninja runs each compiler in a group of its own, and passes the signal on.
        os.killpg(child.pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            child.poll()
            os.killpg(child.pid, 0)
        os.killpg(child.pid, signal.SIGKILL)
