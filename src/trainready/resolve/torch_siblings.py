"""Chooses the torchvision and torchaudio that go with a build of torch.

AMD's torchvision does not name the torch that it was compiled for, and one ROCm label covers several releases
of torch. So a resolver cannot pair them, and the manifests' `release` rows do.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from trainready.core.versions import numbers


def is_paired(version: str, releases: Sequence[str]) -> bool:
    """Returns whether the version is one of `releases` or a pre-release of one. If none are given, any is."""
    return not releases or numbers(version)[:3] in map(numbers, releases)


def best_first(versions: Iterable[str], label: str, releases: Sequence[str] = ()) -> list[str]:
    """Returns the versions that match torch's label and `releases`, in that order or else newest first."""
    from packaging.version import Version  # slow to import, and `doctor` does without

    fitting = {each for each in versions if each.partition("+")[2] == label and is_paired(each, releases)}
    newest_first = sorted(fitting, key=Version, reverse=True)
    if not releases:
        return newest_first
    order = [numbers(release) for release in releases]
    return sorted(newest_first, key=lambda each: order.index(numbers(each)[:3]))
