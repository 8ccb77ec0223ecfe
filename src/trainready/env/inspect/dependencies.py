"""Checks the requirements among installed packages, in pure functions so that a bug report replays."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import Struct
from packaging.requirements import Requirement

from trainready.env.inspect.contents import Package, normalized

Markers = dict[str, str]
"""PEP 508 markers of the environment's Python, which may differ from the manager's."""


class Unmet(Struct, frozen=True):
    """A requirement that is missing, or installed in a wrong version."""

    package: Package
    name: str
    requirement: str
    found: str | None

    def __str__(self) -> str:
        state = f"{self.found} is installed" if self.found else "it is not installed"
        return f"{self.package.title} needs {self.requirement}, and {state}"


def markers_for(python: str) -> Markers:
    return {"python_version": ".".join(python.split(".")[:2]), "python_full_version": python}


def requirements_of(package: Package, markers: Markers, extras: Iterable[str] = ()) -> Iterator[Requirement]:
    """Yields the package's requirements that apply with these markers and extras."""
    extras = list(extras)
    for line in package.requires:
        if "extra ==" in line and not extras:  # most lines of a large package, and slow to parse
            continue
        with suppress(ValueError, KeyError):
            requirement = Requirement(line)
            marker = requirement.marker
            if not marker or any(marker.evaluate(markers | {"extra": extra}) for extra in ["", *extras]):
                yield requirement


def allows(requirement: Requirement, version: str) -> bool:
    with suppress(ValueError):
        return requirement.specifier.contains(version, prereleases=True)
    return True


def unmet(packages: Sequence[Package], markers: Markers) -> Iterator[Unmet]:
    versions = {package.name: package.version for package in packages}
    for package in packages:
        for requirement in requirements_of(package, markers):
            name = normalized(requirement.name)
            if name not in versions or not allows(requirement, versions[name]):
                yield Unmet(package, name, f"{requirement.name}{requirement.specifier}", versions.get(name))


def closure(names: Iterable[str], packages: Sequence[Package], markers: Markers) -> set[str]:
    """Returns the named packages and all their installed dependencies."""
    by_name = {package.name: package for package in packages}
    waiting = [(name, frozenset[str]()) for name in names]
    seen = set()
    while waiting:
        entry = waiting.pop()
        name, extras = entry
        if entry not in seen and name in by_name:
            seen.add(entry)
            wanted = requirements_of(by_name[name], markers, extras)
            waiting += [(normalized(each.name), frozenset(each.extras)) for each in wanted]
    return {name for name, _ in seen}


def objections(packages: Iterable[Package], markers: Markers, name: str, version: str) -> Iterator[str]:
    """Yields each requirement of these packages that rules out `version` of the package `name`."""
    for package in packages:
        for requirement in requirements_of(package, markers):
            if normalized(requirement.name) == name and not allows(requirement, version):
                yield f"{package.title} needs {name}{requirement.specifier}"
