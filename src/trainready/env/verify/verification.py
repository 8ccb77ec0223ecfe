"""Verifies one of trainready's generations, or an external environment."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import REPORT_IT, BuildFault, Command, Hint, InternalError, TrainreadyError
from trainready.core.findings import Finding, errors_in
from trainready.core.reporter import Reporter
from trainready.env import runtime_wheel, variables
from trainready.env.inspect import contents
from trainready.env.store.evidence import Check, Evidence, ProfileCheck
from trainready.env.store.gc import delete_generation
from trainready.env.store.generation import Generation
from trainready.env.store.mounts import require_exec
from trainready.env.verify.profile_check import ARITHMETIC, CHECKS_MODULE, check_profile
from trainready.env.verify.smoke import VerifyOptions, VerifyTarget, smoke_test
from trainready.resolve.plan import Plan
from trainready_runtime.core.protocol import PYTHON_FLAGS, Feature

Verifier = Callable[[Generation, Reporter], Evidence]
"""Verifies a generation and stores the evidence in it, as `verify_generation` does."""


class FailedSmokeTest(BuildFault):
    """The build installed, but failed verification by its own fault."""


def require_verified(
    generation: Generation, verifier: Verifier, reporter: Reporter, machine_findings: Sequence[Finding]
) -> Evidence:
    """Verifies a new generation, and raises if it fails.

    One that fails because of the machine is kept for a later `verify`. Any other is deleted.
    """
    evidence = verifier(generation, reporter)
    if evidence.passed:
        return evidence
    faults = errors_in(machine_findings)
    test = "check of torch" if generation.record().candidate.bare else "smoke fine-tune"
    if evidence.blame == "build" and not faults:
        delete_generation(generation)
        hint = evidence.hint or f"the log has the whole output: {reporter.log_file}"
        raise FailedSmokeTest(f"it failed its {test}: {evidence.cause}", hint=hint)
    if evidence.blame == "internal" and not faults:
        delete_generation(generation)
        raise InternalError(
            f"the {test} failed: {evidence.cause}",
            details=f"No other build would help. The traceback is in {reporter.log_file}.",
        )
    details = "No other build would help, so it is kept, unverified."
    cause = evidence.cause
    fix: Hint = evidence.hint
    if faults:
        cause, fix = faults[0].message, faults[0].remedy
        details = f"{evidence.cause}\n{details}"
    raise TrainreadyError(
        f"environment {generation.number} is installed, and failed its {test}: {cause}",
        details=details,
        hint=(fix, "; then run ", Command("verify")) if fix else ("run ", Command("verify")),
    )


def verify_generation(
    generation: Generation, reporter: Reporter, options: VerifyOptions | None = None
) -> Evidence:
    """Verifies a generation and its profiles, and stores the evidence in it.

    A failure that says nothing against the environment goes to `last-failure.json` instead.
    """
    options = options or VerifyOptions()
    evidence = _run_checks(generation, reporter, options)
    last_failure = generation.folder / "last-failure.json"
    if (options.model or options.bench) and _contradicts(evidence, generation.evidence()):
        # Only a plain run on the built-in model can tell the environment's faults from the model's.
        reporter.say("Verifying again with the built-in model alone")
        plain = verify_generation(generation, reporter, VerifyOptions(timeout=options.timeout))
        if plain.passed and options.model:
            evidence = _blame_model(evidence)
        documents.write(last_failure, evidence)
        return evidence
    # A busy GPU, a timeout or an unavailable model does not undo an earlier verification.
    excused = evidence.blame in ("machine", "input") and (options.model or generation.is_verified())
    documents.write(last_failure if excused else generation.evidence_file, evidence)
    return evidence


def _run_checks(generation: Generation, reporter: Reporter, options: VerifyOptions) -> Evidence:
    """Runs the smoke fine-tune and, if that passes, each profile's check."""
    record = generation.record()
    candidate = record.candidate
    require_exec(generation.venv)
    target = VerifyTarget(
        command=runtime_wheel.runtime_command(generation),
        env=variables.applied(os.environ, variables.changes(generation, record, os.environ)),
        device=candidate.backend,
        archs=record.archs,
        os=record.os,
        disabled=candidate.disabled,
        smoke_gguf=str(generation.smoke_gguf),
    )
    installed = contents.installed_versions(contents.site_packages(generation.venv))

    def run_check(name: str, check: str, requirements: Sequence[str] = ()) -> ProfileCheck:
        names = (
            contents.normalized(re.split(r"[^\w.-]", line)[0]) for line in ("torch", name, *requirements)
        )
        versions = {package: installed[package] for package in names if package in installed}
        checker = replace(target, command=runtime_wheel.runtime_command(generation, CHECKS_MODULE))
        return check_profile(checker, name, check, versions, reporter, options.timeout)

    if candidate.bare:  # it has no training stack
        evidence = _as_evidence(run_check("torch", ARITHMETIC))
    else:
        evidence = smoke_test(target, options, reporter)
    if not evidence.passed:
        return evidence
    checks = tuple(run_check(profile.name, profile.check, profile.packages) for profile in candidate.profiles)
    return replace(evidence, profiles=checks)


def _contradicts(evidence: Evidence, earlier: Evidence | None) -> bool:
    """Returns whether storing `evidence` would downgrade the earlier result, or hide one of its failures."""
    if not evidence.passed:
        return evidence.blame in ("build", "internal")
    if earlier is None:
        return bool(evidence.switched_off)
    newly_switched_off = evidence.switched_off.keys() - earlier.switched_off.keys()
    return bool(newly_switched_off or earlier.failed_checks)


def _blame_model(evidence: Evidence) -> Evidence:
    """Blames a failure on the user's model, for an environment that passes with the built-in one."""
    if evidence.blame != "build":
        return evidence
    hint = (
        "the environment passes with the built-in model, so check this model's files; "
        f"if they train elsewhere, {REPORT_IT}"
    )
    return replace(evidence, blame="input", hint=hint)


def _as_evidence(result: ProfileCheck) -> Evidence:
    same = {
        name: getattr(result, name)
        for name in ProfileCheck.__struct_fields__
        if name not in ("name", "detail")
    }
    check = Check("device", "passed" if result.passed else "failed", detail=result.detail or result.cause)
    return Evidence(**same, checks=(check,), command="trainready verify")


def verify_external(python: Path, plan: Plan, reporter: Reporter, options: VerifyOptions) -> Evidence:
    """Verifies an environment that trainready did not make, without writing to it.

    It runs as its owner would run it, without the plan's variables.
    """
    with tempfile.TemporaryDirectory(prefix="trainready-", ignore_cleanup_errors=True) as folder:
        runtime_wheel.write_folder(Path(folder, "runtime"))
        best = plan.candidates[0]
        disabled: dict[Feature, str] = {
            feature: reason
            for feature, reason in best.disabled.items()
            if feature == "bf16" or (feature == "triton" and not plan.request.kernels)
        }
        path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
        target = VerifyTarget(
            command=(
                str(python),
                *PYTHON_FLAGS,
                "-B",
                "-c",
                runtime_wheel.RUN_FROM_FOLDER,
                str(Path(folder, "runtime")),
                "trainready_runtime",
            ),
            env={
                **os.environ,
                "PATH": path,
                "TRITON_CACHE_DIR": str(Path(folder, "triton")),
                "PYTHONDONTWRITEBYTECODE": "1",
            },
            device=best.backend,
            archs=tuple(gpu.arch for gpu in plan.gpus if gpu.arch),
            os=plan.machine.system.os,
            disabled=disabled,
        )
        evidence = smoke_test(target, options, reporter)
        if options.model and evidence.blame == "build":
            plain = smoke_test(target, replace(options, model=None), reporter)
            return _blame_model(evidence) if plain.passed else evidence
        return evidence
