"""Creates a bundle in a staging folder, and renames it once it is complete."""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import tomli
from msgspec.structs import replace
from packaging.requirements import Requirement

from trainready import __version__
from trainready.bundle import archives, manager_wheel, python_archive
from trainready.bundle.layout import LABEL, LLAMA, LOCK, PYTHONS, SCRIPTS, SUMS, WHEELS, Label
from trainready.bundle.selection import Selection
from trainready.core import disk_space, documents
from trainready.core.errors import BadInput, BuildFault, TrainreadyError
from trainready.env.build.context import InstallContext
from trainready.packages.lock import lockfile
from trainready.packages.sources.download import digest_of
from trainready.packages.sources.files import File
from trainready_runtime.core.storage import rename, replace_file

OWN_BYTES = 100 * 10**6  # uv unpacked, the manager and the small files
PLAIN_BUILD = ["setuptools>=40.8"]  # for a source distribution without `build-system.requires`


def require_free(path: Path) -> None:
    """Refuses a path that exists, unless the bundle is a folder and the path is an empty one."""
    is_empty_folder = path.is_dir() and not path.is_symlink() and not any(path.iterdir())
    if os.path.lexists(path) and (archives.suffix_of(path) or not is_empty_folder):
        raise BadInput(f"{path} exists already", hint="remove it, or give `trainready bundle` another path")


def make(context: InstallContext, selection: Selection, path: Path, llama: Sequence[Path] = ()) -> Label:
    """Downloads what is missing, and writes the bundle to `path`. `llama` lists llama.cpp's archives."""
    minor = selection.lock.python
    tools = _resolve_tools(context, minor, manager_wheel.requirements(), "the manager")
    python = python_archive.find(context, minor)
    _require_disk_space(context, [*selection.lock.files, *tools, *filter(None, [python])], llama, path)
    lock = replace(selection.lock, files=context.fetched(selection.lock.files))
    files = [*context.fetched(tools), *lock.files]
    for sdist in (context.wheelhouse.path_of(file) for file in lock.files if not file.is_wheel):
        files += context.fetched(_resolve_tools(context, minor, _build_requirements(sdist), sdist.name))
    members = {f"{WHEELS}/{file.filename}": context.wheelhouse.path_of(file) for file in files}
    members |= {f"{LLAMA}/{archive.name}": archive for archive in llama}
    if python:
        context.fetched([python])
        release = python.url.split("/")[-2]
        members[f"{PYTHONS}/{release}/{python.filename}"] = context.wheelhouse.path_of(python)
    label = _label(context, selection, python_included=python is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as name,
        context.reporter.working(f"Writing {path}"),
    ):
        own, staging = Path(name, "own"), Path(name, "staging", path.name)
        own.mkdir()
        staging.parent.mkdir()
        uv_wheel = context.wheelhouse.path_of(next(file for file in tools if file.name == "uv"))
        members |= _write_own_files(own, uv_wheel, label, lock)
        rows = (f"{digest_of(source).hexdigest()}  {member}\n" for member, source in sorted(members.items()))
        replace_file(own / SUMS, "".join(rows).encode())
        write = archives.pack if archives.suffix_of(path) else _copy_to_folder
        write({SUMS: own / SUMS, **members}, staging)
        require_free(path)
        with suppress(FileNotFoundError):
            path.rmdir()
        rename(staging, path)
    return label


def _write_own_files(folder: Path, uv_wheel: Path, label: Label, lock: lockfile.Lock) -> dict[str, Path]:
    """Writes the files that are not downloads into `folder`, and returns them by their name in the bundle."""
    uv = _extract_uv(uv_wheel, folder)
    manager = manager_wheel.write_wheel(folder)
    for script in SCRIPTS:
        replace_file(folder / script, manager_wheel.script(script), mode=0o777)
    documents.write(folder / LABEL, label)
    replace_file(folder / LOCK, lockfile.dumps(lock, WHEELS).encode())
    top_level = {name: folder / name for name in (*SCRIPTS, LABEL, LOCK)}
    return {f"bin/{uv.name}": uv, f"{WHEELS}/{manager.name}": manager, **top_level}


def _resolve_tools(
    context: InstallContext, python: str, requirements: Sequence[str], purpose: str
) -> list[File]:
    """Returns the files that satisfy `requirements` on the target. `purpose` names what needs them."""
    try:
        with context.reporter.working(f"Resolving what {purpose} needs"):
            files = context.locker.companions(python, requirements)
    except BuildFault as fault:
        message = f"the packages that {purpose} needs are not available for {context.machine.system.platform}"
        raise TrainreadyError(message, details=fault.details, hint=fault.advice) from None
    return list(context.sized(lockfile.Lock(python, tuple(files))).files)


def _build_requirements(sdist: Path) -> list[str]:
    with suppress(tarfile.TarError, ValueError, KeyError), tarfile.open(sdist) as archive:
        for member in archive:
            if member.name.partition("/")[2] == "pyproject.toml" and (file := archive.extractfile(member)):
                return list(tomli.load(file)["build-system"]["requires"])
    return PLAIN_BUILD


def _require_disk_space(
    context: InstallContext, files: Sequence[File], llama: Sequence[Path], path: Path
) -> None:
    downloads = sum(map(context.wheelhouse.bytes_missing, files))
    size = OWN_BYTES + sum(file.size or 0 for file in files) + sum(each.stat().st_size for each in llama)
    hint = "free some space, or put the bundle or TRAINREADY_HOME on a larger drive; then run it again"
    disk_space.require_space([(path, size), (context.home.root, downloads)], hint)


def _label(context: InstallContext, selection: Selection, *, python_included: bool) -> Label:
    return Label(
        created=documents.now(),
        trainready=__version__,
        platform=context.machine.system.platform,
        gpus=selection.gpus,
        build=selection.candidate.build,
        backend=selection.candidate.backend,
        torch_version=selection.candidate.version,
        python=selection.lock.python,
        python_included=python_included,
        added=tuple(line for line in selection.added if not Requirement(line).url),  # a URL may hold a login
        not_included=selection.not_included,
    )


def _extract_uv(wheel: Path, folder: Path) -> Path:
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith((".data/scripts/uv", ".data/scripts/uv.exe")):
                program = folder / name.rpartition("/")[2]
                replace_file(program, archive.read(name), mode=0o777)
                return program
    raise TrainreadyError(f"{wheel.name} does not hold uv", hint="replace it in your mirror or wheelhouse")


def _copy_to_folder(files: Mapping[str, Path], folder: Path) -> None:
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
        if os.access(source, os.X_OK):
            with suppress(OSError):  # a FAT drive has no modes
                shutil.copymode(source, folder / name)
