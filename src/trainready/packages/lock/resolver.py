"""Runs uv's resolver for one target. It reads only metadata, so nothing large is downloaded."""

from __future__ import annotations

import re
import sys
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import tomli
import tomli_w
from msgspec.structs import replace

from trainready.core.errors import BuildFault
from trainready.packages.lock import lockfile
from trainready.packages.lock.target import Target
from trainready.packages.sources.files import File
from trainready.packages.sources.settings import IndexSettings
from trainready.packages.sources.uv import Uv, UvFailed, index_variables


class Resolver:
    def __init__(
        self,
        uv: Uv,
        settings: IndexSettings,
        target: Target,
        folder: Path,
        *,
        newest_of_all_indexes: bool = False,
    ) -> None:
        self.uv, self.settings, self.target, self.folder = uv, settings, target, folder
        self._strategy = {"UV_INDEX_STRATEGY": "unsafe-best-match"} if newest_of_all_indexes else {}
        self._bound: list[str] = []
        (folder / "bound").mkdir()

    def bind(self, file: File, metadata: bytes) -> None:
        """Makes uv use this file for its package.

        uv gets a stub wheel with only the metadata, so it needs neither the file's server nor its login.
        """
        stem = f"{file.name.replace('-', '_')}-{file.version}"
        with zipfile.ZipFile(self.folder / "bound" / f"{stem}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{stem}.dist-info/METADATA", metadata)
        if file.name not in self._bound:
            self._bound.append(file.name)

    def built(self, sdist: Path) -> Path:
        """Builds a source distribution into a wheel, the only sure way to learn its requirements."""
        output = self.folder / "built" / sdist.name
        self._run(f"{sdist.name} cannot be built", "build", "--wheel", sdist, "--out-dir", output)
        return next(output.glob("*.whl"))

    def pins(
        self,
        requirements: Sequence[str],
        *,
        only_wheels: bool,
        sdists: Sequence[str] = (),
        left_out: Sequence[str] = (),
        preferred: Mapping[str, str] | None = None,
    ) -> dict[str, str]:
        """Resolves the requirements, and returns each package's version.

        A `preferred` version is taken unless a requirement excludes it or no source has a wheel of it.
        """
        index = {"name": "bound", "url": (self.folder / "bound").as_uri(), "format": "flat", "explicit": True}
        project = {
            # uv honours a source only for a direct dependency.
            "project": {"name": "environment", "version": "0", "dependencies": [*requirements, *self._bound]},
            "tool": {"uv": {"sources": {name: {"index": "bound"} for name in self._bound}, "index": [index]}},
        }
        (self.folder / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
        # Plain output, since for a pylock.toml uv would download every file that has no hash.
        options = ["--only-binary=:all:", *(f"--no-binary={name}" for name in sdists)] if only_wheels else []
        if left_out:
            (self.folder / "excludes.txt").write_text("\n".join(left_out), encoding="utf-8")
            options += ["--excludes", "excludes.txt"]
        if preferred:  # uv keeps the versions that it finds in its output file
            lines = "".join(f"{name}=={version}\n" for name, version in preferred.items())
            (self.folder / "preferred.txt").write_text(lines, encoding="utf-8")
            options += ["--output-file", "preferred.txt"]
        output = self._compile("pyproject.toml", "--no-annotate", *options)
        return dict(re.findall(r"^([\w.-]+)==(\S+)", output, re.M))

    def files(self, pins: Mapping[str, str]) -> list[File]:
        """Returns the best file for each pinned version."""
        if not pins:
            return []
        lines = "".join(f"{name}==={version}\n" for name, version in pins.items())
        (self.folder / "pins.txt").write_text(lines, encoding="utf-8")
        output = self._compile("pins.txt", "--no-deps", "--format", "pylock.toml")
        offered = lockfile.packages_in(tomli.loads(output), self.folder)
        return [self.target.best(files) or files[0] for files in offered]

    def _compile(self, *arguments: str) -> str:
        command = ("pip", "compile", *arguments, "--no-header", *self.target.uv_arguments())
        return self._run("its packages cannot be resolved", *command)

    def _run(self, failure: str, *arguments: str | Path) -> str:
        # uv's own --no-index would shut out the bound files too, so an index with nothing in it stands in.
        settings = self.settings
        if settings.no_index:
            empty = self.folder / "empty"
            empty.mkdir(exist_ok=True)
            settings = replace(settings, default_index=empty.as_uri(), extra_indexes=())
        try:
            return self.uv.run(
                *(*arguments, "--python", sys.executable),
                cwd=self.folder,  # relative names, since uv splits some paths at spaces
                env=index_variables(settings) | self._strategy | self.target.uv_variables(),
            )
        except UvFailed as error:
            hint = "if pip's or uv's settings name a mirror or a wheelhouse, check that it has these packages"
            raise BuildFault(failure, details=error.details, hint=hint) from None
