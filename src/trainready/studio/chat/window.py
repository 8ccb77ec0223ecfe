"""Prepares the part of a conversation that the page shows. A long one would take seconds to draw whole."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from trainready.studio.chat import markdown
from trainready.studio.chat.conversations import Chat, Turn

PAGE_TURNS = 20


class Window(NamedTuple):
    """The turns that the page asks for: by default, the latest page of them."""

    first: int | None = None
    end: int | None = None
    known_revision: int | None = None  # the page has these turns already, as of that revision


def part_of(chat: Chat, window: Window) -> dict[str, Any]:
    """Returns the window's turns. Within a revision only the last turn changes, so no other is resent."""
    count = len(chat.turns)
    end = min(window.end or count, count)
    first = window.first if window.first is not None and window.first < end else max(end - PAGE_TURNS, 0)
    first_sent = max(first, count - 1) if window.known_revision == chat.revision else first
    return {
        "setup": chat.setup,
        "revision": chat.revision,
        "count": count,
        "first": first,
        "end": end,
        "turns": [_for_page(chat.turns[index]) | {"index": index} for index in range(first_sent, end)],
    }


def _for_page(turn: Turn) -> dict[str, Any]:
    shown: dict[str, Any] = msgspec.to_builtins(msgspec.structs.replace(turn, other_versions=[]))
    del shown["other_versions"]
    for steps in shown["answers"].values():
        for step in steps:
            step["tree"] = markdown.tree(step["text"])
    return shown | {"versions": len(turn.other_versions) + 1}
