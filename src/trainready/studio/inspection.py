"""Asks the environment's runtime for a table's first rows, or for the memory that models need."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from trainready.core.errors import Interrupted, runtime_failure
from trainready.env.runtime_client import start_runtime
from trainready.env.runtime_wheel import runtime_command
from trainready.train.launch import Environment
from trainready_runtime import startup
from trainready_runtime.core.inspection import MemoryJob, TablesJob


def answers(
    environment: Environment, job: TablesJob | MemoryJob, variables: dict[str, str], stop: threading.Event
) -> Iterator[Any]:
    """Yields the job's answers as they come. Setting `stop` kills the runtime."""
    command = runtime_command(environment.generation, "trainready_runtime.jobs.inspection")
    with ExitStack() as stack:
        stack.callback(os.close, startup.hold(str(environment.generation.venv)))
        log = stack.enter_context(tempfile.TemporaryFile())
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        env = environment.env | variables | {"TMPDIR": scratch}
        runtime = stack.enter_context(start_runtime(command, env, log))
        runtime.send(job)
        runtime.close_input()
        for event in runtime.events:
            if stop.is_set():
                raise Interrupted("a newer request took this one's place", hint="try again")
            if event and event["event"] == "answer":
                yield event["value"]
            elif event and event["event"] == "finished":
                if event["passed"]:
                    return
                raise runtime_failure(event["cause"], event["blame"], event["hint"])
        raise runtime_failure(
            "the environment's Python ended without an answer", None, details=runtime.output()
        )
