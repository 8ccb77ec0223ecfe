"""The command line. A command's module is imported only when it runs, so the manager starts at once."""

from __future__ import annotations

import errno
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from importlib import import_module

from trainready.cli.parser import build_parser
from trainready.cli.render import output
from trainready.core.errors import MORE_ROOM, InternalError, TrainreadyError

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    output.prepare_streams()
    words = sys.argv[1:] if argv is None else argv

    def command() -> int | None:
        arguments = build_parser(words[0] if words else None).parse_args(words, Namespace(words=words))
        module, _, function = arguments.handler.partition(":")
        handler: Callable[..., int | None] = getattr(import_module(f"trainready.cli.{module}"), function)
        output.Naming.environment = getattr(arguments, "environment", None)
        return handler(arguments)

    return guarded(command, as_json="--json" in words and words[0] != "run")


def guarded(command: Callable[[], int | None], *, as_json: bool = False) -> int:
    """Turns whatever stops a command into a message and an exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = command() or 0
        sys.stdout.flush()
        return status
    except TrainreadyError as error:
        failure = error
    except KeyboardInterrupt:
        failure = TrainreadyError(
            "interrupted", hint="run the same command again; finished downloads are kept"
        )
        failure.exit_status = INTERRUPTED
    except ImportError as error:
        hint = "run the trainready installer again; your environments are kept"
        failure = TrainreadyError(f"trainready's own installation is damaged: {error}", hint=hint)
    except OSError as error:
        reader_left = _reader_left(error)
        try:
            sys.stdout.flush()
        except OSError:  # it is stdout itself that cannot be written
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if reader_left:
            return 1
        failure = _explained(error)
    except Exception as error:
        failure = _internal(error)
    output.show_error(failure, as_json=as_json)
    return failure.exit_status


def _reader_left(error: OSError) -> bool:
    """Whether our own output is a closed pipe, as after `| head`. Windows reports that as EINVAL."""
    if error.errno not in (errno.EPIPE, errno.EINVAL) or error.filename:
        return False
    # Other calls fail with the same numbers, and only a write tells them apart.
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"\n")
        except OSError:
            return True
    return False


def _explained(error: OSError) -> TrainreadyError:
    where = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return TrainreadyError(f"the disk is full{where}", hint=MORE_ROOM)
    hint = "see that this path is yours to use; TRAINREADY_HOME and TRAINREADY_BIN_DIR can name others"
    return TrainreadyError(f"{error.strerror or error}{where}", hint=hint)


def _internal(error: Exception) -> InternalError:
    """Puts the traceback in the log, which a bug report includes."""
    import traceback

    from trainready.core.home import Home
    from trainready.core.reporter import redact

    trace = "".join(traceback.format_exception(error))
    try:
        log = Home.locate().log
        with log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(redact(trace))
        details = f"The traceback is in {log}."
    except (OSError, TrainreadyError):  # nothing is installed, or the log cannot be written
        details = trace
    return InternalError(f"{type(error).__name__}: {error}", details=details)
