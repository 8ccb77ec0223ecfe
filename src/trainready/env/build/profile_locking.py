"""Locks a candidate with as many of its profiles as resolve together. Profiles never change its torch."""

from __future__ import annotations

from collections.abc import Callable, Collection

from trainready.core.errors import BuildFault, TrainreadyError, Unreachable
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate
from trainready.resolve.profile_placement import without


def reason_of(error: TrainreadyError) -> str:
    """Returns an error's message and uv's explanation, on one line."""
    explanation = error.details.rpartition("No solution found when resolving dependencies")[2]
    explanation = explanation.lstrip(": \n").removeprefix("cause:").partition("\nhint:")[0]
    explanation = " ".join(explanation.split())
    if len(explanation) > 300:
        explanation = f"{explanation[:300]}..."
    return f"{error.message} ({explanation})" if explanation else error.message


def lock_with_profiles(
    candidate: Candidate, lock: Callable[[Candidate], Lock], first: Collection[str] = ()
) -> tuple[Candidate, Lock, dict[str, str]]:
    """Returns the candidate with the profiles that resolve, its lock, and why each other one is excluded.

    In a conflict, the profiles in `first` are kept.
    """
    names = sorted((each.name for each in candidate.profiles), key=lambda name: name not in first)
    try:
        return candidate, lock(candidate), {}
    except (BuildFault, Unreachable) as error:
        if candidate.bare and all(f" {name}" in error.details for name in names) and len(names) > 1:
            error.hint = "these profiles cannot share an environment; give each a `--name` of its own"
        if candidate.bare or not names:
            raise
        failed = error
    kept, excluded_profiles = without(candidate, names), dict[str, str]()
    locked = lock(kept)
    for number, name in enumerate(names):
        attempt = without(candidate, [*excluded_profiles, *names[number + 1 :]])
        try:
            if attempt.profiles == candidate.profiles:
                raise failed
            kept, locked = attempt, lock(attempt)
        except (BuildFault, Unreachable) as error:
            excluded_profiles[name] = f"beside the rest, {reason_of(error)}"
    return kept, locked, excluded_profiles
