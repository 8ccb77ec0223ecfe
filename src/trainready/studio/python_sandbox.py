"""The Python tool. Code runs in Monty, an interpreter that has no file or network access of its own.

Monty reaches the host only through the functions, mounts and handlers that it is given, and gets none here.
"""

from __future__ import annotations

import ast
import re
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from trainready.studio.tool import (
    MAX_RESULT_LENGTH,
    Cancelled,
    IsCancelled,
    Outcome,
    builtin,
    in_background,
    result_of,
)

if TYPE_CHECKING:
    from pydantic_monty import MontySession, ResourceLimits

MAX_SECONDS = 10
MAX_MEMORY_BYTES = 256 * 2**20
MAX_OUTPUT_LENGTH = MAX_RESULT_LENGTH - 2_000  # leaves room for a traceback
MAX_TRACEBACK_LENGTH = 1_500

DESCRIPTION = (
    "Runs Python code, and returns what it prints. Each call starts afresh. "
    "There are no files, no network, no third-party packages, and no `yield` or `del`."
)
ADVICE = {
    "ModuleNotFoundError": "Use plain Python, or modules such as math, statistics, re, json and datetime.",
    "PermissionError": "The sandbox has no files.",
    "TimeoutError": f"The limit is {MAX_SECONDS} seconds.",
    "MemoryError": f"The limit is {MAX_MEMORY_BYTES // 2**20} MiB.",
}
UNAVAILABLE = "The Python sandbox has no build for this Python. On Windows on ARM, use an x64 Python."
# The value is formatted within the sandbox, because its repr can take any amount of time and memory.
KEEP_LAST_VALUE = "__last = "
PRINT_LAST_VALUE = "if __last is not None: print(repr(__last))"


class Output:
    """Collects the beginning of what the code prints."""

    def __init__(self) -> None:
        self._text = ""

    def write(self, _stream: str, text: str) -> None:
        if len(self._text) <= MAX_OUTPUT_LENGTH:
            self._text += text

    def text(self) -> str:
        if len(self._text) > MAX_OUTPUT_LENGTH:
            return f"{self._text[:MAX_OUTPUT_LENGTH]}\n[cut]"
        return self._text.rstrip()


def run(code: str, is_cancelled: IsCancelled) -> Outcome:
    if not (program := _worker_program()):
        return Outcome(False, UNAVAILABLE)
    from pydantic_monty import Monty

    limits: ResourceLimits = {
        "max_feed_duration_secs": MAX_SECONDS,
        "max_total_sleep_secs": MAX_SECONDS,
        "max_memory": MAX_MEMORY_BYTES,
    }
    with (
        Monty(binary_path=program, min_processes=0, max_processes=1) as pool,
        pool.checkout(limits=limits) as session,
    ):
        worker = psutil.Process(session.worker_pid or -1)
        try:
            return result_of(in_background(lambda: _execute(session, code)), is_cancelled)
        except Cancelled:
            with suppress(psutil.NoSuchProcess):
                worker.kill()
            raise


def _worker_program() -> Path | None:
    """Finds Monty's program. Monty itself does not look in the folder that studio installs packages in."""
    with suppress(metadata.PackageNotFoundError):
        for file in metadata.files("pydantic-monty-runtime") or ():
            if file.name in ("monty", "monty.exe"):
                return Path(file.locate())
    return None


def _execute(session: MontySession, code: str) -> Outcome:
    from pydantic_monty import MontyCrashedError, MontyRuntimeError, MontySyntaxError

    output = Output()
    try:
        for snippet in snippets(code):
            # The final `None` keeps a last value from being copied into studio's own memory.
            session.feed_run(f"{snippet}\nNone", print_callback=output.write)
    except (MontyRuntimeError, MontySyntaxError) as error:
        advice = ADVICE.get(type(error.exception()).__name__, "")
        traceback = _as_written(error.display("traceback"))
        failure = f"{traceback[-MAX_TRACEBACK_LENGTH:]}\n{advice}"
    except MontyCrashedError as error:
        cause = ADVICE["TimeoutError"] if error.timed_out else str(error)
        failure = f"The sandbox was stopped. {cause}"
    else:
        return Outcome(True, output.text() or "The code printed nothing. Use print() to see a value.")
    return Outcome(False, f"{output.text()}\n{failure}".strip())


def snippets(code: str) -> list[str]:
    """Returns what to run, so that a final expression's value is printed as in a notebook."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # invalid escapes are the sandbox's to judge
            statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [code]
    if not statements or not isinstance(last := statements[-1], ast.Expr):
        return [code]
    lines = code.encode().splitlines(keepends=True)  # ast counts columns in bytes
    line = lines[last.lineno - 1]
    lines[last.lineno - 1] = line[: last.col_offset] + KEEP_LAST_VALUE.encode() + line[last.col_offset :]
    return [b"".join(lines).decode(), PRINT_LAST_VALUE]


def _as_written(traceback: str) -> str:
    """Removes what `snippets` has added from a traceback, and moves the underline back with the code."""
    indent = " " * len(KEEP_LAST_VALUE)
    return re.sub(rf"{KEEP_LAST_VALUE}(.*\n)(?:{indent}(?= *~))?", r"\1", traceback)


TOOL = builtin(DESCRIPTION, "code", run)
