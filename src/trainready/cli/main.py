"""The entry point. Whatever stops a command becomes one error message and an exit status."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Callable, Sequence

from trainready.cli.render import output
from trainready.core.errors import FREE_SPACE_HINT, InternalError, Interrupted, TrainreadyError


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit status."""
    output.prepare_streams()
    arguments = list(sys.argv[1:] if argv is None else argv)

    def command() -> int | None:
        from trainready.cli import app  # imported here, so that a missing dependency is explained

        return app.run(arguments)

    # After `run`, a `--json` belongs to the user's program.
    return guarded(command, as_json="--json" in arguments and arguments[0] != "run")


def guarded(command: Callable[[], int | None], *, as_json: bool = False) -> int:
    """Calls the command and returns its exit status. An exception is printed as an error."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        status = command() or 0
        sys.stdout.flush()
        return status
    except TrainreadyError as error:
        failure = error
    except KeyboardInterrupt:
        failure = Interrupted("interrupted", hint="run the same command again; finished downloads are kept")
    except ImportError as error:
        hint = "run the trainready installer again; your environments are kept"
        failure = TrainreadyError(f"trainready's own installation is damaged: {error}", hint=hint)
    except OSError as error:
        is_closed_pipe = _is_closed_pipe(error)
        try:
            sys.stdout.flush()
        except OSError:  # stdout itself cannot be written
            output.discard(sys.stdout)
        if is_closed_pipe:
            return 1
        failure = _explain_os_error(error)
    except Exception as error:
        failure = _internal_error(error)
    output.show_error(failure, as_json=as_json)
    return failure.exit_status


def _is_closed_pipe(error: OSError) -> bool:
    """Whether our own output is a closed pipe, as after `| head`. Windows reports that as EINVAL."""
    if error.errno not in (errno.EPIPE, errno.EINVAL) or error.filename:
        return False
    # Other calls fail with the same error numbers, and only a write tells them apart.
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"\n")
        except OSError:
            return True
    return False


def _explain_os_error(error: OSError) -> TrainreadyError:
    where = f": {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return TrainreadyError(f"the disk is full{where}", hint=FREE_SPACE_HINT)
    hint = "check the path's permissions; TRAINREADY_HOME and TRAINREADY_BIN_DIR can name other folders"
    return TrainreadyError(f"{error.strerror or error}{where}", hint=hint)


def _internal_error(error: Exception) -> InternalError:
    """Returns the error for a bug, and writes its traceback to the log, which bug reports include."""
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
