"""Removes trainready and everything that it installed."""

from __future__ import annotations

from trainready.core.consent import Confirm, Question
from trainready.core.home import Home
from trainready.env.store.deleting import Kept
from trainready.selfinstall import removal


def uninstall(home: Home, confirm: Confirm) -> list[Kept] | None:
    """Returns the user's files in the home, which are kept, or None if nothing was installed."""
    if not home.marker.exists():
        return None
    confirm(Question(f"Remove trainready and its environments from {home.root}?"))
    return removal.uninstall(home)
