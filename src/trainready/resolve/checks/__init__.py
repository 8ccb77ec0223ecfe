"""Checks of a plan. Each is a pure function that yields findings, and yields none when all is well."""

from __future__ import annotations

from collections.abc import Iterator

from trainready.core.findings import Finding
from trainready.resolve.checks import amd, choice, host
from trainready.resolve.plan import Plan
from trainready.resolve.selection import Rankings

CHECKS = (
    host.faults,
    host.old_driver,
    host.old_kernel,
    host.old_macos,
    host.failed_probes,
    host.translation,
    choice.untrainable,
    choice.unknown,
    choice.limits,
    choice.hidden,
    choice.left_out,
    choice.several_on_windows,
    amd.override,
    amd.wsl_bridge,
    amd.shared_memory,
)


def findings(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    for check in CHECKS:
        yield from check(plan, rankings)
