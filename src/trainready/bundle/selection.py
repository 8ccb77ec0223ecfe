"""Selects the files for a lock or a bundle, from the active environment or from a plan."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace
from packaging.requirements import Requirement

from trainready.core.errors import NoPlan, TrainreadyError
from trainready.core.text import listed
from trainready.env.build.context import InstallContext
from trainready.env.build.preview import first_lock
from trainready.env.build.user_packages import additions_of
from trainready.env.inspect import contents, dependencies
from trainready.env.store.generation import Generation
from trainready.hardware.manifests import Manifests
from trainready.packages.lock import lockfile
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.files import File
from trainready.packages.sources.listing import file_at
from trainready.packages.sources.network import local_path
from trainready.resolve.plan import Candidate, Plan


class Selection(Struct, frozen=True):
    """A lock to hand out, and what it was made from."""

    candidate: Candidate
    lock: Lock
    gpus: tuple[str, ...]
    added: tuple[str, ...]
    environment: int | None = None
    left_out: tuple[str, ...] = ()  # of the packages that the user added

    @property
    def not_included(self) -> tuple[str, ...]:
        return self.not_compiled + self.left_out

    @property
    def not_compiled(self) -> tuple[str, ...]:
        names = (build.package for build in self.candidate.source_builds)
        return tuple(name for name in names if name not in self.lock.versions)


def of_environment(context: InstallContext, generation: Generation) -> Selection:
    """Selects a generation's lock, plus the added packages that can be locked."""
    record, lock = generation.record(), lockfile.read(generation.lock_file)
    additions, site = additions_of(generation), contents.site_packages(generation.venv)
    origins = {package.name: package.origin for package in additions.packages if package.origin}
    linked = {name: file for name, url in origins.items() if (file := _file_at(url))}
    roots = [*map(Requirement, record.request.added), *map(Requirement, (*linked, *lock.versions))]
    unavailable = origins.keys() - linked.keys()
    wanted = _needed(roots, contents.read_packages(site), additions.markers) - unavailable
    # A package from a URL is never locked by name, since on an index that name may be a stranger's.
    others = [name for name in additions.names if name not in wanted]
    if others:
        reason = "a lock holds what `trainready add` took from an index, or from a wheel that is still there"
        context.reporter.warn(f"left out {listed(others)}: {reason}")
    pins = {
        name: version
        for name, version in record.installed.items()
        if name in wanted and name not in linked and version != lock.versions.get(name)
    }
    found = context.locker.exactly(record.candidate, lock.python, pins) if pins else []
    kept = [_with_wheelhouse_url(context, file) for file in lock.files if file.name not in pins]
    lock = context.sized(replace(lock, files=(*kept, *linked.values(), *found)))
    added = (line for line in record.request.added if contents.normalized(Requirement(line).name) in wanted)
    return Selection(record.candidate, lock, record.archs, tuple(added), generation.number, tuple(others))


def _file_at(url: str) -> File | None:
    path = local_path(url)
    return None if path and not path.is_file() else file_at(url)


def _needed(
    roots: Sequence[Requirement], packages: Sequence[contents.Package], markers: dependencies.Markers
) -> set[str]:
    """Returns the installed packages that the requirements need, directly or indirectly."""
    asked = contents.Package("", "", tuple(map(str, roots)))  # as one package, so that their extras count
    return dependencies.closure([asked.name], [asked, *packages], markers) - {asked.name}


def _with_wheelhouse_url(context: InstallContext, file: File) -> File:
    path = context.wheelhouse.path_of(file)
    return replace(file, url=path.as_uri()) if local_path(file.url) and path.is_file() else file


def of_plan(
    context: InstallContext,
    plan: Plan,
    manifests: Manifests,
    *,
    live: bool,
    python: str | None,
    can_bring: Callable[[str], object] = bool,
) -> Selection:
    """Selects the first of the plan's candidates that resolves.

    `python` fixes the Python version. `can_bring` says whether a Python version can be bundled.
    """

    def pick(minors: Sequence[str]) -> str:
        # A Python that cannot be bundled must be on the target already, and this machine's is the best guess.
        own = f"{sys.version_info.major}.{sys.version_info.minor}"
        return own if own in minors and not can_bring(minors[0]) else minors[0]

    if python:
        plan = _only_for(plan, python)
    with context.reporter.working("Asking the indexes"):
        checked, lock = first_lock(plan, manifests, context, live=live, keep=True, pick=pick)
    new_findings = [finding for finding in checked.findings if finding not in plan.findings]
    if lock is None:
        raise TrainreadyError(new_findings[0].message, hint=new_findings[0].remedy)
    candidate = checked.candidates[0]
    if candidate.version != plan.candidates[0].version:
        reason = checked.rejected[0].reason
        context.reporter.warn(f"using {candidate.title} instead of {plan.candidates[0].title}: {reason}")
    return Selection(candidate, lock, tuple(gpu.arch for gpu in plan.gpus if gpu.arch), plan.request.added)


def _only_for(plan: Plan, python: str) -> Plan:
    candidates = tuple(replace(each, pythons=(python,)) for each in plan.candidates if python in each.pythons)
    if not candidates:
        hint = f"pass `--python {plan.candidates[0].pythons[0]}`, or leave that flag out"
        raise NoPlan(f"no build for this machine takes Python {python}", hint=hint)
    return replace(plan, candidates=candidates)
