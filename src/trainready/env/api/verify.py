"""Runs the smoke fine-tune in one of our environments, or in an external one."""

from __future__ import annotations

from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from trainready.core.errors import BadInput, Command, Hint, InternalError, TrainreadyError
from trainready.core.findings import errors_in
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env import first_use
from trainready.env.api import pending
from trainready.env.api.choices import require_plan
from trainready.env.api.interpreters import find_interpreter
from trainready.env.api.machines import THIS_MACHINE
from trainready.env.store import state
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Generation
from trainready.env.verify.smoke import VerifyOptions
from trainready.env.verify.verification import verify_external, verify_generation
from trainready.hardware.machine import Backend
from trainready.hardware.manifests import load_manifests
from trainready.resolve.plan import Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve


class VerifyRequest(Struct, frozen=True):
    options: VerifyOptions = field(default_factory=VerifyOptions)
    python: Path | None = None  # of an external environment
    backend: Backend | None = None  # the device to expect there


def verify(home: Home, request: VerifyRequest, reporter: Reporter) -> Evidence:
    """Verifies the environment. One of ours that was waiting for this becomes active if it passes."""
    if request.python:
        return _verify_external(home, request.python, request, reporter)
    if request.backend:
        hint = Command("install", "--backend", request.backend)
        raise BadInput("`--backend` needs `--python`", hint=hint)
    evidence = _verify_pending(home, request.options, reporter)
    return evidence or _verify_installed(home, request.options, reporter)


def _local_plan(home: Home, request: Request) -> Plan:
    manifests = load_manifests(home.manifests)
    return resolve(THIS_MACHINE.load(manifests), request, manifests)


def _verify_external(home: Home, python: Path, request: VerifyRequest, reporter: Reporter) -> Evidence:
    interpreter = find_interpreter(python)
    plan = _local_plan(home, Request(backend=request.backend))
    require_plan(plan)
    argv = ["--python", str(python)]
    if request.backend:
        argv += ["--backend", request.backend]
    return verify_external(interpreter, plan, reporter, replace(request.options, arguments=tuple(argv)))


def _verify_pending(home: Home, options: VerifyOptions, reporter: Reporter) -> Evidence | None:
    """Verifies the environment that was built for this compute node. Returns None if there is none."""
    try:
        evidence = first_use.verify_pending(home, reporter, options)
    except first_use.Unsuited as error:
        pending.fall_back_to_active(home, error, reporter)
        return None
    if evidence and evidence.passed:
        for finding in pending.activate_pending(home, reporter):  # the profiles' environments
            reporter.warn(f"{finding.message}; {finding.fix}")
    return evidence


def _waiting_here(home: Home) -> Generation | None:
    """Returns the generation that an install on this machine left unverified."""
    waiting = state.waiting_generation(home)
    if waiting is None or waiting.node_file.exists():
        return None
    # One with no evidence belongs to an install that was cancelled, or is still running.
    if not waiting.evidence() and state.recovered_state(home).active is not None:
        return None
    return waiting


def _verify_installed(home: Home, options: VerifyOptions, reporter: Reporter) -> Evidence:
    waiting = _waiting_here(home)
    if waiting is None:
        active = state.active_generation(home)
        pending.require_suitable_machine(home)
        return verify_generation(active, reporter, options)
    reporter.say(f"Environment {waiting.number} is waiting for verification")
    evidence = verify_generation(waiting, reporter, options)
    if evidence.passed and waiting.is_verified():
        with state.exclusive(home):
            state.activate(home, waiting)
        reporter.say(f"Environment {waiting.number} is now active")
    return evidence


def explain_failure(home: Home, request: VerifyRequest, evidence: Evidence) -> TrainreadyError:
    """Returns the error to show for a verification that failed."""
    message = f"the smoke fine-tune failed: {evidence.cause}"
    # An external environment may have versions that we do not support, so its crash need not be our bug.
    if evidence.blame == "internal" and not request.python:
        return InternalError(message, details=f"The traceback is in {home.log}.")
    if evidence.device != "cpu" and evidence.blame == "machine":
        faults = errors_in(_local_plan(home, Request(backend=evidence.device)).findings)
        if faults:
            return TrainreadyError(message, details=faults[0].message, hint=faults[0].remedy)
    hint: Hint
    if request.python and evidence.hint:
        doctor = Command("doctor", "--python", str(request.python))
        hint = (evidence.hint, "; to examine that environment, run ", doctor)
        return TrainreadyError(message, hint=hint)
    if request.python:
        return TrainreadyError(message, hint=(Command("install"), " builds one that suits this machine"))
    hint = evidence.hint or Command("doctor", "--deep", "--fix")
    error = TrainreadyError(message, details=f"The runtime's output is in {home.log}.", hint=hint)
    if home.name and evidence.hint:  # the runtime wrote this hint, and does not know the name
        error.add_details(f"Commands for this environment take `--name {home.name}`.")
    return error
