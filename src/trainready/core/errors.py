"""The errors that users see. Each has a cause, a hint on what to do next, and an exit status."""

from __future__ import annotations

from trainready.core.text import command_line

FREE_SPACE_HINT = "free some space, or set TRAINREADY_HOME to a larger drive; then run it again"
REPORT_IT = (
    "this is a bug in trainready; please report it with this message "
    "and the file that `trainready doctor --report report.json` writes"
)
PER_ENVIRONMENT = ("install", "verify", "doctor", "add", "remove", "run", "rollback")
"""The subcommands that need `--name` when they are suggested for a named environment."""


class Command:
    """A `trainready` command to suggest, such as `Command("doctor", "--fix")`.

    The arguments are quoted for the user's shell when the command is printed.
    """

    def __init__(self, *argv: str) -> None:
        self.argv = argv

    def __str__(self) -> str:
        return command_line(self.argv)

    def __repr__(self) -> str:
        return f"Command{self.argv!r}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Command) and self.argv == other.argv

    def __hash__(self) -> int:
        return hash(self.argv)

    def plus(self, *argv: str) -> Command:
        """Returns this command with more arguments."""
        return Command(*self.argv, *argv)

    def for_environment(self, name: str | None) -> Command:
        """Returns this command with `--name`, unless it takes none or already names an environment."""
        subcommand, *arguments = self.argv
        has_name = any(argument.partition("=")[0] == "--name" for argument in arguments)
        if not name or has_name or subcommand not in PER_ENVIRONMENT:
            return self
        return Command(subcommand, "--name", name, *arguments)


Hint = str | Command | tuple["Hint", ...]
"""What to do next: prose, a command, or a sentence in parts, such as `("then run ", Command("verify"))`."""


def hint_for_environment(hint: Hint, name: str | None) -> Hint:
    """Returns the hint with each of its commands directed at a named environment."""
    if isinstance(hint, tuple):
        return tuple(hint_for_environment(part, name) for part in hint)
    return hint.for_environment(name) if isinstance(hint, Command) else hint


def hint_text(hint: Hint, environment: str | None = None) -> str:
    """Returns the hint as it is printed. A command inside a sentence gets backticks."""
    hint = hint_for_environment(hint, environment)
    if not isinstance(hint, tuple):
        return str(hint)
    return "".join(f"`{part}`" if isinstance(part, Command) else hint_text(part) for part in hint)


class TrainreadyError(Exception):
    """What failed (`message`), how things stand (`details`) and what to do next (`hint`).

    `advice` is the hint as it was given, with its commands as data: use it to build another error's hint.
    """

    exit_status = 1

    def __init__(self, message: str, *, hint: Hint, details: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.advice = hint
        self.details = details

    @property
    def hint(self) -> str:
        return hint_text(self.advice)

    @hint.setter
    def hint(self, hint: Hint) -> None:
        self.advice = hint

    def add_details(self, text: str) -> None:
        """Appends a line on how things stand, as the error passes a caller that knows more."""
        self.details = f"{self.details}\n{text}".strip()

    def with_hint_in_text(self) -> TrainreadyError:
        """Makes `str(error)` include the details and the hint, for a traceback, which shows only that."""
        self.args = ("\n".join(filter(None, [self.message, self.details, f"hint: {self.hint}"])),)
        return self


class BadInput(TrainreadyError):
    """The user's arguments or files are wrong."""

    exit_status = 2


class NoPlan(TrainreadyError):
    """No build suits this machine and request."""

    exit_status = 3


class Interrupted(TrainreadyError):
    """The user pressed Ctrl-C, or the process received SIGTERM."""

    exit_status = 130


class BuildFault(TrainreadyError):
    """This build is unavailable or does not work here. The next candidate may work."""


class Unreachable(TrainreadyError):
    """A server did not answer, so its contents are unknown."""


class Damaged(TrainreadyError):
    """A file that trainready stored cannot be read."""


class InternalError(TrainreadyError):
    """A bug in trainready. Neither the user nor another build can fix it."""

    def __init__(self, cause: str, *, details: str = "") -> None:
        super().__init__(f"internal error: {cause}", hint=REPORT_IT, details=details)
        self.cause = cause


def runtime_failure(cause: str, blame: str | None, hint: Hint = "", *, details: str = "") -> TrainreadyError:
    """Returns the error for a failure that the runtime reported. `blame` is None if the process died."""
    if blame == "internal":
        return InternalError(cause, details=details)
    if blame == "input":
        return BadInput(cause, hint=hint or "correct that, then run it again", details=details)
    return TrainreadyError(cause, hint=hint or Command("doctor", "--deep"), details=details)
