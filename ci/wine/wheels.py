"""The Windows wheels that the manifests and pyproject.toml ask for. Nothing under Wine uses the network."""

from __future__ import annotations

import shutil
from pathlib import Path

import tomli

from trainready.bundle import selection
from trainready.cli.render.progress import ConsoleReporter
from trainready.core.home import Home
from trainready.env.build.context import InstallContext
from trainready.hardware.detect.presets import preset_machine
from trainready.hardware.manifests import load_manifests
from trainready.packages.sources.settings import IndexSettings
from trainready.packages.sources.uv import Uv
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

from .prefix import PYTHON_VERSION

REPOSITORY = Path(__file__).parents[2]
TEST_TOOLS = ("pytest", "pytest-timeout", "hypothesis")


def gather(folder: Path, cache: Path) -> None:
    """Fills `folder` anew with the wheels of a CPU environment, the manager, studio and pytest.

    They are resolved as for a new user: no pip or uv settings are read, and no vendor's index is asked.
    """
    empty_mirror = cache / "empty-mirror"
    empty_mirror.mkdir(parents=True, exist_ok=True)
    manifests = load_manifests(None)
    machine = preset_machine("cpu-windows", manifests)
    context = InstallContext(
        Home(cache), machine, ConsoleReporter(), IndexSettings(mirror=empty_mirror.as_uri())
    )

    plan = resolve(machine, Request(), manifests)
    environment = selection.of_plan(context, plan, manifests, live=False, python=PYTHON_VERSION)
    manager = context.locker.companions(PYTHON_VERSION, [*_manager_requirements(), *TEST_TOOLS])

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for file in (*context.fetched(environment.lock.files), *context.fetched(manager)):
        if not (folder / file.filename).exists():
            (folder / file.filename).hardlink_to(context.wheelhouse.path_of(file))


def build_manager(folder: Path, cache: Path) -> Path:
    """Builds this checkout's wheel, as a release does."""
    shutil.rmtree(folder, ignore_errors=True)
    Uv(Home(cache), IndexSettings(), ConsoleReporter()).run(
        "build", "--wheel", "--out-dir", folder, REPOSITORY
    )
    return next(folder.glob("trainready-*.whl"))


def _manager_requirements() -> list[str]:
    project = tomli.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [*project["dependencies"], *project["optional-dependencies"]["studio"]]
