"""The runtime's processes: out of the reach of the terminal's Ctrl-C, and never left behind."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trainready.core.errors import Damaged
from trainready.env.store.generation import REBUILD
from trainready.env.verify.child import Ending

TORCHRUN_SECONDS = 35  # it gives its workers 30 to heed SIGTERM, and then kills them


@contextmanager
def started(
    command: Sequence[str], env: Mapping[str, str], log: Path, *, torchrun: bool
) -> Iterator[subprocess.Popen[bytes]]:
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
    with log.open("ab") as stderr:
        try:
            child = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
                creationflags=flags,
            )
        except OSError as error:
            raise Damaged(f"{command[0]} cannot be started: {error.strerror}", hint=REBUILD) from None
    try:
        yield child
    finally:
        _end(child, gently=torchrun)


def _end(child: subprocess.Popen[bytes], *, gently: bool) -> None:
    if gently:  # each of torchrun's workers has a session of its own, so it must end them itself
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(TORCHRUN_SECONDS)
    if sys.platform != "win32":
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # inside a wedged driver even a kill has no effect
        child.wait(5)


def of_first_worker_to_fail(ending: Ending) -> Ending:
    """torchrun ends with 1 whatever befell a worker, and tells of that only in its log."""
    found = re.search(r"failed \(exitcode: (-?\d+)\) local_rank", ending.output)
    if not found:
        return ending
    before = ending.output[: found.start()].splitlines()[:-1]
    own = [line for line in before if "torch/distributed/" not in line]
    return Ending(int(found[1]), "\n".join(own))


def explain(ending: Ending) -> tuple[str, str]:
    """The cause and the next step, for a runtime that stopped without its last word."""
    if ending.crashed:
        return f"the runtime crashed ({ending.fault_name})", "trainready doctor --deep"
    if ending.signal_name == "SIGKILL":
        hint = "close other programs, or use less with `--max-memory SIZE` or `--micro-batch-tokens N`"
        return "the runtime was killed (SIGKILL), probably because memory ran out", hint
    if ending.signal_name:
        return (
            f"the runtime was killed ({ending.signal_name})",
            "find out what sent that signal, then run it again",
        )
    if ending.status is None:
        return "the runtime fell silent, and was stopped", "trainready doctor --deep"
    hint = "trainready doctor --deep"
    if "EADDRINUSE" in ending.output:
        return "the rendezvous port is taken", "name another with `--rendezvous HOST:PORT`, or try again"
    if re.search(r"Dist(Network|Store)Error", ending.last_line):
        hint = "start it on every machine, each with its `--node-rank`; all must reach the rendezvous"
    return f"the runtime ended with status {ending.status}: {ending.last_line}".rstrip(": "), hint
