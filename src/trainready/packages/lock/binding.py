"""Resolves requirements, and binds each of the vendor's packages that they turn out to need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from trainready.core.errors import BuildFault
from trainready.packages.lock.vendor import VendorFiles
from trainready.packages.sources.files import File
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate

Resolve = Callable[[Sequence[str]], dict[str, str]]
"""Takes requirements, and returns each package's version."""
T = TypeVar("T")


def resolve_and_bind(
    vendor: VendorFiles, candidate: Candidate, requirements: Sequence[str], resolve: Resolve
) -> dict[str, str]:
    """Returns each package's version, once no package is left that should come from the vendor."""
    wanted = list(requirements)
    siblings = list(TORCH_SIBLINGS) if candidate.needs_own_siblings else []
    while True:
        pins = resolve(wanted)
        # Vendor packages that only other packages require, so they are not bound yet.
        unbound = [name for name in pins if name not in vendor.files and vendor.sources_of(name) is not None]
        asked = [name for name in siblings if name in pins]
        if not unbound and not asked:
            return pins
        for name in asked:
            siblings.remove(name)
            wanted.append(_bind_sibling(vendor, candidate, name, wanted, resolve))
        vendor.follow(unbound)


def torchvision_requirement(
    vendor: VendorFiles, candidate: Candidate, wanted: Sequence[str], resolve: Resolve
) -> str:
    """Returns a requirement for the torchvision that loads beside the candidate's torch."""
    if candidate.needs_own_siblings:
        return _bind_sibling(vendor, candidate, "torchvision", wanted, resolve)

    def accepted(requirement: str) -> str:
        resolve([*wanted, requirement])
        return requirement

    paired = [f"torchvision=={release}" for release in candidate.torchvision]
    return _first_without_fault(accepted, paired or ["torchvision"])


def _bind_sibling(
    vendor: VendorFiles, candidate: Candidate, name: str, wanted: Sequence[str], resolve: Resolve
) -> str:
    """Binds the best torchvision or torchaudio that the other packages accept. Returns its requirement."""

    def bind(file: File) -> str:
        vendor.bind(file)
        resolve([*wanted, f"{name}==={file.version}"])
        return file.version

    if name in vendor.files:
        version = vendor.files[name].version
    else:
        version = _first_without_fault(bind, vendor.siblings(name, candidate))
    extras = candidate.device_extras if name == "torchvision" else ""
    requirement = f"{name}[{extras}]==={version}"
    vendor.follow([requirement])
    return requirement


def _first_without_fault(attempt: Callable[[T], str], choices: Sequence[T]) -> str:
    """Returns the result of the first choice that works. If none does, raises the first one's fault."""
    faults = []
    for choice in choices:
        try:
            return attempt(choice)
        except BuildFault as fault:
            faults.append(fault)
    raise faults[0]
