"""Puts the user's own packages into a new generation, once its lock is installed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from trainready.core.errors import TrainreadyError
from trainready.env.build.constraints import ConstrainedInstaller
from trainready.env.build.context import InstallContext
from trainready.env.build.user_packages import Additions, carry
from trainready.env.inspect import contents, dependencies
from trainready.env.store.generation import Generation, Record
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate
from trainready.resolve.torch_siblings import is_paired


def _alien_siblings(additions: Additions | None, candidate: Candidate) -> Iterator[str]:
    """The torchvision or torchaudio that was compiled for another build of torch."""
    if additions is None or not candidate.label:
        return
    site = contents.site_packages(additions.generation.venv)
    for package in (each for each in additions.packages if each.name in TORCH_SIBLINGS):
        build = contents.read_build(site, package.name)
        label = (build.version if build else package.version).partition("+")[2]
        # One ROCm label covers several releases of torch.
        unpaired = package.name == "torchvision" and not is_paired(package.version, candidate.torchvision)
        if re.match("cpu|cu|rocm|xpu", label) and (label != candidate.label or unpaired):
            yield package.name


def restore_user_packages(
    context: InstallContext,
    generation: Generation,
    record: Record,
    additions: Additions | None,
    once: Sequence[str],
) -> None:
    if not (additions and additions.packages) and not record.request.added and not once:
        return
    site, warn = contents.site_packages(generation.venv), context.reporter.warn
    holder = ConstrainedInstaller(context, generation.python, generation.venv, record.candidate)
    for name in _alien_siblings(additions, record.candidate):
        additions = additions and replace(
            additions, packages=tuple(p for p in additions.packages if p.name != name)
        )
        try:
            holder.install_sibling(name)
        except TrainreadyError as error:
            warn(f"{name} is left out: {error.message}")
    anew, clashing = carry(additions, generation, record.python) if additions else ([], [])
    for package in clashing:
        warn(f"{package.title} is left out: it would overwrite files of the environment's own packages")
    for package in anew:
        try:
            holder.install([package.requirement])
        except TrainreadyError as error:
            warn(f"{package.title} could not be brought along ({error.message}); add it again")
    stack = record.candidate.requirements
    if record.request.added or once:
        holder.install([*record.request.added, *once, *stack])
    markers = dependencies.markers_for(record.python)
    lacking = {each.package.name for each in dependencies.unmet(contents.read_packages(site), markers)}
    if additions and (names := [name for name in additions.names if name in lacking]):
        try:
            holder.install([*names, *record.request.added, *stack])
        except TrainreadyError:
            warn(f"what {', '.join(names)} needs could not be installed; `trainready doctor` has the details")
