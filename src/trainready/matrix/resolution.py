"""Locks every row's planned build against the real package indexes."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

from trainready.core.errors import BuildFault, Unreachable
from trainready.core.home import Home
from trainready.core.reporter import Reporter, redact
from trainready.env.build.context import InstallContext
from trainready.matrix.rows import Resolution, Row, with_resolution
from trainready.packages.lock.locker import NotOffered
from trainready.resolve.plan import Candidate


def resolved_rows(rows: Sequence[Row], reporter: Reporter) -> list[Row]:
    outcomes: dict[object, tuple[Resolution, str]] = {}  # most rows share their lock with others
    contexts: dict[str, InstallContext] = {}
    result = []
    with (
        tempfile.TemporaryDirectory(prefix="trainready-") as folder,
        reporter.working("Locking every row") as show,
    ):
        for row in rows:
            if row.is_supported and not row.is_lockable:
                row = with_resolution(row, "nothing to lock", "")  # noqa: PLW2901
            elif build := row.build:
                platform = row.plan.machine.system.platform
                identity = (platform, build.build, build.torch, build.devices, build.requirements)
                if identity not in outcomes:
                    show(row.key.name)
                    if platform not in contexts:
                        contexts[platform] = InstallContext(Home(Path(folder)), row.plan.machine, Reporter())
                    outcomes[identity] = _try_lock(contexts[platform], build)
                row = with_resolution(row, *outcomes[identity])  # noqa: PLW2901
            result.append(row)
    return result


def _try_lock(context: InstallContext, build: Candidate) -> tuple[Resolution, str]:
    try:
        lock = context.locker.lock(build, itemgetter(0), keep=False)
    except Unreachable as failure:
        return "not checked", redact(failure.message)
    except BuildFault as fault:
        # If a source did not answer, the failure says nothing about the build.
        indexes = [each.index for each in build.profiles if each.index]
        if isinstance(fault, NotOffered) or build.own_packages:
            indexes.insert(0, build.index)
        failures = (context.listings.failure_of(context.listings.settings.mirrored(url)) for url in indexes)
        unreachable = next(filter(None, failures), None) or context.locker.reach.default_failure()
        if unreachable:
            return "not checked", redact(unreachable.message)
        return "failed", redact(f"{fault.message} {fault.details}".strip())
    return "resolved", f"{len(lock.files)} packages, for Python {lock.python}"
