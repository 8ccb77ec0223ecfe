"""The checks, grouped by subject. Each is a pure function that yields nothing if all is well."""

from __future__ import annotations

from trainready.core.findings import worst_first
from trainready.doctor.checks import host_env, installation, llamacpp, packages, profiles, torch
from trainready.doctor.diagnosis import Case, Diagnosis
from trainready.hardware.machine import GFX_OVERRIDE

CHECKS = (
    installation.python,
    torch.replaced,
    torch.suits_machine,
    torch.extensions,
    torch.imports,
    torch.bitsandbytes,
    packages.files,
    packages.clashes,
    packages.drift,
    packages.conflicts,
    packages.known_bad,
    host_env.shadows,
    host_env.overrides,
    host_env.toolchain,
    host_env.triton_cache,
    host_env.system,
    installation.verification,
    profiles.asked_for,
    llamacpp.build,
)
ONLY_FOR_A_PLAN = ("source-build", "gfx-override-needed")


def diagnose(case: Case) -> list[Diagnosis]:
    """Runs every check that applies, and returns the diagnoses with the most severe first."""
    left_out = set(ONLY_FOR_A_PLAN)
    if GFX_OVERRIDE in case.seen.surroundings.overrides:  # the plan's finding says that it is dropped
        left_out.add("gfx-override-harmful")
    found = [Diagnosis(finding) for finding in case.plan.findings if finding.code not in left_out]
    found += [*installation.home(case), *profiles.named(case)]
    if not case.seen.stored or case.seen.stored.number is not None:
        found += [diagnosis for check in CHECKS for diagnosis in check(case)]
    by_finding = {diagnosis.finding: diagnosis for diagnosis in found}
    return [by_finding[finding] for finding in worst_first(by_finding)]
