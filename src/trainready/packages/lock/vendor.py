"""Binds torch and its vendor's other packages each to one file.

The default index has unrelated packages with the same names, which uv must never choose.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from trainready.core.errors import BuildFault
from trainready.hardware.manifests import matches
from trainready.packages.lock.resolver import Resolver
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File
from trainready.packages.sources.listing import Listings
from trainready.packages.sources.metadata import metadata_in, remote_metadata
from trainready.packages.sources.network import local_path
from trainready.packages.sources.settings import Source
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate
from trainready.resolve.torch_siblings import best_first


class VendorFiles:
    def __init__(
        self,
        resolver: Resolver,
        listings: Listings,
        wheelhouse: Wheelhouse,
        origins: Sequence[tuple[Sequence[str], Sequence[Source]]],
        torch_sources: Sequence[Source] = (),
    ) -> None:
        """`origins` pairs patterns of package names with the only sources that those may come from."""
        self.resolver, self.listings, self.wheelhouse = resolver, listings, wheelhouse
        self.origins, self.torch_sources = origins, torch_sources
        self.files: dict[str, File] = {}
        self._needs: dict[str, list[Requirement]] = {}
        self._followed: set[tuple[str, str]] = set()

    def sources_of(self, name: str) -> Sequence[Source] | None:
        """Returns the sources that a vendor's package may come from, or None for any other package."""
        return next((sources for patterns, sources in self.origins if matches(name, patterns)), None)

    def bind(self, file: File) -> None:
        """Makes this file the only one that uv may choose for its package."""
        file, metadata = self._with_metadata(file)
        self.files[file.name] = file
        self._needs[file.name] = _parsed(parse_email(metadata)[0].get("requires_dist", ()))
        self.resolver.bind(file, metadata)

    def follow(self, requirements: Iterable[str]) -> None:
        """Binds every vendor package that these requirements depend on, directly or not.

        The dependencies are read from the metadata, since their names change from release to release.
        """
        pending = deque((need, "") for need in _parsed(requirements))
        markers = self.resolver.target.markers()
        while pending:
            need, asked_by_extra = pending.popleft()
            name = canonicalize_name(need.name)
            if need.marker and not need.marker.evaluate(markers | {"extra": asked_by_extra}):
                continue
            # The default index has no version with a label, so uv could not resolve such a pin.
            labelled_sibling = name in TORCH_SIBLINGS and "+" in str(need.specifier)
            sources = self.torch_sources if labelled_sibling else self.sources_of(name)
            if name not in self.files and sources is not None:
                self.bind(self.find(need, sources))
            for extra in ("", *sorted(need.extras)):
                if name in self.files and (name, extra) not in self._followed:
                    self._followed.add((name, extra))
                    pending += ((each, extra) for each in self._needs[name])

    def find(self, need: Requirement, sources: Sequence[Source]) -> File:
        """Returns the newest matching file from the first source that has one."""
        for source in sources:
            files = self.listings.offered(source, need.name)
            versions = need.specifier.filter({file.version for file in files})
            for version in sorted(versions, key=Version, reverse=True):
                if file := self.resolver.target.best(each for each in files if each.version == version):
                    return file
        raise self._missing_error(f"{need.name}{need.specifier}", sources)

    def siblings(self, name: str, candidate: Candidate) -> list[File]:
        """Returns the torchvision or torchaudio files that may suit the candidate's torch, best first."""
        releases = candidate.torchvision if name == "torchvision" else ()
        files = [file for source in self.torch_sources for file in self.listings.offered(source, name)]
        versions = best_first((file.version for file in files), candidate.label, releases)
        wheels = [self.resolver.target.best(f for f in files if f.version == each) for each in versions]
        if not any(wheels):
            raise self._missing_error(f"a {name} for {candidate.title}", self.torch_sources)
        return [wheel for wheel in wheels if wheel]

    def _missing_error(self, lacking: str, sources: Sequence[Source]) -> BuildFault:
        for source in sources:
            if failure := self.listings.failure_of(source.url):
                return BuildFault(f"it needs {lacking}, and {failure.message}", hint=failure.hint)
        return BuildFault(
            f"its source lacks {lacking}",
            hint="add that package to your mirror or wheelhouse, if you use one",
        )

    def _with_metadata(self, file: File) -> tuple[File, bytes]:
        if not local_path(file.url):
            if file.is_wheel and (metadata := remote_metadata(self.listings.client, file)):
                return file, metadata
            file = self._download(file)
        path = self.wheelhouse.path_of(file)
        wheel: Path = path if file.is_wheel else self.resolver.built(path)
        if metadata := metadata_in(wheel):
            return file, metadata
        if not local_path(file.url):
            path.unlink()
        raise BuildFault(
            f"{file.filename} is missing or damaged",
            details=f"from {file.url}",
            hint="replace that file in your mirror or wheelhouse, then run it again",
        )

    def _download(self, file: File) -> File:
        """Downloads the file into the wheelhouse, where the install will find it."""
        file, reporter = self.wheelhouse.with_size(file), self.resolver.uv.reporter
        if file.is_wheel and not self.wheelhouse.path_of(file).is_file():
            reporter.say(f"Fetching all of {file.filename}, since its server gives no part of it")
        with reporter.working(f"Reading {file.filename}"):
            return self.wheelhouse.fetch(file, lambda name, done: None, threading.Event())


def _parsed(lines: Iterable[str]) -> list[Requirement]:
    parsed = []
    for line in lines:
        try:
            parsed.append(Requirement(line))
        except InvalidRequirement:
            continue  # uv reports it
    return parsed
