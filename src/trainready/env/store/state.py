"""Stores which generation is active. Install and rollback both end by replacing this one small file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import BadInput, Command, Damaged, TrainreadyError
from trainready.core.home import Home
from trainready.core.storage import LockBusy, try_lock
from trainready.env.store import external_venv, links, notebooks
from trainready.env.store.generation import REBUILD, Generation, generations, numbered

LOCK_WAIT_SECONDS = 3


class State(Struct, frozen=True):
    """The content of `state.json`: generation numbers."""

    active: int | None = None
    previous: int | None = None


def read_state(home: Home) -> State:
    if not home.state.exists():
        return State()
    return documents.read(home.state, State, Damaged, REBUILD)


def recovered_state(home: Home) -> State:
    """Returns the stored state or, if that is damaged or lost, infers it from the link and the evidence."""
    with suppress(Damaged):
        stored = read_state(home)
        if stored.active is not None and numbered(home, stored.active).folder.exists():
            return stored
    verified = [each for each in generations(home) if each.record_file.exists() and each.is_verified()]
    verified = [each for each in verified if each != waiting_generation(home)]
    if not verified:
        return State()
    # The one that the link leads to was active, or else the newest.
    *others, active = sorted(verified, key=lambda each: each.venv.resolve() == home.current.resolve())
    fallbacks = [each.number for each in others if each.is_fallback()]
    return State(active.number, fallbacks[-1] if fallbacks else None)


def active_generation(home: Home) -> Generation:
    """Returns the active generation, or raises an error that says how to get one."""
    number = read_state(home).active
    if number is not None:
        return numbered(home, number)
    if recovered_state(home).active is not None:
        raise Damaged(f"{home.state} is gone", hint=REBUILD)
    if waiting := waiting_generation(home):
        message = f"environment {waiting.number} is installed, and has not passed verification yet"
        raise TrainreadyError(message, hint=Command("verify"))
    if home.name:
        raise BadInput(f"there is no environment named `{home.name}`", hint=(Command("list"), " shows them"))
    raise TrainreadyError(f"no environment is installed in {home.root}", hint=Command("install"))


def waiting_generation(home: Home) -> Generation | None:
    """Returns a finished generation that was never activated, after an interruption or a machine's fault."""
    newest = next((each for each in reversed(generations(home)) if each.record_file.exists()), None)
    return newest if newest and (newest.folder / "waiting").exists() else None


def mark_waiting(generation: Generation) -> None:
    (generation.folder / "waiting").touch()


def activate(home: Home, generation: Generation) -> None:
    """Makes a generation the active one, and keeps the previous one for `rollback`."""
    old = recovered_state(home)
    earlier = (number for number in (old.active, old.previous) if number not in (None, generation.number))
    previous = next((number for number in earlier if number and numbered(home, number).is_fallback()), None)
    documents.write(home.state, State(generation.number, previous))
    for each in generations(home):
        (each.folder / "waiting").unlink(missing_ok=True)
    links.point(home.current, generation.venv)
    if notebooks.is_registered(home) and not links.leads_to(home.current, generation.venv):
        notebooks.register(home, generation.venv)  # with no link, the kernel names the generation itself
    if generation.venv != generation.folder:
        external_venv.link_active(generation.venv)


def claim(home: Home) -> None:
    """Marks a new or empty folder as a home. Refuses one that has other files under our names."""
    if home.marker.exists():
        return
    if theirs := next((path for path in home.contents if os.path.lexists(path)), None):
        raise BadInput(f"{theirs} was not made by trainready", hint="set TRAINREADY_HOME to a new folder")
    home.root.mkdir(parents=True, exist_ok=True)
    home.marker.touch()


@contextmanager
def exclusive(home: Home) -> Iterator[None]:
    """Holds the home's lock, which every change to the home needs. Fails if it is not free within seconds."""
    from trainready.env.store import downloads

    claim(home)
    try:
        lock = try_lock(home.lock, wait=LOCK_WAIT_SECONDS)
    except LockBusy:
        message = f"another trainready is already at work in {home.root}"
        raise TrainreadyError(
            message, hint=("let it finish, then run ", Command("list"), ", or this command again")
        ) from None
    with lock:
        downloads.update_record(home)
        yield
