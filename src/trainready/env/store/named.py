"""Named environments. Each has its own generations, and shares the home's downloads."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.env.store import state
from trainready.env.store.deleting import Kept, survey
from trainready.env.store.gc import DELETED, delete_generation
from trainready.env.store.generation import Generation, Record, generations, numbered
from trainready.env.store.home_layout import NOT_OURS
from trainready.env.store.links import unlink
from trainready.resolve.request import Request


def homes(home: Home) -> list[Home]:
    """Returns a `Home` for each named environment."""
    found = (home.under(folder.name) for folder in sorted(home.named.glob("*")))
    return [each for each in found if generations(each)]


def all_generations(home: Home) -> list[Generation]:
    """Returns the generations of the default environment and of all named ones."""
    return [each for place in (home.under(None), *homes(home)) for each in generations(place)]


def newest(home: Home) -> Generation | None:
    """Returns the active generation, or else one that waits for verification."""
    number = state.recovered_state(home).active
    return state.waiting_generation(home) if number is None else numbered(home, number)


def record_of(home: Home) -> Record | None:
    generation = newest(home)
    return generation.readable_record() if generation else None


def separate_profiles(home: Home, names: Iterable[str]) -> dict[str, str]:
    """Returns the profiles among `names` that already have their own environment, each with that reason."""
    records = {name: record_of(home.under(name)) for name in names if not home.name}
    requests = {name: record.request for name, record in records.items() if record}
    own = (name for name, request in requests.items() if request.for_profile and name in request.extras)
    return dict.fromkeys(own, "it is installed there already")


def disposable(home: Home, names: Iterable[str]) -> list[str]:
    """Returns the profiles whose own environment may be deleted, since the user has added nothing to it."""
    records = {name: record_of(home.under(name)) for name in separate_profiles(home, names)}
    requests = {name: record.request for name, record in records.items() if record}
    return [name for name, request in requests.items() if request.extras == (name,) and not request.added]


def remember(generation: Generation, request: Request) -> None:
    """Stores a changed request that needs no new generation."""
    record = generation.record()
    if record.request != request:
        documents.write(generation.record_file, replace(record, request=request))


def require_idle(home: Home, generations: Iterable[Generation]) -> None:
    """Refuses if a running program uses any of these generations."""
    if busy := next((each for each in generations if each.is_in_use()), None):
        name = f" of `{busy.folder.parents[1].name}`" if busy.folder.is_relative_to(home.named) else ""
        message = f"a running program is using environment {busy.number}{name}"
        raise TrainreadyError(message, hint="stop it, then run this command again")


def delete(home: Home) -> list[Kept]:
    """Deletes a named environment, and returns the user's files in its folder, which stay."""
    assert home.name
    require_idle(home, generations(home))
    home.state.unlink(missing_ok=True)
    unlink(home.current)
    for generation in generations(home):
        delete_generation(generation)
    return left_in(home.place)


def left_in(folder: Path) -> list[Kept]:
    """Returns the user's files in a folder whose generations were deleted, and removes empty folders."""
    found = survey(folder, lambda file: None if file.name == DELETED else NOT_OURS)
    found.files = [file for file in found.files if file.name != DELETED]
    return found.delete()
