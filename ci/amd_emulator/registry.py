"""Which function executes which instruction."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .assembly import Instruction
from .errors import Unsupported
from .state import Waves

Handler = Callable[[Waves, Instruction], None]


@dataclass(frozen=True)
class _Entry:
    pattern: re.Pattern[str]
    modifiers: frozenset[str]
    handler: Handler


_ENTRIES: list[_Entry] = []


def executes(pattern: str, modifiers: Iterable[str] = ()) -> Callable[[Handler], Handler]:
    """Registers a function for the instructions whose whole name matches.

    A modifier that is not listed is refused, since ignoring it could give a wrong result.
    """

    def register(handler: Handler) -> Handler:
        _ENTRIES.append(_Entry(re.compile(pattern), frozenset(modifiers), handler))
        return handler

    return register


def one_of(names: Iterable[str]) -> str:
    """A pattern for any of these."""
    return f"({'|'.join(names)})"


def handler_for(instruction: Instruction) -> Handler:
    entry = _entry_for(instruction.name)
    if unknown := instruction.modifiers.keys() - entry.modifiers:
        raise Unsupported(f"the modifier `{min(unknown)}` of `{instruction.name}`")
    return entry.handler


@functools.cache
def _entry_for(name: str) -> _Entry:
    entries = [entry for entry in _ENTRIES if entry.pattern.fullmatch(name)]
    if not entries:
        raise Unsupported(f"the instruction `{name}`")
    assert len(entries) == 1, f"{name} matches {[entry.handler.__name__ for entry in entries]}"
    return entries[0]
