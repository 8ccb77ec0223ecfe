"""`doctor`: collects, prints, and with consent repairs."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainready.cli import node, planning
from trainready.cli.render import output
from trainready.cli.render.progress import ConsoleReporter
from trainready.cli.render.prompts import ask, require_consent
from trainready.core import documents
from trainready.core.errors import BadInput, TrainreadyError
from trainready.core.findings import Finding, errors_in
from trainready.core.home import Home
from trainready.core.text import command_line, listed
from trainready.doctor import observe
from trainready.doctor.checks import diagnose
from trainready.doctor.diagnosis import REBUILDS, Case, Diagnosis
from trainready.doctor.observation import Observation
from trainready.env.build.compute_node import absent_node
from trainready.env.inspect import contents
from trainready.env.store import state
from trainready.hardware.detect import detect
from trainready.hardware.manifests import load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.hardware.snapshot import read_snapshot
from trainready.resolve.request import Request
from trainready.resolve.resolver import placed_around, resolve


def _dooms_a_smoke_test(diagnosis: Diagnosis) -> bool:
    finding = diagnosis.finding
    is_broken = finding.severity == "error" and diagnosis.repair in REBUILDS
    return is_broken and finding.code != "verification-failed"  # an earlier failure may be mended by now


def _naming(finding: Finding) -> Finding:
    return replace(finding, command=finding.command and output.Naming.applied(str(finding.command)))


class Examination:
    def __init__(self, arguments: Namespace) -> None:
        self.home = Home.locate(arguments.environment)
        if self.home.name and not self.home.environments.exists():
            state.active_generation(self.home)  # says that there is none
        self.manifests = load_manifests(self.home.manifests)
        self.snapshot = read_snapshot(arguments.machine) if arguments.machine else take_snapshot()
        self.machine = detect(self.snapshot, self.manifests)
        self.python = (
            planning.interpreter_at(arguments.python, may_be_gone=True) if arguments.python else None
        )
        active = observe.examined_generation(self.home) if self.python else None
        if self.python and active and self.python.parent.resolve() == active.python.parent.resolve():
            self.python = None  # it is ours, and so is never repaired in place
        self.replayed: Path | None = None if self.python else arguments.machine
        self.reporter = ConsoleReporter(self.home.log if self.home.marker.exists() else None)
        if not (self.python or self.replayed) and (target := absent_node(self.home, self.machine)):
            if arguments.fix or arguments.deep:
                raise BadInput(
                    f"the environment is for {target.title}, and cannot be tested on this machine",
                    hint="run this on such a node; here, `trainready install --force` builds it anew",
                )
            self.reporter.say(f"Examining the environment for {target.title}, which it was built for")
            self.machine = node.machine_of(target, self.machine, self.manifests)

    def case(self, *, deep: bool) -> tuple[Case, list[Diagnosis]]:
        seen = self._observe(deep)
        request = (
            seen.stored.record.request
            if seen and seen.stored and seen.stored.record
            else Request(name=self.home.name)
        )
        try:
            plan = resolve(self.machine, request, self.manifests)
        except BadInput:  # a GPU that was once named is gone
            plan = resolve(self.machine, replace(request, gpus=(), extras=()), self.manifests)
        if plan.profiles and seen and seen.stored and seen.stored.record:
            plan = placed_around(plan, seen.stored.record.candidate, self.manifests)
        case = Case(seen or Observation(path=""), plan, self.manifests)
        if seen is None:
            return case, [Diagnosis(finding) for finding in plan.findings]
        diagnoses = diagnose(case)
        if deep and not self.replayed and not any(map(_dooms_a_smoke_test, diagnoses)):
            case = replace(case, seen=self._with_smoke_test(case))
            diagnoses = diagnose(case)
        return case, [replace(each, finding=_naming(each.finding)) for each in diagnoses]

    def _observe(self, deep: bool) -> Observation | None:
        if self.replayed:
            from trainready.doctor.report import observation_in

            return observation_in(self.replayed)
        if deep:
            self.reporter.say("Hashing the files and trying the imports")
        if self.python:
            return observe.observe_foreign(self.python, self.machine, self.manifests, deep=deep)
        return observe.observe_ours(self.home, self.machine, self.manifests, deep=deep)

    def _with_smoke_test(self, case: Case) -> Observation:
        from trainready.env.verify.smoke import Options
        from trainready.env.verify.verification import verify_foreign, verify_generation

        seen = case.seen
        if generation := not self.python and observe.examined_generation(self.home):
            return replace(seen, evidence=verify_generation(generation, self.reporter))
        if self.python and case.plan.candidates and {"transformers", "peft"} <= seen.versions.keys():
            options = Options(arguments=("--python", seen.path))
            return replace(seen, evidence=verify_foreign(self.python, case.plan, self.reporter, options))
        self.reporter.say("No smoke fine-tune was run: it needs transformers and PEFT")
        return seen


def doctor(arguments: Namespace) -> int:
    if arguments.machine and arguments.fix:
        raise BadInput(
            "`--fix` repairs this machine, and `--machine` replays another", hint="leave one of them out"
        )
    if arguments.report and _holds_something_else(arguments.report):
        question = f"{arguments.report} is not a report of trainready's. Overwrite it?"
        require_consent(question, yes=arguments.yes, command=command_line(arguments.words))
    examination = Examination(arguments)
    case, diagnoses = examination.case(deep=arguments.deep)
    if arguments.report:
        _report(arguments.report, examination, case, diagnoses)
    repaired = []
    if arguments.fix and any(each.repair for each in diagnoses):
        output.show_findings((each.finding for each in diagnoses if each.repair), sys.stderr)
        _fix(examination, case, diagnoses, yes=arguments.yes)
        before = [each.finding for each in diagnoses if each.repair]
        case, diagnoses = examination.case(deep=bool(examination.python))
        repaired = [
            finding
            for finding in before
            if all(finding.message != each.finding.message for each in diagnoses)
        ]
    findings = [each.finding for each in diagnoses]
    if arguments.json:
        output.show_json(
            {
                "environment": case.seen.path or None,
                "findings": [
                    each.finding.document() | {"repairable": bool(each.repair)} for each in diagnoses
                ],
                "repaired": [finding.document() for finding in repaired],
            }
        )
    else:
        _show(case, diagnoses, len(repaired))
    return 1 if errors_in(findings) else 0


def _show(case: Case, diagnoses: list[Diagnosis], repaired: int) -> None:
    seen, findings = case.seen, [each.finding for each in diagnoses]
    build = seen.builds.get("torch")
    if seen.packages:
        python = f", Python {seen.interpreter.version}" if seen.interpreter else ""
        torch = build.version if build else seen.versions.get("torch", "absent")
        output.say(f"{seen.path}: torch {torch}{python}, {len(seen.packages)} packages")
    output.show_findings(findings)
    counts = Counter(finding.severity for finding in findings if finding.severity != "info")
    if counts:
        verdict = f"Found {listed(f'{n} {kind}s' if n > 1 else f'1 {kind}' for kind, n in counts.items())}"
    elif build and all(finding.code != "torch-unknown" for finding in findings):
        verdict = "Nothing is wrong: its torch suits this machine"
    else:
        verdict = "Nothing is wrong"
    output.say(f"\nRepaired {repaired}. {verdict}." if repaired else f"\n{verdict}.")


def _fix(examination: Examination, case: Case, diagnoses: list[Diagnosis], *, yes: bool) -> None:
    from trainready.doctor import repair, repair_external
    from trainready.env.build.context import InstallContext

    home, python = examination.home, examination.python
    output.say("\nThe repair will:", sys.stderr)
    for step in (repair_external if python else repair).steps(case, diagnoses):
        output.say(f"  - {step}", sys.stderr)
    # Like an install, a repair of ours goes ahead with no terminal, unless it takes something away.
    if python or repair.named(diagnoses, "drop"):
        require_consent("Go ahead?", yes=yes, command=f"{case.command}{' --deep' * case.seen.is_deep} --fix")
    elif not yes and ask("Go ahead?", default=True) is False:
        raise TrainreadyError("nothing was changed", hint=f"`{case.command} --fix` asks again")
    with state.exclusive(home):
        examination.reporter.log_file = home.log
        examination.reporter.log(f"--- {documents.now()} doctor --fix")
        context = InstallContext(home, examination.machine, examination.reporter)
        if python:
            repair_external.repair(context, python, case, diagnoses)
        else:
            repair.repair(context, case, diagnoses)


def _holds_something_else(path: Path) -> bool:
    """Whether a report at that path would replace anything but an earlier report."""
    if not os.path.lexists(path) or not path.is_file() or path.stat().st_size == 0:
        return False
    with suppress(TrainreadyError):
        document = documents.read(path, dict[str, object], BadInput, "")
        return not {"trainready", "findings", "log"} <= document.keys()
    return True


def _report(path: Path, examination: Examination, case: Case, diagnoses: list[Diagnosis]) -> None:
    from trainready.doctor.report import write_report

    log = "" if examination.replayed else contents.text_of(examination.home.log)
    last_runs = "\n--- ".join(log.split("\n--- ")[-2:])
    try:
        write_report(path, examination.snapshot, case, [each.finding for each in diagnoses], last_runs)
    except (OSError, ValueError) as error:
        raise BadInput(
            f"cannot write {path}: {getattr(error, 'strerror', 'it names no file')}", hint="name another file"
        ) from None
    output.say(
        f"Wrote {path}, without names, tokens or serial numbers. Read it before you share it.", sys.stderr
    )
