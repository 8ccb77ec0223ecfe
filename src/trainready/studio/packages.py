"""Installs the `studio` extra beside the manager on first use."""

from __future__ import annotations

import hashlib
import site
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from trainready.core.errors import TrainreadyError, Unreachable
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.storage import locked
from trainready.packages.sources.settings import read_settings
from trainready.packages.sources.uv import Uv, UvFailed, index_variables
from trainready_runtime.core.storage import staged_directory


def wanted() -> list[Requirement]:
    """Returns the requirements that only the `studio` extra has."""
    declared = map(Requirement, metadata.requires("trainready") or ())
    return [
        Requirement(f"{each.name}{each.specifier}")
        for each in declared
        if each.marker and each.marker.evaluate({"extra": "studio"}) and not each.marker.evaluate()
    ]


def _is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def provide(home: Home, store: Path, reporter: Reporter) -> None:
    """Makes the extra's packages importable, installing them if necessary."""
    requirements = wanted()
    if all(map(_is_installed, requirements)):
        return
    folder = installed(list(map(str, requirements)), home, store, reporter)
    sys.path.insert(0, str(folder))  # first, since they were resolved as one whole
    site.addsitedir(str(folder))  # pywin32 needs its .pth file read


def installed(requirements: list[str], home: Home, store: Path, reporter: Reporter) -> Path:
    """Returns a folder under `store` that has these requirements, installing them on the first call."""
    identity = [*requirements, sys.implementation.cache_tag, sysconfig.get_platform()]
    folder = store / hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    store.mkdir(exist_ok=True)
    with locked(store / "lock", reporter.say, "installing studio's server"):
        if folder.is_dir():
            return folder
        settings = read_settings()
        options = ["--python", sys.executable, "--only-binary", ":all:", "--compile-bytecode"]
        if settings.no_index:
            options.append("--no-index")
        try:
            with (
                reporter.working("Installing studio's server, this once"),
                staged_directory(folder) as staging,
            ):
                argv = ["pip", "install", "--target", str(staging), *options, *requirements]
                Uv(home, settings, reporter).run(*argv, env=index_variables(settings))
        except (Unreachable, UvFailed) as error:
            names = " ".join(f'"{each}"' for each in requirements)
            offline = f"name in PIP_FIND_LINKS a folder that `pip download {names}` has filled"
            hint = f"run it again with a network, or {offline}; every other command works without them"
            message = f"studio needs a few packages on first use, and cannot get them: {error.message}"
            raise TrainreadyError(message, details=error.details, hint=hint) from None
    return folder
