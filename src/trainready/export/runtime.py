"""The runtime, kept running for all steps of one export."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from msgspec import Struct

from trainready.core.errors import TrainreadyError, runtime_failure
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.runtime_wheel import runtime_command
from trainready.env.verify import child
from trainready.train import launch
from trainready_runtime import startup
from trainready_runtime.core import protocol
from trainready_runtime.core.protocol import Blame, ExportStep


class Runtime(Struct, frozen=True):
    python: Path
    env: dict[str, str]
    call: Callable[[ExportStep, Callable[[str], None]], Any]

    def ask(self, step: str, show: Callable[[str], None] = lambda _: None, /, **arguments: Any) -> Any:
        return self.call(ExportStep(format=protocol.FORMAT, step=step, arguments=arguments), show)


def error_of(cause: str, blame: Blame | None, hint: str, details: str = "") -> TrainreadyError:
    hint = hint.replace("trainready train --trust", "trainready export --trust")
    return runtime_failure(cause, blame, hint, details=details)


@contextmanager
def started(home: Home, reporter: Reporter) -> Iterator[Runtime]:
    environment = launch.proven_environment(home)
    python = environment.generation.python
    with ExitStack() as stack:
        stack.callback(os.close, startup.hold(str(environment.generation.venv)))
        output = stack.enter_context(tempfile.TemporaryFile("a+b"))
        process = subprocess.Popen(
            [*runtime_command(environment.generation), "export"],
            env=environment.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
        )
        steps = process.stdin
        assert steps
        stack.callback(_close, steps)
        events = stack.enter_context(closing(child.events(process)))
        stack.callback(process.wait)
        stack.callback(process.kill)

        def call(step: ExportStep, show: Callable[[str], None]) -> Any:
            with suppress(OSError):  # it may be dead already
                steps.write(json.dumps(step).encode() + b"\n")
                steps.flush()
            for event in filter(None, events):
                if event["event"] == "answer":
                    return event["value"]
                if event["event"] == "progress":
                    show(event["message"])
                elif event["event"] == "notice":
                    reporter.warn(event["message"])
                elif event["event"] == "finished":
                    reporter.log(child.tail(output))
                    details = f"The traceback is in {home.log}." if event["blame"] == "internal" else ""
                    raise error_of(event["cause"], event["blame"], event["hint"], details)
            ending = child.Ending(process.wait(), child.tail(output))
            reporter.log(ending.output)
            raise death("the export", ending)

        yield Runtime(python, environment.env, call)


def _close(pipe: IO[bytes]) -> None:
    with suppress(OSError):  # it flushes what a dead process never read
        pipe.close()


def death(what: str, ending: child.Ending) -> TrainreadyError:
    if ending.signal_name == "SIGKILL":
        message = f"{what} was killed (SIGKILL), probably because memory ran out"
        return TrainreadyError(message, hint="close other programs, then run it again")
    how = f"crashed ({ending.fault_name})" if ending.crashed else f"ended with status {ending.status}"
    return TrainreadyError(f"{what} {how}", details=ending.last_line, hint="trainready doctor")
