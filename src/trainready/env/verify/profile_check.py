"""A profile's check, from the manager's side."""

from __future__ import annotations

import platform
import time
from typing import Any

import msgspec

from trainready.core import documents
from trainready.core.reporter import Reporter
from trainready.env.store.evidence import Trial
from trainready.env.verify.child import Ending, run_runtime
from trainready.env.verify.smoke import VerifyTarget

PATIENCE_SECONDS = 900  # engines compile kernels at their first start
CHECKS_MODULE = "trainready_runtime.profiles"
ARITHMETIC = "trainready_runtime.profiles.judging:arithmetic"


def run_trial(
    subject: VerifyTarget,
    name: str,
    check: str,
    versions: dict[str, str],
    reporter: Reporter,
    patience: float | None,
) -> Trial:
    """The subject's command starts `CHECKS_MODULE`."""
    started, patience = time.monotonic(), patience or PATIENCE_SECONDS
    fields: dict[str, Any] = {}

    def take(event: Any) -> None:
        fields.update(event["facts"] if event["event"] == "facts" else event)

    python = subject.command[0]
    env = {name: value for name, value in subject.env.items() if name != "TRITON_INTERPRET"}
    job = {"check": check, "device": subject.device, "archs": subject.archs}
    with reporter.working(f"Checking {name}"):
        try:
            ending = run_runtime(subject.command, env, job, take, patience)
        except OSError as error:
            ending = Ending(127, f"{python} cannot be started: {error.strerror}")
    reporter.log(ending.output)
    if "passed" not in fields:
        blame = (
            "build" if ending.status is not None and (ending.crashed or not ending.signal_name) else "machine"
        )
        fields |= {"passed": False, "blame": blame, "cause": _silence(ending, patience)}
    known = {"name": name, "device": subject.device, "os": subject.os, "host_arch": platform.machine()}
    known |= {"created": documents.now()}
    seconds = round(time.monotonic() - started, 1)
    return msgspec.convert(fields | known | {"versions": versions, "seconds": seconds}, Trial)


def _silence(ending: Ending, patience: float) -> str:
    if ending.status is None:
        return f"it hung, and was stopped after {patience:g} s"
    if ending.crashed or ending.signal_name:
        return f"it {'crashed' if ending.crashed else 'was killed'} ({ending.fault_name})"
    return f"it ended with status {ending.status}: {ending.last_line}".rstrip(": ")
