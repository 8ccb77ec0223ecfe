"""Defines the input of a check (`Case`) and its output (`Diagnosis`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from trainready.core.errors import Command
from trainready.core.findings import Finding, Severity
from trainready.doctor.observation import Observation
from trainready.env.inspect.dependencies import Markers, markers_for
from trainready.hardware.manifests import Manifests
from trainready.resolve.plan import Candidate, Plan

Repair = Literal[
    "point",  # write the state and the links anew
    "clear-cache",
    "verify",
    "llama",  # reinstall llama.cpp
    "restore",  # reinstall these packages
    "drop",  # leave these added packages out
    "replan",  # another build of torch is needed
]

REBUILDS = ("restore", "drop", "replan")  # the repairs that take a new generation


class Diagnosis(Struct, frozen=True):
    """A finding, with the repair that `--fix` would make and the packages that it concerns."""

    finding: Finding
    repair: Repair | None = None
    packages: tuple[str, ...] = ()


def packages_to(repair: Repair, diagnoses: Sequence[Diagnosis]) -> list[str]:
    """Returns the packages that the diagnoses want this repair for."""
    return sorted({name for each in diagnoses if each.repair == repair for name in each.packages})


class Case(Struct, frozen=True):
    """What was observed of an environment, and what would be installed on this machine today."""

    seen: Observation
    plan: Plan
    manifests: Manifests

    @property
    def is_ours(self) -> bool:
        return self.seen.stored is not None

    @property
    def candidate(self) -> Candidate | None:
        """The candidate that the environment was built from, or None for an external environment."""
        stored = self.seen.stored
        return stored.record.candidate if stored and stored.record else None

    @property
    def locked(self) -> dict[str, str]:
        return self.seen.stored.locked if self.seen.stored else {}

    @property
    def markers(self) -> Markers:
        return markers_for(self.seen.interpreter.version) if self.seen.interpreter else {}

    @property
    def command(self) -> Command:
        """The `doctor` command for this environment."""
        return Command("doctor") if self.is_ours else Command("doctor", "--python", self.seen.path)

    def repairable(
        self, code: str, severity: Severity, message: str, advice: str, repair: Repair, *packages: str
    ) -> Diagnosis:
        """Returns a diagnosis that `doctor --fix` can repair."""
        # Without `--deep`, the repairing run might not find the problem again.
        flags = ("--deep", "--fix") if self.seen.is_deep else ("--fix",)
        return Diagnosis(
            Finding(code, severity, message, advice, self.command.plus(*flags)), repair, packages
        )
