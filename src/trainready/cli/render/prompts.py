"""Questions go to the terminal itself, since stdin may be the piped install script."""

from __future__ import annotations

import sys
from pathlib import Path

from trainready.core.errors import BadInput, TrainreadyError

KEYBOARD, SCREEN = ("CONIN$", "CONOUT$") if sys.platform == "win32" else ("/dev/tty", "/dev/tty")


def ask(question: str, *, default: bool) -> bool | None:
    """None where nobody is there to ask."""
    if not sys.stderr.isatty():  # its user cannot see what the question is about
        return None
    try:
        with (
            Path(KEYBOARD).open(errors="replace") as keyboard,
            Path(SCREEN).open("w", errors="replace") as screen,
        ):
            while True:
                print(f"{question} [{'Y/n' if default else 'y/N'}] ", end="", file=screen, flush=True)
                line = keyboard.readline()
                answers = {"": default and bool(line), "y": True, "yes": True, "n": False, "no": False}
                if (answer := answers.get(line.strip().lower())) is not None:
                    return answer
    except OSError:
        return None


def require_consent(question: str, *, yes: bool, command: str) -> None:
    """For whatever deletes, or changes what is not ours."""
    answer = yes or ask(question, default=False)
    if answer is None:
        message = "this needs your consent, and there is no terminal to ask at"
        raise BadInput(message, details=question, hint=f"{command} --yes")
    if not answer:
        raise TrainreadyError("nothing was changed", hint=f"`{command}` asks again")
