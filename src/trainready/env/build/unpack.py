"""Installs a lock's files with uv, each as soon as it is downloaded."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainready.core.errors import BuildFault
from trainready.env.build.context import InstallContext
from trainready.packages.lock import lockfile
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.files import File
from trainready.packages.sources.uv import UvFailed, index_variables


def unpack(
    context: InstallContext, python: Path, lock: Lock, also: Sequence[File] = (), *, reinstall: bool = False
) -> Lock:
    """Installs the lock and the files in `also`, and returns the lock with every hash.

    `reinstall` replaces installed packages, and clears them from uv's cache first.
    """
    if reinstall and lock.files:
        context.uv.run("cache", "clean", "--force", *lock.versions)
    options = ["--reinstall"] if reinstall else []
    arrived: list[File] = []
    with context.fetching(lock.files) as batches:
        for batch in batches:
            arrived += batch
            wheels = (*(file for file in batch if file.is_wheel), *also)
            _install(context, python, replace(lock, files=wheels), options)
            also = ()
    sdists = tuple(file for file in arrived if not file.is_wheel)
    _install(context, python, replace(lock, files=sdists), options)
    return replace(lock, files=tuple(arrived))


def _install(context: InstallContext, python: Path, lock: Lock, options: list[str]) -> None:
    if not lock.files:
        return
    home = context.home
    paths = [context.wheelhouse.path_of(file) for file in lock.files]
    local = tuple(replace(file, url=path.as_uri()) for file, path in zip(lock.files, paths, strict=True))
    home.scratch.mkdir(exist_ok=True)
    (home.scratch / "pylock.toml").write_text(lockfile.dumps(replace(lock, files=local)), encoding="utf-8")
    env, offline = {}, True
    if not lock.files[0].is_wheel:  # building it needs setuptools, from the wheelhouse or an index
        settings = context.locker.reachable_settings()
        own = (home.wheelhouse.as_uri(),) if home.wheelhouse.is_dir() else ()
        env = index_variables(replace(settings, wheelhouses=own + settings.wheelhouses))
        offline = settings.no_index
    arguments = ["--python", str(python), "-r", "pylock.toml", *options]
    if offline:
        arguments.append("--no-index")
    try:
        context.uv.run("pip", "install", *arguments, cwd=home.scratch, env=env)
    except UvFailed as error:
        for path in paths:  # with no hash from the index, only unpacking shows that a download is damaged
            if path.parent == home.wheelhouse and path.suffix == ".whl" and not _is_intact(path):
                path.unlink()
        raise BuildFault(
            "its packages could not be installed", details=error.details, hint=error.advice
        ) from None


def _is_intact(wheel: Path) -> bool:
    with suppress(zipfile.BadZipFile, zlib.error), zipfile.ZipFile(wheel) as archive:
        return archive.testzip() is None
    return False
