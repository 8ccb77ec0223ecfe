"""Examines the machine and an environment, and repairs what can be repaired. Nothing here prints."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainready.core import documents
from trainready.core.consent import Confirm, Question
from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.core.findings import Finding
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.doctor import observe, report
from trainready.doctor.checks import diagnose
from trainready.doctor.diagnosis import REBUILDS, Case, Diagnosis, packages_to
from trainready.doctor.observation import Observation
from trainready.env.api.interpreters import find_interpreter
from trainready.env.api.machines import node_machine
from trainready.env.build.compute_node import absent_node
from trainready.env.inspect import contents
from trainready.env.store import state
from trainready.env.verify.smoke import VerifyOptions
from trainready.env.verify.verification import Verifier, verify_external, verify_generation
from trainready.hardware.detect import detect
from trainready.hardware.machine import Machine
from trainready.hardware.manifests import Manifests, load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.hardware.snapshot import Snapshot, read_snapshot
from trainready.resolve.plan import Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import placed_around, resolve


class DoctorRequest(Struct, frozen=True, kw_only=True):
    deep: bool = False
    python: Path | None = None  # of an external environment
    snapshot: Path | None = None  # a machine's snapshot or a bug report, to replay
    will_repair: bool = False


class Target(Struct, frozen=True):
    """The machine and the environment to examine."""

    home: Home
    manifests: Manifests
    snapshot: Snapshot
    machine: Machine
    python: Path | None  # of an external environment
    replayed: Path | None  # the bug report that stands in for the environment


class Examination(Struct, frozen=True):
    target: Target
    case: Case
    diagnoses: list[Diagnosis]
    repaired: list[Finding] = []

    @property
    def findings(self) -> list[Finding]:
        return [diagnosis.finding for diagnosis in self.diagnoses]

    @property
    def repairable(self) -> list[Finding]:
        return [diagnosis.finding for diagnosis in self.diagnoses if diagnosis.repair]

    def document(self) -> dict[str, object]:
        return {
            "environment": self.case.seen.path or None,
            "findings": [
                each.finding.document() | {"repairable": bool(each.repair)} for each in self.diagnoses
            ],
            "repaired": [finding.document() for finding in self.repaired],
        }


def examine(
    home: Home, request: DoctorRequest, reporter: Reporter, *, verifier: Verifier = verify_generation
) -> Examination:
    """Runs the checks. A deep examination also hashes files, tries imports and runs the smoke fine-tune."""
    return _examine(_find_target(home, request, reporter), reporter, verifier, deep=request.deep)


def repair(
    examination: Examination, reporter: Reporter, confirm: Confirm, *, verifier: Verifier = verify_generation
) -> Examination:
    """Repairs what the examination found, and returns a new examination that lists what was repaired."""
    # Imported late: these bring in the network code, which an examination does not need.
    from trainready.doctor import repair as repair_ours
    from trainready.doctor import repair_external
    from trainready.env.build.context import InstallContext

    target, case, diagnoses = examination.target, examination.case, examination.diagnoses
    steps = (repair_external if target.python else repair_ours).steps(case, diagnoses)
    reporter.say("\n".join(["\nThe repair will:", *(f"  - {step}" for step in steps)]))
    confirm(Question("Go ahead?", destructive=bool(target.python or packages_to("drop", diagnoses))))
    with state.exclusive(target.home):
        reporter.log_file = target.home.log  # the home exists now
        reporter.log(f"--- {documents.now()} doctor --fix")
        context = InstallContext(target.home, target.machine, reporter, verifier=verifier)
        if target.python:
            repair_external.repair(context, target.python, case, diagnoses)
        else:
            repair_ours.repair(context, case, diagnoses)
    after = _examine(target, reporter, verifier, deep=bool(target.python))
    remaining = {finding.message for finding in after.findings}
    return replace(after, repaired=[each for each in examination.repairable if each.message not in remaining])


def _find_target(home: Home, request: DoctorRequest, reporter: Reporter) -> Target:
    if home.name and not home.environments.exists():
        state.active_generation(home)  # raises, and says that there is no such environment
    manifests = load_manifests(home.manifests)
    snapshot = read_snapshot(request.snapshot) if request.snapshot else take_snapshot()
    machine = detect(snapshot, manifests)
    python = _external_python(home, request.python) if request.python else None
    replayed = None if python else request.snapshot
    node = None if python or replayed else absent_node(home, machine)
    if node:
        if request.will_repair or request.deep:
            raise BadInput(
                f"the environment is for {node.title}, and cannot be tested on this machine",
                hint=("run this on such a node; here, ", Command("install", "--force"), " rebuilds it"),
            )
        reporter.say(f"Examining the environment for {node.title}, which it was built for")
        machine = node_machine(node, machine, manifests)
    return Target(home, manifests, snapshot, machine, python, replayed)


def _external_python(home: Home, path: Path) -> Path | None:
    """Returns the interpreter at `path`, or None if it is ours, which is never repaired in place."""
    python = find_interpreter(path, may_be_missing=True)
    ours = observe.examined_generation(home)
    if ours and python.parent.resolve() == ours.python.parent.resolve():
        return None
    return python


def _examine(target: Target, reporter: Reporter, verifier: Verifier, *, deep: bool) -> Examination:
    seen = _observe(target, reporter, deep=deep)
    case = Case(seen or Observation(path=""), _current_plan(target, seen), target.manifests)
    if seen is None:  # a snapshot of a machine alone
        return Examination(target, case, [Diagnosis(finding) for finding in case.plan.findings])
    diagnoses = diagnose(case)
    if deep and not target.replayed and not any(map(_rules_out_smoke_test, diagnoses)):
        case = replace(case, seen=_with_smoke_test(target, case, reporter, verifier))
        diagnoses = diagnose(case)
    name = target.home.name
    named = [replace(each, finding=each.finding.for_environment(name)) for each in diagnoses]
    return Examination(target, case, named)


def _observe(target: Target, reporter: Reporter, *, deep: bool) -> Observation | None:
    if target.replayed:
        return report.observation_in(target.replayed)
    if deep:
        reporter.say("Hashing the files and trying the imports")
    if target.python:
        return observe.observe_external(target.python, target.machine, target.manifests, deep=deep)
    return observe.observe_ours(target.home, target.machine, target.manifests, deep=deep)


def _current_plan(target: Target, seen: Observation | None) -> Plan:
    """Returns what the stored request would install today."""
    record = seen.stored.record if seen and seen.stored else None
    request = record.request if record else Request(name=target.home.name)
    try:
        plan = resolve(target.machine, request, target.manifests)
    except BadInput:  # the request names a GPU or a profile that no longer exists
        plan = resolve(target.machine, replace(request, gpus=(), extras=()), target.manifests)
    if plan.profiles and record:
        return placed_around(plan, record.candidate, target.manifests)
    return plan


def _rules_out_smoke_test(diagnosis: Diagnosis) -> bool:
    finding = diagnosis.finding
    is_broken = finding.severity == "error" and diagnosis.repair in REBUILDS
    return is_broken and finding.code != "verification-failed"  # that cause may have been fixed since


def _with_smoke_test(target: Target, case: Case, reporter: Reporter, verifier: Verifier) -> Observation:
    seen = case.seen
    generation = None if target.python else observe.examined_generation(target.home)
    if generation:
        return replace(seen, evidence=verifier(generation, reporter))
    if target.python and case.plan.candidates and {"transformers", "peft"} <= seen.versions.keys():
        options = VerifyOptions(arguments=("--python", seen.path))
        return replace(seen, evidence=verify_external(target.python, case.plan, reporter, options))
    reporter.say("No smoke fine-tune was run: it needs transformers and PEFT")
    return seen


def confirm_report_path(path: Path, confirm: Confirm) -> None:
    """Asks before a bug report would overwrite anything but an earlier report."""
    if not os.path.lexists(path) or not path.is_file() or path.stat().st_size == 0:
        return
    with suppress(TrainreadyError):
        document = documents.read(path, dict[str, object], BadInput, "")
        if {"trainready", "findings", "log"} <= document.keys():
            return
    confirm(Question(f"{path} is not a trainready report. Overwrite it?"))


def write_report(path: Path, examination: Examination) -> None:
    """Writes an anonymous bug report, with the log of the last two operations."""
    target = examination.target
    log = "" if target.replayed else contents.text_of(target.home.log)
    recent_log = "\n--- ".join(log.split("\n--- ")[-2:])
    try:
        report.write_report(path, target.snapshot, examination.case, examination.findings, recent_log)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it names no file")
        raise BadInput(f"cannot write {path}: {reason}", hint="name another file") from None
