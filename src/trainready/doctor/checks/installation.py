"""The home's own files, the interpreter, and whether the environment was ever proven."""

from __future__ import annotations

from collections.abc import Iterator

from trainready.core.errors import REPORT_IT, Command
from trainready.core.findings import Finding
from trainready.core.text import listed
from trainready.doctor.diagnosis import Case, Diagnosis, Repair


def home(case: Case) -> Iterator[Diagnosis]:
    if (stored := case.seen.stored) is None:
        return
    if stored.number is None:
        message = stored.state_fault or f"no environment is installed in {case.seen.path}"
        yield Diagnosis(
            Finding("not-installed", "error", message, "install one", Command("install")), "replan"
        )
        return
    if stored.state_fault:
        repair: Repair = "point" if stored.is_active else "verify"  # nothing unproven is made active
        advice = f"point to environment {stored.number}"
        yield case.mendable("state-damaged", "error", stored.state_fault, advice, repair)
    elif stored.broken_links:
        message = f"{listed(stored.broken_links)}, which editors use, does not lead to the active environment"
        yield case.mendable("link-broken", "warning", message, "make the link anew", "point")
    if stored.record_fault:
        yield case.mendable("record-damaged", "error", stored.record_fault, "plan and install anew", "replan")
    elif stored.lost_files:
        message = f"the environment has lost {listed(stored.lost_files)}"
        yield case.mendable("record-damaged", "error", message, "rebuild it from its lock", "restore")


def python(case: Case) -> Iterator[Diagnosis]:
    interpreter, record = case.seen.interpreter, case.seen.stored and case.seen.stored.record
    fault, code = case.seen.python_fault, "python-missing"
    if interpreter and record and not interpreter.version.startswith(f"{record.python}."):
        fault = f"it was made for Python {record.python}, and its Python is now {interpreter.version}"
    elif interpreter and interpreter.version in case.manifests.base.bad_pythons:
        fault, code = f"torch cannot be imported on Python {interpreter.version}", "python-bad"
    if fault and case.is_ours:
        yield case.mendable(
            code, "error", fault, "rebuild it from its lock, on a Python that works", "restore"
        )
    elif fault:
        advice = "put that Python back, make the environment anew, or have one of trainready's"
        yield Diagnosis(Finding(code, "error", fault, advice, Command("install")))


def proof(case: Case) -> Iterator[Diagnosis]:
    stored, evidence = case.seen.stored, case.seen.evidence
    if evidence and evidence.passed:
        for finding in evidence.findings():
            yield Diagnosis(finding, "verify" if stored and finding.code == "check-failed" else None)
        if stored and stored.lacks_specimen and not evidence.failed_checks:
            message = "the smoke test's GGUF model is missing, so llama.cpp cannot be verified"
            advice = "`chat`, `serve` and the check of `export` need it; write it again"
            yield case.mendable("specimen-missing", "error", message, advice, "verify")
    elif evidence:
        message = f"the smoke fine-tune failed: {evidence.cause}"
        # The stored command does not name the environment.
        repeat = Command("verify") if stored and case.plan.request.name else evidence.command
        if stored and evidence.blame == "build":
            yield case.mendable(
                "verification-failed", "error", message, "rebuild it from its lock", "restore"
            )
        elif evidence.blame == "internal":
            message = f"internal error: {message}"
            advice = f"{REPORT_IT}. After an update"
            yield Diagnosis(Finding("verification-failed", "error", message, advice, repeat), "verify")
        else:
            advice = f"{evidence.hint or 'mend that cause'}; then"
            yield Diagnosis(Finding("verification-failed", "error", message, advice, repeat), "verify")
    if stored and (not evidence or (evidence.passed and not stored.is_active)):
        lack = "is not active yet" if evidence else "has not passed verification"
        message = f"environment {stored.number} {lack}"
        yield Diagnosis(Finding("unverified", "error", message, "prove it", Command("verify")), "verify")
