"""Starts and supervises child processes. No other code in the manager's process does.

- `run` waits for a short command and captures its output.
- `stream` passes on the output of a long command, line by line.
- `spawn` starts a child and leaves it to the caller, who uses `wait`, `kill` or `kill_group`.
- `watched` runs a server that must not outlive trainready, even if trainready is killed.
- `run_in_foreground` and `hand_over` give the terminal to the user's own program.

All raise OSError if the program cannot be started.
"""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from msgspec import Struct

Argv = Sequence[str | Path]
Env = Mapping[str, str]
Child = subprocess.Popen[bytes]
Stream = int | IO[bytes] | None
"""`PIPE`, `DEVNULL`, an open file, or None for trainready's own stream."""

PIPE, DEVNULL = subprocess.PIPE, subprocess.DEVNULL

GRACE_SECONDS = 3  # between SIGTERM and SIGKILL
KILL_SECONDS = 5  # a process that is stuck in a GPU driver survives SIGKILL, so no wait is endless
MAX_OUTPUT_BYTES = 2**18
MAX_STREAMED_LINES = 200

_CRASH_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE", "SIGBUS")
_FIRST_WINDOWS_EXCEPTION = 0xC0000000
_WINDOWS_ABORT = 3
_WATCHDOG = Path(__file__).with_name("watchdog.py")

if sys.platform == "win32":
    _NEW_GROUP, _NO_WINDOW = subprocess.CREATE_NEW_PROCESS_GROUP, subprocess.CREATE_NO_WINDOW
else:
    _NEW_GROUP, _NO_WINDOW = 0, 0


class Exit(Struct, frozen=True):
    """How a child process ended."""

    status: int | None  # negative for a signal; None if it timed out and was stopped
    output: str  # its stderr, or the end of it; from `stream`, its stdout too
    stdout: str = ""  # only `run` captures it

    @property
    def ok(self) -> bool:
        return self.status == 0

    @property
    def timed_out(self) -> bool:
        return self.status is None

    @property
    def signal_name(self) -> str | None:
        with suppress(ValueError):
            return signal.Signals(-(self.status or 0)).name
        return None

    @property
    def crashed(self) -> bool:
        """Whether it died of a fault in its own code, rather than being killed from outside."""
        if sys.platform == "win32" and self.status == _WINDOWS_ABORT:
            return True
        return self.signal_name in _CRASH_SIGNALS or (self.status or 0) >= _FIRST_WINDOWS_EXCEPTION

    @property
    def killed(self) -> bool:
        """Whether a signal from outside ended it."""
        return self.signal_name is not None and not self.crashed

    @property
    def out_of_memory(self) -> bool:
        """Whether it got SIGKILL, which is how the system ends a process when RAM runs out."""
        return self.signal_name == "SIGKILL"

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2][:300]

    def describe(self) -> str:
        """Returns a phrase to follow the program's name, such as `crashed (SIGSEGV)`."""
        if self.timed_out:
            return "hung"
        if self.crashed:
            return f"crashed ({self.signal_name or f'exception {self.status:#x}'})"
        if self.killed:
            return f"was killed ({self.signal_name})"
        return f"ended with status {self.status}"

    def explain(self) -> str:
        """Returns `describe` with the likely cause: a lack of memory, or the last line that it printed."""
        if self.out_of_memory:
            return f"{self.describe()}, probably because memory ran out"
        if self.crashed or self.killed or not self.last_line:
            return self.describe()
        return f"{self.describe()}: {self.last_line}"


def run(argv: Argv, *, env: Env | None = None, cwd: Path | None = None, timeout: float | None = None) -> Exit:
    """Runs a command to its end, and captures its stdout and stderr. Ctrl-C reaches it too."""
    try:
        done = subprocess.run(
            argv,
            env=env,
            cwd=cwd,
            stdin=DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Exit(None, "")
    return Exit(done.returncode, done.stderr, done.stdout)


def stream(
    argv: Argv,
    on_line: Callable[[str], None],
    *,
    env: Env | None = None,
    cwd: Path | None = None,
    tree: bool = False,
) -> Exit:
    """Runs a command to its end, and calls `on_line` with each line of its stdout and stderr.

    If trainready is interrupted, the child is killed. With `tree`, so is every process that it started.
    """
    last_lines: deque[str] = deque(maxlen=MAX_STREAMED_LINES)
    with (
        _hangup_as_interrupt(enabled=tree),
        subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=tree,
        ) as child,
    ):
        try:
            for line in child.stdout or ():
                last_lines.append(line)
                on_line(line)
            child.wait()
        except BaseException:
            if tree:
                _stop_tree(child)
            else:
                child.kill()
            raise
    return Exit(child.returncode, "".join(last_lines))


@contextmanager
def _hangup_as_interrupt(*, enabled: bool) -> Iterator[None]:
    """Turns SIGHUP into KeyboardInterrupt: a closing terminal does not signal a child in its own session."""
    if sys.platform != "win32":
        in_main_thread = threading.current_thread() is threading.main_thread()
        is_default = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # under nohup it is ignored
        if enabled and in_main_thread and is_default:
            signal.signal(signal.SIGHUP, signal.default_int_handler)
            try:
                yield
            finally:
                signal.signal(signal.SIGHUP, signal.SIG_DFL)
            return
    yield


def _stop_tree(child: subprocess.Popen[str]) -> None:
    if sys.platform == "win32":
        run(["taskkill", "/F", "/T", "/PID", str(child.pid)])
        return
    with suppress(ProcessLookupError, PermissionError):  # the group is gone; macOS raises the latter
        # SIGTERM first: ninja runs each compiler in a group of its own, and passes the signal on.
        os.killpg(child.pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            child.poll()
            os.killpg(child.pid, 0)
        os.killpg(child.pid, signal.SIGKILL)


def spawn(
    argv: Argv,
    *,
    env: Env | None = None,
    cwd: Path | None = None,
    stdin: Stream = DEVNULL,
    stdout: Stream = DEVNULL,
    stderr: Stream = DEVNULL,
    own_group: bool = False,
    hidden: bool = False,
) -> Child:
    """Starts a child and returns at once.

    `own_group` keeps the terminal's Ctrl-C from reaching it. `hidden` gives it an invisible console of
    its own on Windows, so that it survives the closing of trainready's.
    """
    flags = 0
    if own_group:
        flags |= _NEW_GROUP
    if hidden:
        flags |= _NO_WINDOW
    return subprocess.Popen(
        argv,
        env=env,
        cwd=cwd,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=own_group,
        creationflags=flags,
    )


def wait(child: Child, timeout: float | None) -> int | None:
    """Returns the child's exit status, or None if it is still running after `timeout` seconds."""
    with suppress(subprocess.TimeoutExpired):
        return child.wait(timeout)
    return None


def kill(child: Child) -> None:
    """Kills a child, and waits briefly for its end."""
    child.kill()
    wait(child, KILL_SECONDS)


def kill_group(child: Child) -> None:
    """Kills a child that was spawned with `own_group` and, except on Windows, the rest of its group."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
    kill(child)


def tail(output: IO[bytes]) -> str:
    """Returns the end of a file that a child writes to."""
    size = output.seek(0, os.SEEK_END)
    output.seek(max(size - MAX_OUTPUT_BYTES, 0))
    return output.read().decode("utf-8", errors="replace")


class Watched:
    """A program that runs under `watchdog.py`."""

    def __init__(self, watchdog: Child, log: IO[bytes]) -> None:
        self._watchdog = watchdog
        self._log = log
        self._status: int | None = None
        self.stop_requested = False

    def has_ended(self, timeout: float | None = 0) -> bool:
        """Returns whether the program ends within `timeout` seconds. None waits until it does."""
        return wait(self._watchdog, timeout) is not None

    def exit(self, timeout: float = 0) -> Exit:
        """Returns how the program ended. One that is still running after `timeout` counts as timed out."""
        if self._status is None and self.has_ended(timeout):
            assert self._watchdog.stdout
            self._status = int(self._watchdog.stdout.read() or self._watchdog.returncode)
        return Exit(self._status, tail(self._log))

    def stop(self) -> None:
        assert self._watchdog.stdin and self._watchdog.stdout
        self.stop_requested = True
        self._watchdog.stdin.close()
        self._watchdog.stdout.close()
        status = wait(self._watchdog, 2 * KILL_SECONDS)
        if status is not None and status < 0:  # the watchdog was killed before it could stop the program
            kill_group(self._watchdog)


@contextmanager
def watched(argv: Argv, log: IO[bytes], *, env: Env | None = None) -> Iterator[Watched]:
    """Runs a program until the block ends or trainready dies. Its stdout and stderr go to `log`."""
    command: Argv = [sys.executable, "-I", "-S", _WATCHDOG, *argv]
    program = Watched(spawn(command, env=env, stdin=PIPE, stdout=PIPE, stderr=log, own_group=True), log)
    try:
        yield program
    finally:
        program.stop()


def run_in_foreground(argv: Argv, env: Env) -> int:
    """Runs the user's program on this terminal, and returns the status for trainready to exit with.

    From here on trainready ignores Ctrl-C, which the terminal sends to the program, and passes on SIGTERM.
    """
    signal.signal(signal.SIGINT, lambda *_: None)
    with subprocess.Popen(argv, env=env) as child:
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
    status = child.returncode
    if status >= 2**31:  # a Windows exception, which sys.exit takes only as a signed number
        return status - 2**32
    return 128 - status if status < 0 else status


def hand_over(argv: Sequence[str], env: Env, *, keep_fd: int) -> int:
    """Replaces trainready with the program at `argv[0]`, which inherits the descriptor `keep_fd`.

    Windows has no exec, so there this runs the program in the foreground and returns its status.
    """
    if sys.platform == "win32":
        return run_in_foreground(argv, env)
    os.set_inheritable(keep_fd, True)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    return os.execve(argv[0], list(argv), env)


def quote(argv: Sequence[str]) -> str:
    """Returns a command as the user would type it on this system."""
    return subprocess.list2cmdline(argv) if sys.platform == "win32" else shlex.join(argv)
