"""Runs a profile's check in an environment, and turns the outcome into a record."""

from __future__ import annotations

import platform
import time
from typing import Any

import msgspec

from trainready.core import documents
from trainready.core.process import Exit
from trainready.core.reporter import Reporter
from trainready.env.runtime_client import ProfileJob, run_job
from trainready.env.store.evidence import ProfileCheck
from trainready.env.verify.smoke import VerifyTarget

TIMEOUT_SECONDS = 900  # inference engines compile kernels at their first start
CHECKS_MODULE = "trainready_runtime.profiles"
ARITHMETIC = "trainready_runtime.profiles.judging:arithmetic"


def check_profile(
    target: VerifyTarget,
    name: str,
    check: str,
    versions: dict[str, str],
    reporter: Reporter,
    timeout: float | None,
) -> ProfileCheck:
    """Runs the function that `check` names. The target's command must start `CHECKS_MODULE`."""
    started = time.monotonic()
    timeout = timeout or TIMEOUT_SECONDS
    fields: dict[str, Any] = {}

    def on_event(event: Any) -> None:
        fields.update(event["facts"] if event["event"] == "facts" else event)

    env = {variable: value for variable, value in target.env.items() if variable != "TRITON_INTERPRET"}
    job = ProfileJob(check=check, device=target.device, archs=list(target.archs))
    with reporter.working(f"Checking {name}"):
        ended = run_job(target.command, env, job, on_event, timeout)
    reporter.log(ended.output)
    if "passed" not in fields:
        blame = "machine" if ended.timed_out or ended.killed else "build"
        fields |= {"passed": False, "blame": blame, "cause": _cause(ended, timeout)}
    fields |= {
        "name": name,
        "device": target.device,
        "os": target.os,
        "host_arch": platform.machine(),
        "versions": versions,
        "created": documents.now(),
        "seconds": round(time.monotonic() - started, 1),
    }
    return msgspec.convert(fields, ProfileCheck)


def _cause(ended: Exit, timeout: float) -> str:
    """Explains a check that ended without reporting a result."""
    if ended.timed_out:
        return f"it hung, and was stopped after {timeout:g} s"
    return f"it {ended.explain()}"
