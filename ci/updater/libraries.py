"""Proposes newer releases for the `tested` rows of companions.toml."""

from __future__ import annotations

import tempfile
from datetime import date
from pathlib import Path

from msgspec.structs import replace

from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.versions import numbers, within
from trainready.hardware.machine import System
from trainready.hardware.manifests import Manifests, Tested
from trainready.packages.lock.resolver import Resolver
from trainready.packages.lock.target import Target
from trainready.packages.sources.settings import IndexSettings
from trainready.packages.sources.uv import Uv

SYSTEM = System(os="linux", arch="x86_64", name="Linux", release="")


def with_new(known: Manifests, settings: IndexSettings, today: date) -> tuple[list[Tested], dict[str, str]]:
    """Returns the updated rows, and for each row that could not be checked the reason."""
    rows, unchecked = [], {}
    for row in known.tested:
        try:
            newest = _newest(row, known, settings)
        except TrainreadyError as error:
            one_line = " ".join(f"{error.message} {error.details}".split())
            unchecked[f"the tested versions `{row.id}`"] = one_line
            newest = row.versions
        packages = tuple(f"{name}=={newest[name]}" for name in row.versions)
        rows.append(row if packages == row.packages else replace(row, packages=packages, checked=today))
    return rows, unchecked


def _newest(row: Tested, known: Manifests, settings: IndexSettings) -> dict[str, str]:
    """Returns the newest supported releases that resolve together on the row's oldest Python."""
    python = min((each for each in known.base.pythons if within(each, row.python)), key=numbers)
    floors = [f"{name}>={version}" for name, version in row.versions.items()]
    with tempfile.TemporaryDirectory() as folder:
        uv = Uv(Home(Path(folder)), settings, Reporter())
        # Unlike an install, this must look past the first index that has the package.
        resolver = Resolver(uv, settings, Target(SYSTEM, python), Path(folder), newest_of_all_indexes=True)
        return resolver.pins([*known.base.packages, *floors], only_wheels=True, left_out=["torch"])
