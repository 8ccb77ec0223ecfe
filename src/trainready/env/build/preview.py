"""Checks a plan against the sources, without downloading or installing it."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path

from msgspec.structs import replace

from trainready.core.errors import BuildFault, Unreachable
from trainready.core.findings import Finding, worst_first
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.build.context import MAX_FAILED_LOCKS, InstallContext
from trainready.env.build.profile_locking import lock_with_profiles, reason_of
from trainready.hardware.manifests import Manifests
from trainready.packages.lock.locker import NotOffered
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate, Plan, Rejection
from trainready.resolve.profile_placement import set_apart
from trainready.resolve.resolver import starting_at


def checked_plan(
    plan: Plan, manifests: Manifests, home: Home, reporter: Reporter, *, live: bool
) -> tuple[Plan, Lock | None]:
    """Runs `first_lock` without changing the home. `live` says that the plan is for this machine."""
    with tempfile.TemporaryDirectory(prefix="trainready-") as folder, reporter.working("Asking the indexes"):
        context = InstallContext(home if home.marker.exists() else Home(Path(folder)), plan.machine, reporter)
        return first_lock(plan, manifests, context, live=live)


def first_lock(
    plan: Plan,
    manifests: Manifests,
    context: InstallContext,
    *,
    live: bool,
    keep: bool = False,
    pick: Callable[[Sequence[str]], str] = itemgetter(0),
) -> tuple[Plan, Lock | None]:
    """Locks the first candidate that resolves, and returns the plan from that candidate on, with the lock.

    `keep` stores downloads in the wheelhouse, so it needs the home's lock. `pick` chooses the Python
    version if no suitable one is installed.
    """

    def choose_python(candidate: Candidate, minors: Sequence[str]) -> str:
        installed = context.pythons.installed(minors, candidate) if live else None
        return installed.minor if installed else pick(minors)

    def lock_one(candidate: Candidate) -> Lock:
        added = plan.request.added if keep else ()
        return context.locker.lock(candidate, partial(choose_python, candidate), added, keep=keep)

    passed_over: list[Rejection] = []
    lock, failed_locks = None, 0
    problems: list[BuildFault | Unreachable] = []
    for candidate in plan.candidates:
        try:
            kept, lock, excluded = lock_with_profiles(candidate, lock_one)
            lock = context.sized(lock)
        except BuildFault as fault:
            passed_over.append(Rejection(candidate.build, candidate.version, fault.message))
            if not isinstance(fault, NotOffered):
                failed_locks += 1
            problems.append(fault)
            if failed_locks < MAX_FAILED_LOCKS:
                continue
        except Unreachable as failure:
            problems.insert(0, failure)
        else:
            kept = replace(kept, download_bytes=lock.download_bytes)
            plan = starting_at(set_apart(plan, excluded), kept, passed_over, manifests)
        break
    findings = _source_findings(context, problems, locked=lock is not None)
    return replace(plan, findings=worst_first([*plan.findings, *findings])), lock


def _source_findings(
    context: InstallContext, problems: Sequence[BuildFault | Unreachable], *, locked: bool
) -> list[Finding]:
    """Returns a warning for each index that failed, or else for the main reason that nothing locked."""
    outcome = "its builds were skipped" if locked else "no build of this plan could be confirmed"
    hints = {failure.message: failure.hint for failure in context.listings.failures.values()}
    if not hints and not locked and problems:
        # A build that failed says more than one that is not offered.
        main = min(problems, key=lambda problem: isinstance(problem, NotOffered))
        hints = {reason_of(main): main.hint}
    return [
        Finding("source-unreachable", "warning", f"{cause}; {outcome}", hint) for cause, hint in hints.items()
    ]
