"""Finds a Python for an environment: one that is installed or, failing that, one that uv can fetch."""

from __future__ import annotations

import json
import platform
import sys
import sysconfig
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from trainready.core import process
from trainready.core.errors import BuildFault, TrainreadyError
from trainready.hardware.machine import System
from trainready.packages.sources.uv import Uv
from trainready.resolve.plan import Candidate

HAS_HEADERS = (
    "import os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path('include') + '/Python.h'))"
)


class Python(Struct, frozen=True):
    version: str
    path: str

    @property
    def minor(self) -> str:
        return ".".join(self.version.split(".")[:2])

    def has_headers(self) -> bool:
        return process.run([self.path, "-I", "-c", HAS_HEADERS]).ok


class Pythons:
    def __init__(self, uv: Uv, system: System, translated: bool) -> None:
        self.uv, self.system, self.translated = uv, system, translated
        self._unfetchable: dict[str, TrainreadyError] = {}

    def installed(self, minors: Sequence[str], candidate: Candidate, *, whole: bool = False) -> Python | None:
        """Returns the best installed Python. With `whole`, a GPU build's must have its C headers."""
        # Triton compiles a launcher against Python.h, which distributions put in a package of its own.
        needs_headers = whole and candidate.backend != "cpu" and candidate.triton is not None

        def suits(python: Python) -> bool:
            wanted = python.minor in minors and python.version not in candidate.bad_pythons
            return wanted and (not needs_headers or python.has_headers())

        if (own := self._own()) and suits(own):
            return own
        return min(
            filter(suits, self._installed), key=lambda python: minors.index(python.minor), default=None
        )

    def choose(self, minors: Sequence[str], candidate: Candidate) -> Python:
        """Prefers an installed Python with headers, then a downloaded one, then one without headers."""
        found = self.installed(minors, candidate, whole=True) or self._fetch(minors[0])
        if found := found or self.installed(minors, candidate):
            return found
        raise BuildFault(
            f"{candidate.title} needs Python {' or '.join(minors)}; none is installed, and "
            "none could be fetched",
            details=self._unfetchable[minors[0]].details,
            hint=f"install Python {minors[0]} with your system's package manager, then run it again",
        )

    def _own(self) -> Python | None:
        """Returns the manager's own base interpreter if it is usable, which saves a search."""
        usual = sys.implementation.name == "cpython" and not sysconfig.get_config_var("Py_GIL_DISABLED")
        if self.translated or not usual or sys.maxsize < 2**32:
            return None
        return Python(
            platform.python_version(), str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
        )

    @cached_property
    def _installed(self) -> list[Python]:
        found = json.loads(
            self.uv.run("python", "list", "--only-installed", "--all-arches", "--output-format", "json")
        )
        wanted = ("cpython", "default", self.system.arch)
        return [
            Python(each["version"], str(Path(each["path"]).absolute()))
            for each in found
            if (each["implementation"], each["variant"], each["arch"]) == wanted
        ]

    def archive_url(self, minor: str) -> str | None:
        """Returns the URL from which uv would download that Python for this system."""
        everywhere = ("--only-downloads", "--all-platforms", "--all-arches", "--output-format", "json")
        listing = self.uv.run(
            "python", "list", *everywhere, self._key(minor), env={"UV_PYTHON_DOWNLOADS": "manual"}
        )
        for each in json.loads(listing):
            if each["key"] == self._key(each["version"]):
                mirror = self.uv.env["UV_PYTHON_INSTALL_MIRROR"].rstrip("/")
                return "/".join([mirror, *each["url"].split("/")[-2:]])
        return None

    def _key(self, version: str) -> str:
        os_name = self.system.platform.partition("-")[0]
        return f"cpython-{version}-{os_name}-{self.system.arch}-{'gnu' if os_name == 'linux' else 'none'}"

    def _fetch(self, minor: str) -> Python | None:
        if minor in self._unfetchable:
            return None
        key = self._key(minor)
        try:
            with self.uv.reporter.working(f"Fetching Python {minor}"):
                self.uv.run("python", "install", "--no-bin", "--no-registry", key)
                path = self.uv.run("python", "find", "--managed-python", "--no-project", key).strip()
        except TrainreadyError as error:
            self._unfetchable[minor] = error
            return None
        return Python(minor, path)
