"""A Windows program on a terminal, which Wine turns into a console. PowerShell and Ctrl-C need one."""

from __future__ import annotations

import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from collections.abc import Mapping
from pathlib import Path

from .prefix import TIMEOUT_SECONDS, Prefix

ROWS, COLUMNS = 50, 400  # wide, so that the console wraps no message
QUIET_SECONDS = 5  # how long output may still arrive after the program has ended
CURSOR_FORWARD = re.compile(r"\x1b\[(\d*)C")  # Wine draws runs of spaces so
OTHER_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\].*?\x07|\r")


class Console:
    def __init__(self, prefix: Prefix, *command: object, cwd: Path, env: Mapping[str, str]) -> None:
        self._received = b""
        self._deadline = time.monotonic() + TIMEOUT_SECONDS
        self._terminal, other_end = os.openpty()
        fcntl.ioctl(other_end, termios.TIOCSWINSZ, struct.pack("4H", ROWS, COLUMNS, 0, 0))
        self._child = subprocess.Popen(
            ["setsid", "--ctty", "--wait", "wine", *map(str, command)],
            cwd=cwd,
            env=prefix.variables() | dict(env),
            stdin=other_end,
            stdout=other_end,
            stderr=other_end,
        )
        os.close(other_end)

    @property
    def text(self) -> str:
        """Returns all that the program has shown so far, as plain text."""
        text = self._received.decode(errors="replace")
        text = CURSOR_FORWARD.sub(lambda move: " " * int(move[1] or 1), text)
        return OTHER_CONTROLS.sub("", text)

    def expect(self, pattern: str) -> re.Match[str]:
        """Waits until the output matches the pattern."""
        while not (found := re.search(pattern, self.text)):
            if not self._read():
                raise RuntimeError(f"the program ended without showing {pattern!r}:\n{self.text}")
        return found

    def press_ctrl_c(self) -> None:
        os.write(self._terminal, b"\x03")

    def wait(self) -> int:
        """Waits for the program to end, and returns its exit status."""
        while self._read():
            pass
        os.close(self._terminal)
        return self._child.wait(TIMEOUT_SECONDS)

    def _read(self) -> bool:
        """Takes in more output. Returns False once the console has closed, or the program has ended."""
        while True:
            if time.monotonic() > self._deadline:
                raise TimeoutError(f"the program hangs:\n{self.text}")
            ended = self._child.poll() is not None
            if select.select([self._terminal], [], [], QUIET_SECONDS)[0]:
                break
            # Wine's desktop process may inherit the terminal, and keeps it open while any program runs.
            if ended:
                return False
        try:
            received = os.read(self._terminal, 65536)
        except OSError:  # how Linux reports a closed terminal
            return False
        self._received += received
        return bool(received)
