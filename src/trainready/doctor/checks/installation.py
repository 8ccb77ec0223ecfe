"""Checks the home's own files, the interpreter, and the result of the last verification."""

from __future__ import annotations

from collections.abc import Iterator

from trainready.core.errors import REPORT_IT, Command
from trainready.core.findings import Finding
from trainready.core.text import listed
from trainready.doctor.diagnosis import Case, Diagnosis, Repair
from trainready.env.store.evidence import Evidence


def home(case: Case) -> Iterator[Diagnosis]:
    stored = case.seen.stored
    if stored is None:
        return
    if stored.number is None:
        message = stored.state_fault or f"no environment is installed in {case.seen.path}"
        yield Diagnosis(
            Finding("not-installed", "error", message, "install one", Command("install")), "replan"
        )
        return
    if stored.state_fault:
        repair: Repair = "point" if stored.is_active else "verify"  # only a verified one is activated
        advice = f"point to environment {stored.number}"
        yield case.repairable("state-damaged", "error", stored.state_fault, advice, repair)
    elif stored.broken_links:
        message = f"{listed(stored.broken_links)}, which editors use, does not lead to the active environment"
        yield case.repairable("link-broken", "warning", message, "recreate the link", "point")
    if stored.record_fault:
        yield case.repairable(
            "record-damaged", "error", stored.record_fault, "plan and install again", "replan"
        )
    elif stored.lost_files:
        message = f"the environment has lost {listed(stored.lost_files)}"
        yield case.repairable("record-damaged", "error", message, "rebuild it from its lock", "restore")


def python(case: Case) -> Iterator[Diagnosis]:
    interpreter, record = case.seen.interpreter, case.seen.stored and case.seen.stored.record
    fault, code = case.seen.python_fault, "python-missing"
    if interpreter and record and not interpreter.version.startswith(f"{record.python}."):
        fault = f"it was made for Python {record.python}, and its Python is now {interpreter.version}"
    elif interpreter and interpreter.version in case.manifests.base.bad_pythons:
        fault, code = f"torch cannot be imported on Python {interpreter.version}", "python-bad"
    if fault and case.is_ours:
        yield case.repairable(
            code, "error", fault, "rebuild it from its lock, on a Python that works", "restore"
        )
    elif fault:
        advice = "put that Python back, recreate the environment, or use one of trainready's"
        yield Diagnosis(Finding(code, "error", fault, advice, Command("install")))


def verification(case: Case) -> Iterator[Diagnosis]:
    stored, evidence = case.seen.stored, case.seen.evidence
    if evidence and evidence.passed:
        for finding in evidence.findings():
            yield Diagnosis(finding, "verify" if stored and finding.code == "check-failed" else None)
        if stored and stored.lacks_specimen and not evidence.failed_checks:
            message = "the smoke test's GGUF model is missing, so llama.cpp cannot be verified"
            advice = "`chat`, `serve` and the check of `export` need it; write it again"
            yield case.repairable("specimen-missing", "error", message, advice, "verify")
    elif evidence:
        yield _failed_verification(case, evidence)
    if stored and (not evidence or (evidence.passed and not stored.is_active)):
        lack = "is not active yet" if evidence else "has not passed verification"
        message = f"environment {stored.number} {lack}"
        yield Diagnosis(Finding("unverified", "error", message, "verify it", Command("verify")), "verify")


def _failed_verification(case: Case, evidence: Evidence) -> Diagnosis:
    code, message = "verification-failed", f"the smoke fine-tune failed: {evidence.cause}"
    if case.is_ours and evidence.blame == "build":
        return case.repairable(code, "error", message, "rebuild it from its lock", "restore")
    if evidence.blame == "internal":
        message, advice = f"internal error: {message}", f"{REPORT_IT}. After an update"
    else:
        advice = f"{evidence.hint or 'fix that'}; then"
    # The stored command does not name the environment.
    repeat = Command("verify") if case.is_ours and case.plan.request.name else evidence.command
    return Diagnosis(Finding(code, "error", message, advice, repeat), "verify")
