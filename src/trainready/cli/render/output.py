"""Data goes to stdout and talk to stderr, and all of it reads without colour."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO

from trainready.core.errors import TrainreadyError

if TYPE_CHECKING:
    from trainready.core.findings import Finding

STYLES = {"error": "1;31", "warning": "1;33", "info": "1;34", "hint": "1;36", "good": "1;32", "label": "1"}
# A snapshot, an index or a tool's output must not be able to drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Naming:
    """Advice is written for the main environment. About a named one, its commands must name that."""

    environment: str | None = None

    @classmethod
    def applied(cls, advice: str, environment: str | None = None) -> str:
        if not (name := environment or cls.environment):
            return advice
        command = r"(?:^|(?<=`))trainready (install|verify|doctor|add|remove|run|rollback)\b(?![^`]* --name)"
        return re.sub(command, rf"\g<0> --name {name}", advice)


def prepare_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def plain(text: str) -> str:
    return CONTROL_CHARACTERS.sub("", text)


def styled(text: str, style: str, stream: TextIO) -> str:
    capable = os.environ.get("TERM") != "dumb" and (os.name != "nt" or "WT_SESSION" in os.environ)
    coloured = capable and stream.isatty() and not os.environ.get("NO_COLOR")
    return f"\x1b[{STYLES[style]}m{text}\x1b[0m" if coloured else text


def say(text: str = "", stream: TextIO | None = None) -> None:
    print(plain(text), file=stream or sys.stdout)


def labelled(label: str, text: str, stream: TextIO) -> None:
    line = _wrapped(f"{label}: {plain(text)}", stream)
    print(styled(f"{label}:", label, stream) + line[len(label) + 1 :], file=stream)


def _wrapped(text: str, stream: TextIO) -> str:
    """Prose only, and only on a terminal: a log is searched by line, and a command is copied whole."""
    if not stream.isatty():
        return text
    import shutil
    import textwrap

    width = min(shutil.get_terminal_size().columns, 120)
    return textwrap.fill(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)


def table(rows: Iterable[Sequence[str]], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        first, *rest = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print("  ".join([styled(first, "label", stream), *rest]).rstrip(), file=stream)


def show_json(value: object) -> None:
    from trainready.core import documents

    sys.stdout.write(documents.encode(value))


def show_findings(findings: Iterable[Finding], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    for finding in findings:
        say(stream=stream)
        labelled(finding.severity, f"{finding.message} [{finding.code}]", stream)
        say(_wrapped(f"  {finding.advice}{':' if finding.command else ''}", stream), stream)
        if finding.command:
            say(f"    {Naming.applied(str(finding.command))}", stream)


def show_error(error: TrainreadyError, *, as_json: bool = False, label: str = "error") -> None:
    from trainready.core.reporter import redact

    message, details, hint = map(redact, (error.message, error.details, Naming.applied(error.hint)))
    if as_json:
        show_json({"error": {"message": message, "details": details, "hint": hint}})
    sys.stdout.flush()
    labelled(label, message, sys.stderr)
    for line in details.splitlines():
        say(f"  {line}".rstrip(), sys.stderr)
    say(stream=sys.stderr)
    labelled("hint", hint, sys.stderr)
