"""Installs packages into an environment with its torch held."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainready.core.errors import TrainreadyError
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
    pass


def is_held(name: str, candidate: Candidate) -> bool:
    theirs = (pattern for each in candidate.profiles for pattern in each.own_packages)
    return matches(name, ("torch", *TRITON_NAMES, *candidate.own_packages, *theirs))


def write_constraints(folder: Path, versions: Mapping[str, str], candidate: Candidate) -> None:
    """The files that pip and uv are pointed to. torch's own metadata holds the rest of its family."""
    held = {name: version for name, version in versions.items() if is_held(name, candidate)}
    # Packages ask for `triton` whatever the GPU, and it would land on top of this build's own.
    rivals = ["triton"] if "triton" not in held and any(matches(name, TRITON_NAMES) for name in held) else []
    lines = [f"{name}=={version}\n" for name, version in held.items()] + [f"{name}<0\n" for name in rivals]
    (folder / variables.CONSTRAINTS).write_text("".join(lines), encoding="utf-8")
    excluded = "".join(f"{name}\n" for name in (*rivals, *candidate.left_out))
    (folder / variables.EXCLUDES).write_text(excluded, encoding="utf-8")


class ConstrainedInstaller:
    def __init__(self, context: InstallContext, python: Path, folder: Path, candidate: Candidate) -> None:
        """`folder` has the files of `write_holds`."""
        self.context, self.python, self.folder = context, python, folder
        self.candidate = candidate

    def changes(self, requirements: Sequence[str]) -> list[str]:
        """The names that an install would add or replace. Raises where it cannot be done."""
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
            devices = ",".join(f"device-{device}" for device in candidate.devices)
            # Not the candidate's own: an older environment has none on record.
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
            hint=f"see that {candidate.index} can be reached, or put its wheel in PIP_FIND_LINKS",
        )

    def _run(self, requirements: Sequence[str], *options: str, indexes: Sequence[str] = ()) -> str:
        settings = self.context.locker.reachable_settings()
        settings = replace(settings, extra_indexes=(*indexes, *settings.extra_indexes))
        arguments = ["--python", str(self.python), *options, "--constraints", variables.CONSTRAINTS]
        arguments += ["--no-index"] if settings.no_index else []
        arguments += ["--excludes", variables.EXCLUDES] if text_of(self.folder / variables.EXCLUDES) else []
        try:
            env = index_variables(settings)
            return self.context.uv.run(
                "pip", "install", *arguments, "--", *requirements, cwd=self.folder, env=env
            )
        except UvFailed as error:
            raise self._conflict(re.sub(r"^Using Python .*\n", "", error.details, flags=re.M)) from None

    def _conflict(self, details: str) -> Conflict:
        if re.search(r"\b(torch(vision|audio)?|triton)[<>=~!]", details):
            hint = "try another version of it, or another torch: `trainready install --torch VERSION`"
            return Conflict(
                f"that cannot be installed beside {self.candidate.title}", details=details, hint=hint
            )
        hint = (
            f"check its name, or try another version; training needs {', '.join(self.candidate.requirements)}"
        )
        return Conflict(
            "that cannot be had, or conflicts with the environment's packages", details=details, hint=hint
        )
