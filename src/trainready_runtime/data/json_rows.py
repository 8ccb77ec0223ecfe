"""Reads JSON arrays and JSON Lines a row at a time, whatever the file's extension."""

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
    """A float that keeps its spelling, so that the answer `1.50` is not trained as `1.5`."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is given twice")
    return members


# pandas writes an empty cell as NaN.
_DECODER = json.JSONDecoder(
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else Number(name),
    object_pairs_hook=_reject_duplicate_keys,
)


def parse_json(value: Any, what: str) -> Any:
    """Parses a string as JSON, and returns any other value as it is. `what` names it in errors."""
    if not isinstance(value, str):
        return value
    try:
        structure = _DECODER.decode(value)
    except (ValueError, RecursionError) as error:
        raise _as_bad_row(error, what) from error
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
            opened_at = where if in_array else None
            conversation = None
            scanner.advance(scanner.position + 1)
            continue
        try:
            value = scanner.value()
        except (ValueError, RecursionError) as error:
            if in_array or scanner.skip_line().strip() == "{":  # nothing tells where the next row starts
                if in_array and isinstance(error, json.JSONDecodeError):
                    scanner.advance(error.pos)
                    where = f"{name}, line {scanner.line}"
                raise _as_bad_row(error, "the row").at(where) from error
            value = _as_bad_row(error, "the row")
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
    return Record(where, BadRow("the row is not a JSON object", hint))


def _opens_conversation(value: Any) -> bool:
    """Returns whether an array that starts with `value` is one conversation.

    If the message has a conversation ID, the array is a table of many.
    """
    return is_message(value) and not any(map(_GROUP_KEY.fullmatch, value))


def _as_bad_row(error: Exception, what: str) -> BadRow:
    if isinstance(error, RecursionError):
        return too_deep()
    reason = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
    return BadRow(f"{what} is not valid JSON ({reason})", "correct it")


class _Scanner:
    """A buffer over the file that grows until it holds one whole value."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.position = 0
        self.line = 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def next_character(self) -> str:
        """Skips white space and commas, and returns the next character, or "" at the end."""
        while not (found := _ROW_START.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self._read_more():
                return ""
        self.advance(found.start())
        return found[0]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so only an error in the last line may be due to the buffer's end.
                if self.text.find("\n", error.pos) >= 0:
                    raise
                if len(self.text) - self.position > ROW_LIMIT:
                    raise too_long() from error
                if not self._read_more():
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

    def _read_more(self) -> bool:
        buffered = len(self.text) - self.position
        if more := self.file.read(min(max(buffered, _BLOCK), ROW_LIMIT + 1 - buffered)):
            self.text, self.position = self.text[self.position :] + more, 0
        return bool(more)
