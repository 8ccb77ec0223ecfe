"""Keeps an update from breaking what works in the active generation: its profiles and added packages."""

from __future__ import annotations

from collections.abc import Collection

from trainready.core.errors import BuildFault, Command, TrainreadyError
from trainready.core.text import listed
from trainready.env.build.source_build import NotCompiled
from trainready.env.build.user_packages import Additions
from trainready.env.inspect.dependencies import objections
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Generation
from trainready.packages.lock.locker import NotOffered
from trainready.resolve.plan import Candidate, Plan


class Regression(BuildFault):
    """A profile that works in the active generation fails in the new one."""


class RegressionGuard:
    """Compares each candidate with what works in the active generation."""

    def __init__(self, plan: Plan, active: Generation | None) -> None:
        record = active.readable_record() if active else None
        evidence = active.evidence() if active else None
        checks = evidence.profiles if evidence else ()
        self.active_torch = record.candidate.version if record else None
        self.ranked_versions = [candidate.version for candidate in plan.candidates]
        self.working_profiles = [
            check.name for check in checks if check.passed and check.name in plan.request.extras
        ]

    def is_upgrade(self, candidate: Candidate) -> bool:
        """Whether the active torch ranks below this candidate, and so remains to fall back on."""
        position = self.ranked_versions.index(candidate.version)
        return self.active_torch in self.ranked_versions[position + 1 :]

    def require_profiles(self, candidate: Candidate, excluded: Collection[str]) -> None:
        """Rejects an upgrade of torch that a working profile does not support."""
        lost = [
            name for name in self.working_profiles if not candidate.profile(name) and name not in excluded
        ]
        if lost and self.is_upgrade(candidate):
            hint = (Command("install", "--without", lost[0]), " updates without it")
            raise NotOffered(f"it is not compatible with {listed(lost)}", hint=hint)

    def require_packages(self, candidate: Candidate, additions: Additions | None) -> None:
        """Rejects a torch that an added package does not allow, if that package allows the active torch."""
        if not additions or not self.active_torch:
            return
        markers = additions.markers
        satisfied = [
            package
            for package in additions.packages
            if not any(objections([package], markers, "torch", self.active_torch))
        ]
        if objection := next(objections(satisfied, markers, "torch", candidate.version), None):
            hint = (Command("remove"), " that package, or allow the torch that it needs")
            raise NotOffered(objection, hint=hint)

    def regression_in(self, evidence: Evidence) -> Regression | None:
        """Returns the error for the first working profile that failed its check in the new generation."""
        for check in evidence.failed_profiles:
            if check.name in self.working_profiles:
                hint = (
                    "try again later, or update without it: ",
                    Command("install", "--without", check.name),
                )
                return Regression(f"{check.name} would no longer pass its check: {check.cause}", hint=hint)
        return None

    def profiles_to_exclude(
        self, fault: TrainreadyError, candidate: Candidate, profiles: list[str], *, was_locked: bool
    ) -> list[str]:
        """Returns the profiles to leave out of the next attempt: new ones first, working ones last."""
        if isinstance(fault, NotCompiled):
            profiles = [name for name in profiles if name == fault.package]
        if not was_locked:  # locking has already tried without each profile
            return profiles if isinstance(fault, NotCompiled) else []
        if new := [name for name in profiles if name not in self.working_profiles]:
            return new
        if isinstance(fault, Regression) or self.is_upgrade(candidate):
            return []
        return profiles
