"""Asks yes-or-no questions on the terminal itself, because stdin may be the piped install script."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from trainready.core.consent import Confirm, Question
from trainready.core.errors import BadInput, Command, TrainreadyError

KEYBOARD, SCREEN = ("CONIN$", "CONOUT$") if sys.platform == "win32" else ("/dev/tty", "/dev/tty")
ANSWERS = {"y": True, "yes": True, "n": False, "no": False}


def ask(question: str, *, default: bool) -> bool | None:
    """Returns the user's answer, or None if there is no terminal to ask on."""
    if not sys.stderr.isatty():  # the user has not seen what the question is about
        return None
    prompt = f"{question} [Y/n] " if default else f"{question} [y/N] "
    try:
        with (
            Path(KEYBOARD).open(errors="replace") as keyboard,
            Path(SCREEN).open("w", errors="replace") as screen,
        ):
            while True:
                print(prompt, end="", file=screen, flush=True)
                line = keyboard.readline()
                if not line:  # Ctrl-D
                    return False
                answer = line.strip().lower()
                if not answer:
                    return default
                if answer in ANSWERS:
                    return ANSWERS[answer]
    except OSError:
        return None


def confirmation(argv: Sequence[str], *, yes: bool) -> Confirm:
    """Returns the `confirm` callback for the command line `argv`."""
    command = Command(*argv)

    def confirm(question: Question) -> None:
        answer = yes or ask(question.text, default=not question.destructive)
        if answer is None and question.destructive:
            message = "this needs your consent, and there is no terminal to ask on"
            raise BadInput(message, details=question.text, hint=command.plus("--yes"))
        if answer is False:
            raise TrainreadyError("nothing was changed", hint=(command, " asks again"))

    return confirm
