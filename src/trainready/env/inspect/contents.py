"""Reads an environment's packages from their files. Nothing is imported, so it works when torch is broken."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.resolve.plan import Candidate


class Package(Struct, frozen=True, omit_defaults=True):
    """An installed package, from its `.dist-info` folder."""

    name: str
    version: str
    requires: tuple[str, ...] = ()
    installer: str = ""
    origin: str | None = None  # the URL that it was installed from, if not from an index
    requested: bool = False

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def requirement(self) -> str:
        """The requirement that reinstalls it, by URL if it had one: on an index the name may be taken."""
        return f"{self.name} @ {self.origin}" if self.origin else f"{self.name}=={self.version}"


class Build(Struct, frozen=True):
    """The content of `version.py` in torch or a sibling. The package's metadata may lack the local label."""

    version: str
    backend: str
    runtime: str | None

    @property
    def label(self) -> str:
        return self.version.partition("+")[2]


def site_packages(venv: Path) -> Path:
    patterns = ("lib/python3*/site-packages", "Lib/site-packages")
    return next((path for pattern in patterns for path in venv.glob(pattern)), venv / "lib/site-packages")


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def identity(info: Path) -> tuple[str, str]:
    """Returns the package's name and version from the name of its `.dist-info` folder."""
    name, _, version = info.name.removesuffix(".dist-info").partition("-")
    return normalized(name), version


def info_folders(site: Path) -> list[Path]:
    return sorted(site.glob("[!~]*.dist-info"))  # pip leaves `~orch` behind when it is interrupted


def installed_versions(site: Path) -> dict[str, str]:
    return dict(map(identity, info_folders(site)))


def text_of(path: Path) -> str:
    """Returns a file's text, or an empty string if it cannot be read."""
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace")
    return ""


def read_package(info: Path) -> Package:
    # importlib.metadata would take a fifth of the time that `doctor` has.
    headers = text_of(info / "METADATA").partition("\n\n")[0]
    origin = None
    with suppress(ValueError, KeyError, TypeError):
        direct = json.loads(text_of(info / "direct_url.json"))
        origin, vcs = str(direct["url"]), direct.get("vcs_info")
        origin = f"{vcs['vcs']}+{origin}@{vcs['commit_id']}" if vcs else origin
        origin += f"#subdirectory={direct['subdirectory']}" if "subdirectory" in direct else ""
    requires = tuple(re.findall(r"^Requires-Dist: *(.+)", headers, re.M))
    installer = text_of(info / "INSTALLER").strip()
    requested = installer == "pip" and (info / "REQUESTED").exists()  # uv marks every package so
    return Package(*identity(info), requires, installer, origin, requested)


def read_packages(site: Path) -> list[Package]:
    return [read_package(info) for info in info_folders(site)]


def read_build(site: Path, module: str = "torch") -> Build | None:
    values = dict(re.findall(r"^(\w+)[^=\n]*= *['\"]([^'\"]+)", text_of(site / module / "version.py"), re.M))
    if "__version__" not in values:
        return None
    for name, backend in (("hip", "rocm"), ("cuda", "cuda"), ("xpu", "xpu")):
        if name in values:
            return Build(values["__version__"], backend, values[name])
    return Build(values["__version__"], "cpu", None)


def torch_difference(version: str | None, build: Build | None, candidate: Candidate) -> str | None:
    """Describes how the installed torch differs from the planned one, or returns None."""
    if version is None:
        return "torch is not installed"
    if version != candidate.version and not (candidate.on_default_index and version == candidate.torch):
        return f"torch {version} is installed in place of {candidate.version}"
    # A version without a label can hide any build.
    planned = "cpu" if candidate.backend == "mps" else candidate.backend
    if build and build.backend != planned and ("+" not in version or build.backend != "cpu"):
        return f"the installed torch is a {build.backend} build, and the plan is for {candidate.backend}"
    return None


def wrong_torch(site: Path, candidate: Candidate) -> str | None:
    return torch_difference(installed_versions(site).get("torch"), read_build(site), candidate)
