"""Checks that each requested profile is installed, and that the named environments work."""

from __future__ import annotations

from collections.abc import Iterator

from trainready.core.errors import Command
from trainready.core.findings import Finding
from trainready.doctor.diagnosis import Case, Diagnosis


def asked_for(case: Case) -> Iterator[Diagnosis]:
    if not case.candidate:
        return
    in_own_environment = {each.name for each in case.seen.named if each.name in each.profiles or each.fault}
    for placed in case.plan.profiles:
        if placed.name in in_own_environment or case.candidate.profile(placed.name):
            continue
        if placed.place == "container":
            message = f"{placed.name} is the image {placed.image}, which trainready neither pulls nor checks"
            command = placed.commands["docker"]
            yield Diagnosis(Finding("profile-container", "info", message, "start it", command))
        elif placed.place != "unavailable":
            message = f"{placed.name} was asked for, and could not be installed"
            advice = f"forget it with `--without {placed.name}`, or try again and see why"
            yield Diagnosis(Finding("profile-missing", "warning", message, advice, Command("install")))


def named(case: Case) -> Iterator[Diagnosis]:
    for each in case.seen.named:
        if each.fault:
            message = f"the environment `{each.name}` is broken: {each.fault}"
            command = Command("doctor", "--name", each.name, "--fix")
            yield Diagnosis(Finding("named-environment-broken", "error", message, "repair it", command))
        for profile, cause in each.failed_checks.items():
            message = f"{profile} failed its check in the environment `{each.name}`: {cause}"
            command = Command("verify", "--name", each.name)
            yield Diagnosis(Finding("profile-failed", "error", message, "fix that; then", command))
