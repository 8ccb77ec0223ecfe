"""Locks a candidate with as many of its profiles as resolve together. Its torch is the same whichever do."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from trainready.core.errors import BuildFault, TrainreadyError, Unreachable
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate
from trainready.resolve.profile_placement import without


def reason_of(error: TrainreadyError) -> str:
    """With uv's own explanation, on one line."""
    said = re.sub(r"(?s).*?No solution found when resolving dependencies:?\s*(cause:)?", "", error.details)
    said = " ".join(said.partition("\nhint:")[0].split())
    return f"{error.message} ({said[:300]}{'...' * (len(said) > 300)})" if said else error.message


def lock_with_profiles(
    candidate: Candidate, lock: Callable[[Candidate], Lock], first: Collection[str] = ()
) -> tuple[Candidate, Lock, dict[str, str]]:
    """Also returns why each of the others was left out. In a conflict, those in `first` stay."""
    names = sorted((each.name for each in candidate.profiles), key=lambda name: name not in first)
    try:
        return candidate, lock(candidate), {}
    except (BuildFault, Unreachable) as error:
        if candidate.bare and all(f" {name}" in error.details for name in names) and len(names) > 1:
            error.hint = "these profiles cannot share an environment; give each a `--name` of its own"
        if candidate.bare or not names:
            raise
        failed = error
    kept, apart = without(candidate, names), dict[str, str]()
    locked = lock(kept)
    for number, name in enumerate(names):
        attempt = without(candidate, [*apart, *names[number + 1 :]])
        try:
            if attempt.profiles == candidate.profiles:
                raise failed
            kept, locked = attempt, lock(attempt)
        except (BuildFault, Unreachable) as error:
            apart[name] = f"beside the rest, {reason_of(error)}"
    return kept, locked, apart
