"""Prints text, tables, findings and errors. Results go to stdout, and messages to stderr.

Everything reads without colour, and no text is interpreted as rich's markup.
"""

from __future__ import annotations

import io
import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from trainready.core.errors import TrainreadyError, hint_text
from trainready.core.reporter import redact

if TYPE_CHECKING:
    from trainready.core.findings import Finding

STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "info": "bold blue",
    "hint": "bold cyan",
    "good": "bold green",
    "label": "bold",
}
MAX_PROSE_WIDTH = 120
# A snapshot, an index or a tool's output must not be able to send escape sequences to the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def prepare_streams() -> None:
    """Makes characters that the locale cannot encode print as escapes."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def discard(stream: TextIO) -> None:
    """Redirects a stream that can no longer be written to the null device."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def plain(text: str) -> str:
    """Returns the text without control characters."""
    return CONTROL_CHARACTERS.sub("", text)


def say(text: str = "", stream: TextIO | None = None) -> None:
    print(plain(text), file=stream or sys.stdout)


def say_styled(start: str, style: str, rest: str = "", stream: TextIO | None = None) -> None:
    """Prints a line whose `start` is in one of the `STYLES`."""
    try:
        from trainready.cli.render import terminal  # rich is slow to import, and `run` prints nothing
    except ImportError:  # this may be the very error that is being printed
        say(start + rest, stream)
    else:
        terminal.print_styled(plain(start), STYLES[style], plain(rest), stream or sys.stdout)


def labelled(label: str, text: str, stream: TextIO) -> None:
    """Prints a line such as `warning: text`."""
    prefix = f"{label}:"
    say_styled(prefix, label, _wrapped(f"{prefix} {plain(text)}", stream).removeprefix(prefix), stream)


def warn(text: str) -> None:
    labelled("warning", text, sys.stderr)


def _wrapped(text: str, stream: TextIO) -> str:
    """Wraps prose on a terminal. In a log it stays one line, so that it can be searched for."""
    if not stream.isatty():
        return text
    import shutil

    width = min(shutil.get_terminal_size().columns, MAX_PROSE_WIDTH)
    return textwrap.fill(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def table(rows: Iterable[Sequence[str]], stream: TextIO | None = None) -> None:
    """Prints aligned columns, with the first in bold."""
    from trainready.cli.render import terminal

    terminal.print_table([[plain(cell) for cell in row] for row in rows], stream or sys.stdout)


def show_json(value: object) -> None:
    from trainready.core import documents

    sys.stdout.write(documents.encode(value))


def show_findings(
    findings: Iterable[Finding], stream: TextIO | None = None, environment: str | None = None
) -> None:
    """Prints findings. Their commands are directed at the named `environment`, if there is one."""
    stream = stream or sys.stdout
    for finding in findings:
        command = finding.for_environment(environment).command
        say(stream=stream)
        labelled(finding.severity, f"{finding.message} [{finding.code}]", stream)
        if command:
            say(_wrapped(f"  {finding.advice}:", stream), stream)
            say(f"    {command}", stream)  # never wrapped, so that it can be copied
        else:
            say(_wrapped(f"  {finding.advice}", stream), stream)


def error_document(error: TrainreadyError, environment: str | None = None) -> dict[str, str]:
    """Returns an error's texts, without the credentials that URLs may contain."""
    return {
        "message": redact(error.message),
        "details": redact(error.details),
        "hint": redact(hint_text(error.advice, environment)),
    }


def show_error(
    error: TrainreadyError, *, as_json: bool = False, label: str = "error", environment: str | None = None
) -> None:
    """Prints an error on stderr and, with `as_json`, on stdout too. Every error is printed by this."""
    texts = error_document(error, environment)
    if as_json:
        show_json({"error": texts})
    sys.stdout.flush()
    labelled(label, texts["message"], sys.stderr)
    for line in texts["details"].splitlines():
        say(f"  {line}".rstrip(), sys.stderr)
    say(stream=sys.stderr)
    labelled("hint", texts["hint"], sys.stderr)
