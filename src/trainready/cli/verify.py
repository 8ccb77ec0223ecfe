"""`verify`: the smoke fine-tune, on our environment or on anybody's."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace

from msgspec.structs import replace

from trainready.cli import node, planning
from trainready.cli.render import output, plans
from trainready.cli.render.progress import ConsoleReporter
from trainready.core.errors import BadInput, InternalError, TrainreadyError
from trainready.core.findings import errors_in
from trainready.core.home import Home
from trainready.env.store import state
from trainready.env.store.evidence import Evidence
from trainready.env.verify.smoke import Options
from trainready.env.verify.verification import verify_foreign, verify_generation
from trainready.hardware.manifests import load_manifests
from trainready.resolve.plan import Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve


def verify(arguments: Namespace) -> int:
    home = Home.locate(arguments.environment)
    if arguments.model is not None and not arguments.model.strip():
        raise BadInput("`--model` is empty", hint="give a Hub name or a folder, or leave the option out")
    evidence = gather_evidence(arguments, home, Options(arguments.model, arguments.timeout))
    if arguments.json:
        output.show_json(evidence)
    else:
        plans.show_evidence(evidence)
    if evidence.passed:
        return 0 if evidence.fully_passed else 1
    output.say(stream=sys.stderr)
    output.show_error(failure(evidence, arguments, home))
    return BadInput.exit_status if evidence.blame == "input" else 1


def gather_evidence(arguments: Namespace, home: Home, options: Options) -> Evidence:
    if arguments.backend and not arguments.python:
        raise BadInput(
            "`--backend` goes with `--python`", hint=f"trainready install --backend {arguments.backend}"
        )
    return _foreign(arguments, home, options) if arguments.python else _ours(home, options)


def _plan(arguments: Namespace, home: Home, request: Request) -> Plan:
    manifests = load_manifests(home.manifests)
    return resolve(planning.machine_of(arguments, manifests), request, manifests)


def _foreign(arguments: Namespace, home: Home, options: Options) -> Evidence:
    python = planning.interpreter_at(arguments.python)
    plan = _plan(arguments, home, Request(backend=arguments.backend))
    planning.require_plan(plan)
    repeat = (
        "--python",
        str(arguments.python),
        *(("--backend", arguments.backend) if arguments.backend else ()),
    )
    return verify_foreign(python, plan, ConsoleReporter(), replace(options, arguments=repeat))


def _ours(home: Home, options: Options) -> Evidence:
    if evidence := node.verify_pending(home, options):
        if evidence.passed:
            node.activate_pending(home)  # those of the profiles
        return evidence
    waiting = state.waiting_generation(home)
    if waiting and waiting.node_file.exists():  # it is for another machine
        waiting = None
    # One with no evidence belongs to an install that was cancelled, or is still at work.
    if waiting and not waiting.evidence() and state.recovered_state(home).active is not None:
        waiting = None
    generation = waiting or state.active_generation(home)
    reporter = ConsoleReporter(home.log)
    if waiting:
        reporter.say(f"Environment {waiting.number} is waiting for verification")
    else:
        node.require_suitable(home)
    evidence = verify_generation(generation, reporter, options)
    if waiting and evidence.passed and waiting.is_verified():
        with state.exclusive(home):
            state.activate(home, waiting)
        reporter.say(f"Environment {waiting.number} is now active")
    return evidence


def failure(evidence: Evidence, arguments: Namespace, home: Home) -> TrainreadyError:
    message = f"the smoke fine-tune failed: {evidence.cause}"
    # Somebody else's environment may hold versions that we do not support.
    if evidence.blame == "internal" and not arguments.python:
        return InternalError(message, details=f"The traceback is in {home.log}.")
    if evidence.device != "cpu" and evidence.blame == "machine":
        for finding in errors_in(_plan(arguments, home, Request(backend=evidence.device)).findings):
            return TrainreadyError(message, details=finding.message, hint=finding.fix)
    if arguments.python:
        doctor = f"trainready doctor --python {shlex.quote(str(arguments.python))}"
        evidence = replace(evidence, hint=evidence.hint.replace("trainready doctor", doctor))
        return TrainreadyError(
            message, hint=evidence.hint or "`trainready install` builds one that suits this machine"
        )
    hint = evidence.hint or "trainready doctor --deep --fix"
    return TrainreadyError(message, details=f"The runtime's output is in {home.log}.", hint=hint)
