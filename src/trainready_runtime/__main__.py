"""`python -I -m trainready_runtime`: a job comes in, and events go out on descriptor 1."""

from __future__ import annotations

import json
import os
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_args

from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.protocol import FORMAT, Device, Finished
from trainready_runtime.core.proxies import mend_environment
from trainready_runtime.jobs.channel import Channel
from trainready_runtime.jobs.evaluate import evaluate
from trainready_runtime.jobs.export import export
from trainready_runtime.jobs.train import train
from trainready_runtime.jobs.verify import verify


def read_job(text: bytes, **field_types: Any) -> Any:
    """Parses a job, and checks the types of its fields."""
    job = json.loads(text)
    if not isinstance(job, dict) or job.get("format") != FORMAT:
        raise ValueError(f"it is not a job of format {FORMAT}")
    for key, field_type in {"device": str, **field_types, "disabled": dict}.items():
        if key not in job or not isinstance(job[key], field_type):
            raise ValueError(f"`{key}` is missing or has the wrong type")
    if job["device"] not in get_args(Device):
        raise ValueError(f"`{job['device']}` is not a kind of device")
    return job


def run_job(work: Callable[[], None], *, verifying: bool = False) -> Finished:
    """Runs `work`, and returns the event that says how it ended."""
    try:
        work()
    except Exception as error:
        if not isinstance(error, Failure):
            traceback.print_exc()
        failure = as_failure(error, verifying=verifying)
        return Finished(
            event="finished", passed=False, blame=failure.blame, cause=failure.cause, hint=failure.hint
        )
    return Finished(event="finished", passed=True, blame=None, cause="", hint="")


def main() -> NoReturn:
    argv = sys.argv[1:]
    training = len(argv) == 2 and argv[0] == "train"
    if not training and argv not in (["verify"], ["export"], ["eval"]):
        print(
            "usage: python -I -m trainready_runtime verify|export|eval < JOB, or train JOB", file=sys.stderr
        )
        sys.exit(2)
    mend_environment()
    channel = Channel.take_stdout()
    try:
        if training:
            work = partial(train, read_job(Path(argv[1]).read_bytes(), settings=dict), channel)
        elif argv == ["export"]:
            work = partial(export, sys.stdin.buffer, channel)
        elif argv == ["eval"]:
            work = partial(evaluate, read_job(sys.stdin.buffer.read(), request=dict), channel)
        else:
            work = partial(verify, read_job(sys.stdin.buffer.read(), archs=list, model=str | None), channel)
    except (OSError, ValueError) as error:
        cause = f"the runtime cannot read its job: {error}"
        channel.send({"event": "finished", "passed": False, "blame": "input", "cause": cause, "hint": ""})
        sys.exit(2)
    outcome = run_job(work, verifying=argv == ["verify"])
    sys.stdout.flush()
    sys.stderr.flush()
    channel.send(outcome)
    # Unloading torch takes a second, and a broken GPU runtime can hang or crash in its exit handlers.
    os._exit(0 if outcome["passed"] else 1)


if __name__ == "__main__":
    main()
