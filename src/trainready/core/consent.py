"""How an operation asks its caller for permission, without knowing whether there is a terminal."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct


class Question(Struct, frozen=True):
    """A yes-or-no question.

    A destructive step deletes something, or changes a file that is not ours. It needs an explicit yes.
    Any other step goes ahead when there is nobody to ask.
    """

    text: str
    destructive: bool = True


Confirm = Callable[[Question], None]
"""Returns if the operation may go ahead, and raises a `TrainreadyError` to stop it."""
