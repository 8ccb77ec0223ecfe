"""Adds and removes the user's own packages. Each change builds a new generation, with torch pinned."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from packaging.requirements import InvalidRequirement, Requirement

from trainready.core import documents
from trainready.core.errors import BadInput, Command, Damaged, InternalError, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.text import listed
from trainready.env.api.machines import THIS_MACHINE
from trainready.env.build import compute_node
from trainready.env.build.constraints import ConstrainedInstaller
from trainready.env.build.context import InstallContext
from trainready.env.build.rebuild import rebuild
from trainready.env.build.user_packages import Additions, additions_of
from trainready.env.inspect import contents
from trainready.env.store import state
from trainready.env.store.generation import Generation
from trainready.env.verify.verification import FailedSmokeTest, Verifier, verify_generation
from trainready.hardware.manifests import load_manifests


class PackageChange(Struct, frozen=True):
    """The generation that resulted, and the versions that entered and left it."""

    generation: Generation
    changed: bool
    added: dict[str, str] = {}
    removed: dict[str, str] = {}

    def document(self) -> dict[str, object]:
        return {
            "environment": self.generation.number,
            "changed": self.changed,
            "added": self.added,
            "removed": self.removed,
        }


def add(
    home: Home, specs: Sequence[str], reporter: Reporter, *, verifier: Verifier = verify_generation
) -> PackageChange:
    """Adds requirements, wheels, folders or URLs to the environment."""
    requirements, locations = _parse_specs(specs)
    _latest(home)  # fails before the lock creates a home
    with state.exclusive(home):
        old = _intact_generation(home)
        context = _context(home, reporter, verifier, "add")
        record = old.record()
        added = tuple((_by_name(record.request.added) | requirements).values())
        installer = ConstrainedInstaller(context, old.python, old.venv, record.candidate)
        changes = installer.changes([*added, *locations, *record.candidate.requirements])
        if not changes and added == record.request.added:
            return PackageChange(old, changed=False)
        return _rebuild(context, old, added, additions_of(old), locations)


def remove(
    home: Home, specs: Sequence[str], reporter: Reporter, *, verifier: Verifier = verify_generation
) -> PackageChange:
    """Removes packages that the user added, and the dependencies that only they needed."""
    requirements, _ = _parse_specs(specs)
    names = list(requirements or specs)
    _latest(home)  # fails before the lock creates a home
    with state.exclusive(home):
        old = _intact_generation(home)
        additions, request = additions_of(old), old.record().request
        requested = _by_name(request.added)
        for name in names:
            if name in requested:
                continue
            if name in request.extras:
                raise BadInput(f"{name} is a profile", hint=Command("install", "--without", name))
            if name not in additions.names:
                removable = listed(sorted({*requested, *additions.roots}))
                hint = f"only packages that you added can be removed, and you added {removable}"
                raise BadInput(f"{name} is not a package that you added", hint=hint)
            if dependents := [each for each in additions.needing(name) if each not in names]:
                raise BadInput(f"{listed(dependents)} needs {name}", hint=Command("remove", *dependents))
        added = tuple(line for name, line in requested.items() if name not in names)
        kept = additions.without(names, keep=requested)
        return _rebuild(_context(home, reporter, verifier, "remove"), old, added, kept, ())


def _by_name(requirements: Sequence[str]) -> dict[str, str]:
    return {contents.normalized(Requirement(line).name): line for line in requirements}


def _is_path(spec: str) -> bool:
    is_archive = spec.endswith((".whl", ".tar.gz", ".zip"))
    return is_archive or spec.startswith((".", "~")) or Path(spec).name != spec


def _parse_specs(specs: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the requirements by name, and the paths and URLs.

    Only requirements are stored for later updates, because a URL may contain credentials.
    """
    requirements, locations = [], []
    for spec in map(str.strip, specs):
        if "://" in spec:
            locations.append(spec)
        elif _is_path(spec):
            path = Path(spec).expanduser()
            if not path.exists():
                hint = "give a package's name, a wheel, a folder or a URL"
                raise BadInput(f"{spec} does not exist", hint=hint)
            locations.append(str(path.absolute()))
        else:
            try:
                requirements.append(str(Requirement(spec)))
            except InvalidRequirement:
                hint = "write it as `trl` or `'trl>=1.2'`"
                raise BadInput(f"{spec!r} is not a requirement", hint=hint) from None
    return _by_name(requirements), locations


def _context(home: Home, reporter: Reporter, verifier: Verifier, operation: str) -> InstallContext:
    reporter.log(f"--- {documents.now()} {operation}")
    machine = THIS_MACHINE.load(load_manifests(home.manifests))
    return InstallContext(home, machine, reporter, verifier=verifier)


def _latest(home: Home) -> Generation:
    return compute_node.pending(home) or state.active_generation(home)


def _intact_generation(home: Home) -> Generation:
    generation = _latest(home)
    fault = contents.wrong_torch(contents.site_packages(generation.venv), generation.record().candidate)
    if fault or not generation.python.exists():
        raise Damaged(fault or "the environment's Python is gone", hint=Command("doctor", "--fix"))
    return generation


def _rebuild(
    context: InstallContext,
    old: Generation,
    added: tuple[str, ...],
    additions: Additions,
    locations: Sequence[str],
) -> PackageChange:
    before = contents.installed_versions(contents.site_packages(old.venv))
    request = replace(old.record().request, added=added)
    try:
        generation = rebuild(context, old, request, additions, once=locations).generation
    except TrainreadyError as error:
        failure = _blame_change(error)
        if old.is_verified():
            failure.add_details(f"Environment {old.number} is unchanged, and still the active one.")
        else:
            failure.add_details(f"Environment {old.number} is unchanged.")
        raise failure from None
    after = generation.record().installed
    return PackageChange(
        generation,
        changed=True,
        added={name: version for name, version in after.items() if before.get(name) != version},
        removed={name: version for name, version in before.items() if after.get(name) != version},
    )


def _blame_change(error: TrainreadyError) -> TrainreadyError:
    """Attributes a failed verification to the changed packages, since the environment worked before."""
    if isinstance(error, InternalError):
        message = f"with that change the environment failed: {error.cause}"
        return TrainreadyError(message, details=error.details, hint="try another version of that package")
    if isinstance(error, FailedSmokeTest):
        message = f"that change breaks the environment: {error.message}"
        return FailedSmokeTest(message, details=error.details, hint=error.advice)
    return error
