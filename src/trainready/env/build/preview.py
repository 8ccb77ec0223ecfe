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
    """`keep` needs the home's lock, since it uses the wheelhouse. `pick` chooses among absent Pythons."""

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
            kept, lock, apart = lock_with_profiles(candidate, lock_one)
            lock = context.sized(lock)
        except BuildFault as fault:
            passed_over.append(Rejection(candidate.build, candidate.version, fault.message))
            failed_locks += not isinstance(fault, NotOffered)
            problems.append(fault)
            if failed_locks < MAX_FAILED_LOCKS:
                continue
        except Unreachable as failure:
            problems.insert(0, failure)
        else:
            kept = replace(kept, download_bytes=lock.download_bytes)
            plan = starting_at(set_apart(plan, apart), kept, passed_over, manifests)
        break
    troubles = [*{each.message: each for each in context.listings.failures.values()}.values()]
    # A fault says more than an absence.
    problems.sort(key=lambda problem: isinstance(problem, NotOffered))
    causes = troubles or ([] if lock else problems[:1])
    outcome = "its builds were passed over" if lock else "no build of this plan could be confirmed"
    found = [
        Finding(
            "source-unreachable",
            "warning",
            f"{each.message if troubles else reason_of(each)}; {outcome}",
            each.hint,
        )
        for each in causes
    ]
    return replace(plan, findings=worst_first([*plan.findings, *found])), lock
