"""The packages that the user added, by `add` or by plain pip, and how they reach the next generation.

Their files are linked across, not fetched again: they may have come from anywhere, and the same name on an
index may be a stranger's.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import Damaged
from trainready.core.home import SCRIPTS
from trainready.env.inspect import contents, dependencies, integrity
from trainready.env.inspect.contents import Package
from trainready.env.runtime_wheel import NAME as RUNTIME
from trainready.env.store.generation import Generation
from trainready.packages.lock import lockfile

NAMESPACE_BYTES = 200


class Additions(Struct, frozen=True):
    generation: Generation
    packages: tuple[Package, ...]
    markers: dict[str, str]
    base: tuple[Package, ...] = ()  # the others, through whose extras a need may lead
    damaged: tuple[str, ...] = ()  # to be installed anew, and not carried

    @property
    def names(self) -> list[str]:
        return [package.name for package in self.packages]

    @property
    def roots(self) -> list[str]:
        """Those that the user asked for, as far as can be told: pip says so, or no other needs them."""
        needed = {name for each in self.names for name in self._needs([each]) - {each}}
        return [each.name for each in self.packages if each.requested or each.name not in needed]

    def _needs(self, names: Iterable[str]) -> set[str]:
        return dependencies.closure(names, (*self.packages, *self.base), self.markers)

    def needing(self, name: str) -> list[str]:
        return [each for each in self.roots if each != name and name in self._needs([each])]

    def without(self, names: Collection[str], keep: Iterable[str] = ()) -> Additions:
        """Also without what only they needed."""
        others = [name for name in (*self.roots, *keep) if name not in names]
        gone = self._needs(names) - self._needs(others) | set(names)
        return replace(self, packages=tuple(package for package in self.packages if package.name not in gone))

    def distrusting(self, names: Iterable[str]) -> Additions:
        return replace(self, damaged=tuple(names))


def additions_of(generation: Generation) -> Additions:
    site = contents.site_packages(generation.venv)
    packages = contents.read_packages(site)
    record = generation.readable_record()
    markers = dependencies.markers_for(record.python) if record else {}
    # What came with torch stays behind: the next torch brings its own, and this one may be an intruder.
    ours = {RUNTIME} | dependencies.closure(["torch"], packages, markers)
    with suppress(Damaged):
        ours |= lockfile.read(generation.lock_file).versions.keys()
    added = tuple(package for package in packages if package.name not in ours)
    return Additions(
        generation, added, markers, tuple(package for package in packages if package.name in ours)
    )


def carry(additions: Additions, new: Generation, python: str) -> tuple[list[Package], list[Package]]:
    """Returns those that must be installed anew, and those that would overwrite the environment's own."""
    source, target = (contents.site_packages(each.venv) for each in (additions.generation, new))
    wanted = set(additions.names) - contents.installed_versions(target).keys()
    same_python = additions.markers.get("python_version") == python
    anew, clashing = [], []
    for info in contents.info_folders(source):
        if contents.identity(info)[0] not in wanted:
            continue
        paths = [path for path, _, _ in integrity.recorded_files(info) or ()]
        portable = same_python or any(
            f"-{abi}-" in contents.text_of(info / "WHEEL") for abi in ("none", "abi3")
        )
        # A launcher on Windows has its Python's path built in.
        portable &= not any(path.startswith("../") and path.endswith(".exe") for path in paths)
        package = contents.read_package(info)
        whole = (
            paths
            and all((source / path).is_file() for path in paths)
            and package.name not in additions.damaged
        )
        shared = [
            path for path in paths if "/" in path and not path.startswith("../") and (target / path).exists()
        ]
        if any(not _is_namespace_file(target / path) for path in shared):
            clashing.append(package)
        elif not whole or not portable:
            anew.append(package)
        else:
            for path in paths:
                _bring(
                    source / path, Path(os.path.normpath(target / path)), additions.generation.venv, new.venv
                )
    return anew, clashing


def _is_namespace_file(path: Path) -> bool:
    return path.name == "__init__.py" and path.stat().st_size < NAMESPACE_BYTES


def _bring(source: Path, target: Path, old_venv: Path, new_venv: Path) -> None:
    if target.exists() or not target.is_relative_to(new_venv):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.parent == new_venv / SCRIPTS:  # a script names the Python that runs it
        target.write_bytes(_repointed(source.read_bytes(), old_venv, new_venv))
        shutil.copymode(source, target)
        return
    try:
        os.link(source, target)
    except OSError:  # another drive
        shutil.copy2(source, target)


def _repointed(script: bytes, old_venv: Path, new_venv: Path) -> bytes:
    if not script.startswith(b"#!"):
        return script
    return script.replace(os.fsencode(old_venv / SCRIPTS), os.fsencode(new_venv / SCRIPTS))
