"""Copies a bundle's files into the home, so that a later repair needs neither the bundle nor a network."""

from __future__ import annotations

import shutil
from pathlib import Path

from msgspec.structs import replace

from trainready.bundle.layout import LLAMA, PYTHONS, WHEELS
from trainready.bundle.reading import Bundle
from trainready.core import disk_space
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.build.context import InstallContext
from trainready.hardware.machine import Machine
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources import inventory
from trainready.packages.sources.download import digest_of
from trainready.packages.sources.files import File
from trainready.packages.sources.settings import IndexSettings
from trainready_runtime.core.storage import staged_file


def offline_context(home: Home, machine: Machine, reporter: Reporter, bundle: Bundle) -> InstallContext:
    """Returns a context whose only source is the bundle, whatever the user's settings say."""
    settings = IndexSettings(no_index=True, wheelhouses=((bundle.folder / WHEELS).as_uri(),))
    context = InstallContext(home, machine, reporter, settings)
    context.uv.env["UV_PYTHON_INSTALL_MIRROR"] = (bundle.folder / PYTHONS).as_uri()
    return context


def import_wheels(context: InstallContext, bundle: Bundle) -> Lock:
    """Copies the bundle's files into the wheelhouse, and returns a lock of wheels that points there."""
    folder = context.home.wheelhouse
    folder.mkdir(exist_ok=True)
    with context.reporter.working("Copying the bundle's wheels"):
        wheels = [file for file in bundle.lock.files if file.is_wheel and not _is_in(folder, file)]
        new = [bundle.folder / WHEELS / file.filename for file in wheels]
        new += (bundle.folder / LLAMA).glob("[!.]*")  # llama.cpp's installer checks their hashes
        disk_space.require_space([(folder, sum(source.stat().st_size for source in new))])
        for source in new:
            _copy_into(folder, source)

    def imported(file: File) -> File:
        if file.is_wheel:
            return replace(file, url=(folder / file.filename).as_uri())
        # Built now, while the bundle's build requirements are available.
        wheel = context.locker.build(bundle.lock.python, bundle.folder / WHEELS / file.filename, folder)
        inventory.add(folder, wheel.name, digest_of(wheel).hexdigest())
        return File(file.name, file.version, wheel.as_uri())

    return replace(bundle.lock, files=tuple(map(imported, bundle.lock.files)))


def _copy_into(folder: Path, source: Path) -> None:
    path, sha256 = folder / source.name, digest_of(source).hexdigest()
    if path.is_file() and digest_of(path).hexdigest() == sha256:
        return
    inventory.require_replaceable(path)
    with staged_file(path) as staging:
        shutil.copyfile(source, staging)
        inventory.add(folder, path.name, sha256)


def _is_in(folder: Path, file: File) -> bool:
    path = folder / file.filename
    return path.is_file() and digest_of(path).hexdigest() == file.sha256
