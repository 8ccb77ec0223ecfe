"""JSON arrays and JSON Lines, read a row at a time, whichever the file's name says."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from trainready_runtime.data.records import (
    ROW_LIMIT,
    BadRow,
    Record,
    check_limits,
    is_conversation,
    is_message,
    too_deep,
    too_long,
)

_BLOCK = 2**16
_ROW_START = re.compile(r"[^\s,\ufeff]")  # files joined with `cat` keep their BOMs
_GROUP_KEY = re.compile(r"(conv(ersation)?|chat|thread|session|dialog(ue)?)([ _-]?id)?", re.IGNORECASE)


class Number(float):
    """Remembers its spelling, so that the answer `1.50` is not taught as `1.5`."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return members


# pandas writes an empty cell as NaN.
_DECODER = json.JSONDecoder(
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    object_pairs_hook=_without_repeats,
)


def unpacked(value: Any, what: str) -> Any:
    """A structure, also where it was stored as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        structure = _DECODER.decode(value)
    except (ValueError, RecursionError) as error:
        raise _explain(error, what) from error
    check_limits(structure)
    return structure


def read_json(file: TextIO, name: str) -> Iterator[Record]:
    scanner = _Scanner(file)
    in_array = False
    opened_at: str | None = None  # of an array that has no item yet
    conversation: Record | None = None  # an array of messages is one row
    messages: list[Any] = []
    while first := scanner.next_character():
        where = f"{name}, line {scanner.line}"
        if first == ("]" if in_array else "["):
            if conversation:
                yield conversation
            in_array = not in_array
            opened_at, conversation = where if in_array else None, None
            scanner.advance(scanner.position + 1)
            continue
        try:
            value = scanner.value()
        except (ValueError, RecursionError) as error:
            if in_array or scanner.skip_line().strip() == "{":  # nothing tells where the next row starts
                if in_array and isinstance(error, json.JSONDecodeError):
                    scanner.advance(error.pos)
                    where = f"{name}, line {scanner.line}"
                raise _explain(error, "the row").at(where) from error
            value = _explain(error, "the row")
        except BadRow as bad:
            raise bad.at(where) from bad
        if opened_at and _opens_conversation(value):
            messages = []
            conversation = Record(opened_at, {"messages": messages})
        opened_at = None
        if conversation:
            messages.append(value)
        elif value is not None:
            yield as_record(where, value)
    if in_array:
        cut_off = BadRow("the file ends before its closing `]`", "it may be cut off: copy or export it again")
        raise cut_off.at(f"{name}, line {scanner.line}")


def as_record(where: str, value: Any) -> Record:
    if isinstance(value, dict | BadRow):
        return Record(where, value)
    if is_conversation(value):
        return Record(where, {"messages": value})
    hint = 'write it as `{"text": ...}`, `{"messages": [...]}` or the like'
    return Record(where, BadRow("the row is no JSON object", hint))


def _opens_conversation(value: Any) -> bool:
    """Messages that name their conversation are a table of many conversations."""
    return is_message(value) and not any(map(_GROUP_KEY.fullmatch, value))


def _explain(error: Exception, what: str) -> BadRow:
    if isinstance(error, RecursionError):
        return too_deep()
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return BadRow(f"{what} is not valid JSON ({reason})", "correct it")


class _Scanner:
    """A window on the file that grows to hold one value."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.position = 0
        self.line = 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def next_character(self) -> str:
        while not (found := _ROW_START.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self._read_on():
                return ""
        self.advance(found.start())
        return found[0]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only an error in the last line may be the window's doing.
                if self.text.find("\n", error.pos) >= 0:
                    raise
                if len(self.text) - self.position > ROW_LIMIT:
                    raise too_long() from error
                if not self._read_on():
                    raise
            else:
                self.advance(end)
                return value

    def skip_line(self) -> str:
        start, end = self.position, self.text.find("\n", self.position)
        self.advance(end if end >= 0 else len(self.text))
        if end < 0:
            self.line += self.file.readline(ROW_LIMIT).count("\n")
        return self.text[start : self.position]

    def _read_on(self) -> bool:
        held = len(self.text) - self.position
        if more := self.file.read(min(max(held, _BLOCK), ROW_LIMIT + 1 - held)):
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
