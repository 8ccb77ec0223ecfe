"""Installs packages into an environment under constraints that pin its torch."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainready.core.errors import Command, Hint, TrainreadyError
from trainready.env import variables
from trainready.env.build.context import InstallContext
from trainready.env.inspect.contents import text_of
from trainready.hardware.manifests import load_manifests, matches
from trainready.packages.lock.locker import TRITON_NAMES
from trainready.packages.sources.settings import Source
from trainready.packages.sources.uv import UvFailed, index_variables
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate
from trainready.resolve.torch_siblings import best_first


class Conflict(TrainreadyError):
    """A requirement cannot be met together with the pinned packages."""


def is_pinned(name: str, candidate: Candidate) -> bool:
    """Returns whether a package is pinned: torch, Triton, or one that belongs to the build or a profile."""
    of_profiles = (pattern for each in candidate.profiles for pattern in each.own_packages)
    return matches(name, ("torch", *TRITON_NAMES, *candidate.own_packages, *of_profiles))


def write_constraints(folder: Path, versions: Mapping[str, str], candidate: Candidate) -> None:
    """Writes the constraints and excludes for pip and uv. torch's own metadata pins its dependencies."""
    pinned = {name: version for name, version in versions.items() if is_pinned(name, candidate)}
    # Packages ask for `triton` whatever the GPU, and it would land on top of this build's own.
    has_other_triton = "triton" not in pinned and any(matches(name, TRITON_NAMES) for name in pinned)
    blocked = ["triton"] if has_other_triton else []
    lines = [f"{name}=={version}\n" for name, version in pinned.items()] + [f"{name}<0\n" for name in blocked]
    (folder / variables.CONSTRAINTS).write_text("".join(lines), encoding="utf-8")
    excluded = "".join(f"{name}\n" for name in (*blocked, *candidate.left_out))
    (folder / variables.EXCLUDES).write_text(excluded, encoding="utf-8")


class ConstrainedInstaller:
    """Installs with uv, under the files that `write_constraints` wrote to `folder`."""

    def __init__(self, context: InstallContext, python: Path, folder: Path, candidate: Candidate) -> None:
        self.context = context
        self.python = python
        self.folder = folder
        self.candidate = candidate

    def changes(self, requirements: Sequence[str]) -> list[str]:
        """Returns the packages that an install would add or replace. Raises Conflict if it is impossible."""
        answer = json.loads(self._run(requirements, "--dry-run", "--output-format", "json"))
        return [change["name"] for change in answer["changes"]]

    def reinstall(self, requirement: str, name: str) -> None:
        self.context.uv.run("cache", "clean", "--force", name)  # the damaged file may be a link into it
        self._run([requirement], "--no-deps", "--reinstall-package", name)

    def install(self, requirements: Sequence[str]) -> None:
        changes = self.changes(requirements) if self.candidate.label else []
        # Pinned, or a requirement that they do not meet would swap in the default index's build.
        siblings = [self.install_sibling(name) for name in TORCH_SIBLINGS if name in changes]
        self._run([*requirements, *siblings])

    def install_sibling(self, name: str) -> str:
        """Installs the torchvision or torchaudio for this torch, and returns the requirement for it."""
        candidate, listings = self.candidate, self.context.listings
        if candidate.on_default_index:
            self._run([name])
            return name
        vendors = [] if listings.settings.no_index else [Source(listings.settings.mirrored(candidate.index))]
        devices, releases = "", tuple[str, ...]()
        if name == "torchvision":
            devices = candidate.device_extras
            # From the manifests, since a record from the first release does not list them.
            releases = load_manifests(self.context.home.manifests).torchvisions(candidate.torch)
        for source in (*listings.settings.user_sources, *vendors):
            offered = (file.version for file in listings.offered(source, name))
            indexes = [] if source.flat else [source.url]
            for version in best_first(offered, candidate.label, releases):
                with suppress(Conflict):  # PyTorch's own builds pin the torch that they are for
                    self._run([f"{name}[{devices}]=={version}"], indexes=indexes)
                    return f"{name}=={version}"
        raise Conflict(
            f"no source has {name} for {candidate.title}, and another build would not load",
            hint=f"check that {candidate.index} can be reached, or put its wheel in PIP_FIND_LINKS",
        )

    def _run(self, requirements: Sequence[str], *options: str, indexes: Sequence[str] = ()) -> str:
        settings = self.context.locker.reachable_settings()
        settings = replace(settings, extra_indexes=(*indexes, *settings.extra_indexes))
        arguments = ["--python", str(self.python), *options, "--constraints", variables.CONSTRAINTS]
        if settings.no_index:
            arguments.append("--no-index")
        if text_of(self.folder / variables.EXCLUDES):
            arguments += ["--excludes", variables.EXCLUDES]
        try:
            env = index_variables(settings)
            return self.context.uv.run(
                "pip", "install", *arguments, "--", *requirements, cwd=self.folder, env=env
            )
        except UvFailed as error:
            uv_output = [line for line in error.details.split("\n") if not line.startswith("Using Python ")]
            raise self._conflict("\n".join(uv_output)) from None

    def _conflict(self, details: str) -> Conflict:
        hint: Hint
        if re.search(r"\b(torch(vision|audio)?|triton)[<>=~!]", details):
            hint = ("try another version of it, or another torch: ", Command("install", "--torch", "VERSION"))
            return Conflict(
                f"a package cannot be installed beside {self.candidate.title}", details=details, hint=hint
            )
        hint = (
            f"check its name, or try another version; training needs {', '.join(self.candidate.requirements)}"
        )
        return Conflict(
            "a package was not found, or conflicts with the environment's packages",
            details=details,
            hint=hint,
        )
