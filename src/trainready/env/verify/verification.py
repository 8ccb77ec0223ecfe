"""Verifies an environment, ours or anybody's."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import REPORT_IT, BuildFault, InternalError, TrainreadyError
from trainready.core.findings import Finding, errors_in
from trainready.core.reporter import Reporter
from trainready.env import runtime_wheel, variables
from trainready.env.inspect import contents
from trainready.env.store.evidence import Check, Evidence, Trial
from trainready.env.store.gc import delete_generation
from trainready.env.store.generation import Generation
from trainready.env.store.mounts import require_exec
from trainready.env.verify.profile_check import ARITHMETIC, CHECKS_MODULE, check_profile
from trainready.env.verify.smoke import Options, VerifyTarget, smoke_test
from trainready.resolve.plan import Plan
from trainready_runtime.core.protocol import PYTHON_FLAGS

Verifier = Callable[[Generation, Reporter], Evidence]
"""Verifies a generation and stores the evidence in it, as `verify_generation` does."""


class FailedSmokeTest(BuildFault):
    pass


def require_verified(
    generation: Generation, verifier: Verifier, reporter: Reporter, machine_findings: Sequence[Finding]
) -> Evidence:
    """A generation that fails by the machine's fault is kept for `verify`; any other is deleted."""
    evidence = verifier(generation, reporter)
    if evidence.passed:
        return evidence
    faults, test = (
        errors_in(machine_findings),
        "check of torch" if generation.record().candidate.bare else "smoke fine-tune",
    )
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
    cause, fix = (faults[0].message, faults[0].fix) if faults else (evidence.cause, evidence.hint)
    details = [*[evidence.cause] * bool(faults), "No other build would help, so it is kept, unverified."]
    raise TrainreadyError(
        f"environment {generation.number} is installed, and failed its {test}: {cause}",
        details="\n".join(details),
        hint=f"{fix}; then run `trainready verify`".removeprefix("; then "),
    )


def verify_generation(generation: Generation, reporter: Reporter, options: Options | None = None) -> Evidence:
    record = generation.record()
    require_exec(generation.venv)
    subject = VerifyTarget(
        command=runtime_wheel.runtime_command(generation),
        env=variables.applied(os.environ, variables.changes(generation, record, os.environ)),
        device=record.candidate.backend,
        archs=record.archs,
        os=record.os,
        disabled=record.candidate.disabled,
        smoke_gguf=str(generation.specimen),
    )
    options = options or Options()
    installed = contents.installed_versions(contents.site_packages(generation.venv))

    def trial(name: str, check: str, packages: Sequence[str] = ()) -> Trial:
        names = (contents.normalized(re.split(r"[^\w.-]", line)[0]) for line in ("torch", name, *packages))
        versions = {each: installed[each] for each in names if each in installed}
        checker = replace(subject, command=runtime_wheel.runtime_command(generation, CHECKS_MODULE))
        return check_profile(checker, name, check, versions, reporter, options.patience)

    if record.candidate.bare:
        evidence = _as_evidence(trial("torch", ARITHMETIC))
    else:
        evidence = smoke_test(subject, options, reporter)
    if evidence.passed:
        trials = (trial(each.name, each.check, each.packages) for each in record.candidate.profiles)
        evidence = replace(evidence, profiles=tuple(trials))
    last_failure = generation.folder / "last-failure.json"
    if (options.model or options.bench) and _casts_doubt(evidence, generation.evidence()):
        # Only the plain run on the built-in model can tell the environment's faults from the model's.
        reporter.say("Verifying again with the built-in model alone")
        plain = verify_generation(generation, reporter, Options(patience=options.patience))
        if plain.passed and options.model:
            evidence = _blaming_model(evidence)
        documents.write(last_failure, evidence)
        return evidence
    # A busy GPU, a timeout or a model that cannot be had does not undo an earlier proof.
    excused = evidence.blame in ("machine", "input") and (options.model or generation.is_verified())
    documents.write(last_failure if excused else generation.evidence_file, evidence)
    return evidence


def _casts_doubt(evidence: Evidence, proof: Evidence | None) -> bool:
    """Whether storing this outcome would take away from the earlier proof, or hide one of its failures."""
    if not evidence.passed:
        return evidence.blame in ("build", "internal")
    switched_off = proof.switched_off if proof else {}
    return not evidence.switched_off.keys() <= switched_off.keys() or bool(proof and proof.failed_checks)


def _blaming_model(evidence: Evidence) -> Evidence:
    """For a failure on the user's model, in an environment that passes on the built-in one."""
    if evidence.blame != "build":
        return evidence
    hint = (
        "the environment passes with the built-in model, so check this model's files; "
        f"if they train elsewhere, {REPORT_IT}"
    )
    return replace(evidence, blame="input", hint=hint)


def _as_evidence(trial: Trial) -> Evidence:
    same = {name: getattr(trial, name) for name in Trial.__struct_fields__ if name not in ("name", "detail")}
    check = Check("device", "passed" if trial.passed else "failed", detail=trial.detail or trial.cause)
    return Evidence(**same, checks=(check,), command="trainready verify")


def verify_foreign(python: Path, plan: Plan, reporter: Reporter, options: Options) -> Evidence:
    """Writes nothing into that environment, and runs it as its owner would: the plan's variables stay out."""
    with tempfile.TemporaryDirectory(prefix="trainready-", ignore_cleanup_errors=True) as folder:
        runtime_wheel.write_folder(Path(folder, "runtime"))
        best = plan.candidates[0]
        path = os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])
        subject = VerifyTarget(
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
            disabled={
                part: why
                for part, why in best.disabled.items()
                if part == "bf16" or (part == "triton" and not plan.request.kernels)
            },
        )
        evidence = smoke_test(subject, options, reporter)
        if options.model and evidence.blame == "build":
            plain = smoke_test(subject, replace(options, model=None), reporter)
            return _blaming_model(evidence) if plain.passed else evidence
        return evidence
