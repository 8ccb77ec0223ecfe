"""Runs an evaluation in the active environment, and returns its report."""

from __future__ import annotations

import os
import tempfile
from contextlib import ExitStack
from typing import cast

from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.process import Exit
from trainready.core.reporter import Reporter
from trainready.env.runtime_client import await_answer, start_runtime
from trainready.env.runtime_wheel import runtime_command
from trainready.train import crashes, launch
from trainready.train.scratch import scratch_folder
from trainready_runtime import startup
from trainready_runtime.core import protocol
from trainready_runtime.core.evaluation import EvalJob, EvalReport, EvalRequest


def evaluate(request: EvalRequest, home: Home, reporter: Reporter) -> EvalReport:
    environment = launch.verified_environment(home)
    generation, candidate = environment.generation, environment.record.candidate
    gpus = launch.gpus_of(environment, home)
    with ExitStack() as stack:
        stack.callback(os.close, startup.hold(str(generation.venv)))
        job = EvalJob(
            format=protocol.FORMAT,
            device=candidate.backend,
            unified_memory=candidate.backend == "mps" or any(gpu.unified_memory for gpu in gpus),
            disabled=candidate.disabled | environment.evidence.switched_off,
            request=request,
            scratch=str(stack.enter_context(scratch_folder(generation, reporter.say))),
        )
        log = stack.enter_context(tempfile.TemporaryFile("a+b"))
        client = stack.enter_context(
            start_runtime([*runtime_command(generation), "eval"], environment.env, log)
        )
        client.send(job)
        client.close_input()
        with reporter.working("Evaluating") as show:
            return cast("EvalReport", await_answer(client, show, home, reporter, _explain_crash))


def _explain_crash(ended: Exit) -> TrainreadyError:
    cause, hint = crashes.explain(ended)
    if ended.out_of_memory:
        hint = "close other programs, or use less with `--max-memory SIZE` or `--max-length N`"
    return TrainreadyError(cause, details=ended.last_line, hint=hint)
