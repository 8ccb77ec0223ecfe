"""Finds the packages that the user added, by `add` or by pip, and carries them into the next generation.

Their files are hard-linked rather than downloaded again. They may have come from anywhere, and the same
name on an index may belong to someone else.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import Damaged, TrainreadyError
from trainready.core.home import SCRIPTS
from trainready.env.build.constraints import ConstrainedInstaller
from trainready.env.build.context import InstallContext
from trainready.env.inspect import contents, dependencies, integrity
from trainready.env.inspect.contents import Package
from trainready.env.runtime_wheel import NAME as RUNTIME
from trainready.env.store.generation import Generation, Record
from trainready.packages.lock import lockfile
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate
from trainready.resolve.torch_siblings import is_paired

NAMESPACE_BYTES = 200  # a smaller `__init__.py` only declares a namespace, and packages may share it


class Additions(Struct, frozen=True):
    """The packages in a generation that are not in its lock."""

    generation: Generation
    packages: tuple[Package, ...]
    markers: dict[str, str]
    base: tuple[Package, ...] = ()  # the environment's own packages, whose extras may need added ones
    damaged: tuple[str, ...] = ()  # names to install again rather than link

    @property
    def names(self) -> list[str]:
        return [package.name for package in self.packages]

    @property
    def roots(self) -> list[str]:
        """The packages that the user asked for: pip marked them so, or no other package needs them."""
        needed = {name for each in self.names for name in self._needs([each]) - {each}}
        return [each.name for each in self.packages if each.requested or each.name not in needed]

    def _needs(self, names: Iterable[str]) -> set[str]:
        return dependencies.closure(names, (*self.packages, *self.base), self.markers)

    def needing(self, name: str) -> list[str]:
        """Returns the other root packages that depend on `name`."""
        return [each for each in self.roots if each != name and name in self._needs([each])]

    def without(self, names: Collection[str], keep: Iterable[str] = ()) -> Additions:
        """Returns the additions without these packages and the dependencies that only they needed."""
        others = [name for name in (*self.roots, *keep) if name not in names]
        gone = (self._needs(names) - self._needs(others)) | set(names)
        return replace(self, packages=tuple(package for package in self.packages if package.name not in gone))

    def with_damaged(self, names: Iterable[str]) -> Additions:
        """Returns the additions with these packages marked as damaged."""
        return replace(self, damaged=tuple(names))


def additions_of(generation: Generation) -> Additions:
    site = contents.site_packages(generation.venv)
    packages = contents.read_packages(site)
    record = generation.readable_record()
    markers = dependencies.markers_for(record.python) if record else {}
    # torch's dependencies are never carried over: the next torch brings its own.
    ours = {RUNTIME} | dependencies.closure(["torch"], packages, markers)
    with suppress(Damaged):
        ours |= lockfile.read(generation.lock_file).versions.keys()
    added = tuple(package for package in packages if package.name not in ours)
    return Additions(
        generation, added, markers, tuple(package for package in packages if package.name in ours)
    )


def restore_user_packages(
    context: InstallContext,
    generation: Generation,
    record: Record,
    additions: Additions | None,
    once: Sequence[str],
) -> None:
    """Puts the user's packages into a new generation, after its lock is installed.

    Only the requirements in `record.request.added` and `once` must succeed. Other failures are warnings.
    """
    if not (additions and additions.packages) and not record.request.added and not once:
        return
    installer = ConstrainedInstaller(context, generation.python, generation.venv, record.candidate)
    if additions:
        additions = _replace_siblings(installer, additions)
        _carry_over(installer, additions, generation, record.python)
    stack = record.candidate.requirements
    if record.request.added or once:
        installer.install([*record.request.added, *once, *stack])
    if additions:
        installed = contents.read_packages(contents.site_packages(generation.venv))
        unmet = dependencies.unmet(installed, dependencies.markers_for(record.python))
        incomplete = {need.package.name for need in unmet}
        names = [name for name in additions.names if name in incomplete]
        try:
            if names:
                installer.install([*names, *record.request.added, *stack])
        except TrainreadyError:
            context.reporter.warn(
                f"what {', '.join(names)} needs could not be installed; `trainready doctor` has the details"
            )


def mismatched_siblings(additions: Additions, candidate: Candidate) -> Iterator[str]:
    """Yields `torchvision` or `torchaudio` if the added one was compiled for another build of torch."""
    if not candidate.label:
        return
    site = contents.site_packages(additions.generation.venv)
    for package in additions.packages:
        if package.name not in TORCH_SIBLINGS:
            continue
        build = contents.read_build(site, package.name)
        label = (build.version if build else package.version).partition("+")[2]
        # One ROCm label covers several releases of torch.
        unpaired = package.name == "torchvision" and not is_paired(package.version, candidate.torchvision)
        if re.match("cpu|cu|rocm|xpu", label) and (label != candidate.label or unpaired):
            yield package.name


def _replace_siblings(installer: ConstrainedInstaller, additions: Additions) -> Additions:
    """Installs the right build of each mismatched sibling, and returns the other additions."""
    names = list(mismatched_siblings(additions, installer.candidate))
    for name in names:
        try:
            installer.install_sibling(name)
        except TrainreadyError as error:
            installer.context.reporter.warn(f"{name} is left out: {error.message}")
    return replace(additions, packages=tuple(each for each in additions.packages if each.name not in names))


def _carry_over(installer: ConstrainedInstaller, additions: Additions, new: Generation, python: str) -> None:
    warn = installer.context.reporter.warn
    to_reinstall, clashing = _link_packages(additions, new, python)
    for package in clashing:
        warn(f"{package.title} is left out: it would overwrite files of the environment's own packages")
    for package in to_reinstall:
        try:
            installer.install([package.requirement])
        except TrainreadyError as error:
            warn(f"{package.title} could not be brought along ({error.message}); add it again")


def _link_packages(additions: Additions, new: Generation, python: str) -> tuple[list[Package], list[Package]]:
    """Links the added packages' files into a new generation.

    Returns the packages that must be reinstalled instead, and those that would overwrite the environment's.
    """
    old_venv = additions.generation.venv
    source, target = contents.site_packages(old_venv), contents.site_packages(new.venv)
    wanted = set(additions.names) - contents.installed_versions(target).keys()
    same_python = additions.markers.get("python_version") == python
    to_reinstall, clashing = [], []
    for info in contents.info_folders(source):
        if contents.identity(info)[0] not in wanted:
            continue
        package = contents.read_package(info)
        paths = [path for path, _, _ in integrity.recorded_files(info) or ()]
        is_complete = bool(paths) and all((source / path).is_file() for path in paths)
        is_intact = is_complete and package.name not in additions.damaged
        if _would_overwrite(paths, target):
            clashing.append(package)
        elif not is_intact or not _is_portable(info, paths, same_python=same_python):
            to_reinstall.append(package)
        else:
            for path in paths:
                _link_file(source / path, Path(os.path.normpath(target / path)), old_venv, new.venv)
    return to_reinstall, clashing


def _is_portable(info: Path, paths: Sequence[str], *, same_python: bool) -> bool:
    """Returns whether a package's files work unchanged in another virtual environment."""
    if any(path.startswith("../") and path.endswith(".exe") for path in paths):
        return False  # a launcher on Windows has its Python's path built in
    tags = contents.text_of(info / "WHEEL")
    return same_python or "-none-" in tags or "-abi3-" in tags


def _would_overwrite(paths: Sequence[str], site: Path) -> bool:
    in_packages = (site / path for path in paths if "/" in path and not path.startswith("../"))
    return any(path.exists() and not _is_namespace_file(path) for path in in_packages)


def _is_namespace_file(path: Path) -> bool:
    return path.name == "__init__.py" and path.stat().st_size < NAMESPACE_BYTES


def _link_file(source: Path, target: Path, old_venv: Path, new_venv: Path) -> None:
    if target.exists() or not target.is_relative_to(new_venv):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.parent == new_venv / SCRIPTS:  # a script names the Python that runs it
        target.write_bytes(_with_new_shebang(source.read_bytes(), old_venv, new_venv))
        shutil.copymode(source, target)
        return
    try:
        os.link(source, target)
    except OSError:  # another drive
        shutil.copy2(source, target)


def _with_new_shebang(script: bytes, old_venv: Path, new_venv: Path) -> bytes:
    if not script.startswith(b"#!"):
        return script
    return script.replace(os.fsencode(old_venv / SCRIPTS), os.fsencode(new_venv / SCRIPTS))
