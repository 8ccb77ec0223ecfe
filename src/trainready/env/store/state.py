"""Which generation is active. Install and rollback both end by replacing this one small file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import BadInput, Damaged, TrainreadyError
from trainready.core.home import Home
from trainready.core.storage import LockBusy, try_lock
from trainready.env.store import external_venv, links, notebooks
from trainready.env.store.generation import Generation, generations, numbered

LOCK_WAIT_SECONDS = 3


class State(Struct, frozen=True):
    active: int | None = None
    previous: int | None = None


def read_state(home: Home) -> State:
    if not home.state.exists():
        return State()
    return documents.read(home.state, State, Damaged, "trainready doctor --fix")


def recovered_state(home: Home) -> State:
    """The stored state or, where that is damaged or lost, what the link and the evidence say it was."""
    with suppress(Damaged):
        stored = read_state(home)
        if stored.active is not None and numbered(home, stored.active).folder.exists():
            return stored
    verified = [each for each in generations(home) if each.record_file.exists() and each.is_verified()]
    verified = [each for each in verified if each != waiting_generation(home)]
    verified.sort(key=lambda each: each.venv.resolve() == home.current.resolve())
    earlier = [each for each in verified[:-1] if each.is_fallback()]
    return State(*(each.number for each in verified[-1:] + earlier[-1:]))


def active_generation(home: Home) -> Generation:
    if (number := read_state(home).active) is not None:
        return numbered(home, number)
    if recovered_state(home).active is not None:
        raise Damaged(f"{home.state} is gone", hint="trainready doctor --fix")
    if waiting := waiting_generation(home):
        message = f"environment {waiting.number} is installed, and has not passed verification yet"
        raise TrainreadyError(message, hint="trainready verify")
    if home.name:
        raise BadInput(f"there is no environment named `{home.name}`", hint="`trainready list` shows them")
    raise TrainreadyError(f"no environment is installed in {home.root}", hint="trainready install")


def waiting_generation(home: Home) -> Generation | None:
    """A finished generation that a fault of the machine, or an interruption, kept from being activated."""
    newest = next((each for each in reversed(generations(home)) if each.record_file.exists()), None)
    return newest if newest and (newest.folder / "waiting").exists() else None


def mark_waiting(generation: Generation) -> None:
    (generation.folder / "waiting").touch()


def activate(home: Home, generation: Generation) -> None:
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
    if home.marker.exists():
        return
    if theirs := next((path for path in home.contents if os.path.lexists(path)), None):
        raise BadInput(f"{theirs} was not made by trainready", hint="set TRAINREADY_HOME to a new folder")
    home.root.mkdir(parents=True, exist_ok=True)
    home.marker.touch()


@contextmanager
def exclusive(home: Home) -> Iterator[None]:
    """Held by whatever changes the home. The system releases it when a process is killed."""
    from trainready.env.store import downloads

    claim(home)
    try:
        lock = try_lock(home.lock, wait=LOCK_WAIT_SECONDS)
    except LockBusy:
        message = f"another trainready is already at work in {home.root}"
        raise TrainreadyError(
            message, hint="let it finish, then run `trainready list`, or this command again"
        ) from None
    with lock:
        downloads.update_record(home)
        yield
