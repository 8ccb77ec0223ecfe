"""Explains a training runtime that ended without reporting a result."""

from __future__ import annotations

import re

from trainready.core.errors import Command, Hint
from trainready.core.process import Exit


def first_worker_failure(ended: Exit) -> Exit:
    """Returns the exit of the first worker to fail. torchrun only logs that, and always exits with 1."""
    found = re.search(r"failed \(exitcode: (-?\d+)\) local_rank", ended.output)
    if not found:
        return ended
    lines_before = ended.output[: found.start()].splitlines()[:-1]
    workers_lines = [line for line in lines_before if "torch/distributed/" not in line]
    return Exit(int(found[1]), "\n".join(workers_lines))


def explain(ended: Exit) -> tuple[str, Hint]:
    """Returns the cause and the next step."""
    cause = f"the runtime {ended.explain()}"
    doctor = Command("doctor", "--deep")
    if ended.crashed:
        return cause, doctor
    if ended.out_of_memory:
        return cause, "close other programs, or use less with `--max-memory SIZE` or `--micro-batch-tokens N`"
    if ended.killed:
        return cause, "find out what sent that signal"
    if ended.timed_out:
        return "the runtime stopped responding, and was killed", doctor
    if "EADDRINUSE" in ended.output:
        return "the rendezvous port is taken", "name another with `--rendezvous HOST:PORT`, or try again"
    if re.search(r"Dist(Network|Store)Error", ended.last_line):
        return cause, "start it on every machine, each with its `--node-rank`; all must reach the rendezvous"
    return cause, doctor
