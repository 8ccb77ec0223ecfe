"""What every reader yields, and the limits that hold for all formats."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainready_runtime.core.errors import Failure

ROW_LIMIT = 2**24  # characters: some four million tokens
DEPTH_LIMIT = 64
SPEAKERS = {"system", "developer", "user", "human", "assistant", "gpt", "model", "bot"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRow(Exception):
    """A row that cannot be read. The caller that knows the file and the line adds them with `at`."""

    def __init__(self, problem: str, hint: str = "correct the row") -> None:
        super().__init__(problem)
        self.problem = problem
        self.hint = hint

    def at(self, where: str) -> Failure:
        return input_error(f"{where}: {self.problem}", self.hint)


@dataclass(frozen=True)
class Document:
    """A text file, which may be larger than memory."""

    blocks: Iterator[str]


class Record(NamedTuple):
    """One item from a reader. `where` names its place, such as `data.jsonl, line 3`."""

    where: str
    content: dict[str, Any] | Document | BadRow


def input_error(cause: str, hint: str) -> Failure:
    return Failure(cause, blame="input", hint=hint)


def too_long() -> BadRow:
    hint = (
        'split it into several rows; if it wraps the rows, as `{"data": [...]}` does, keep only the `[...]`'
    )
    return BadRow(f"the row is longer than {ROW_LIMIT:,} characters", hint)


def too_deep() -> BadRow:
    return BadRow(f"the row is nested more than {DEPTH_LIMIT} levels deep")


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_empty_row(record: Record) -> bool:
    return isinstance(record.content, dict) and all(map(is_blank, record.content.values()))


def is_message(value: object) -> bool:
    """Returns whether a value is an object with a known `role` or `from`."""
    if not isinstance(value, dict):
        return False
    speakers = (item for key, item in value.items() if str(key).lower() in ("role", "from"))
    return any(str(speaker).strip().lower() in SPEAKERS for speaker in speakers)


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def quoted(names: Sequence[str], max_names: int = 12) -> str:
    """Formats names for a message, each in backticks. A long list ends in a count."""
    shown = ", ".join(f"`{name.strip()[:80]}`" for name in names[:max_names])
    return f"{shown} and {len(names) - max_names:,} more" if len(names) > max_names else shown


def check_limits(value: object, depth: int = 0) -> None:
    """Raises `BadRow` for a value that is too long, too deeply nested, or not valid Unicode."""
    if isinstance(value, str):
        if len(value) > ROW_LIMIT:
            raise too_long()
        if not value.isascii() and _SURROGATE.search(value):
            raise BadRow("the text holds half of a Unicode character, such as a lone `\\ud83d`")
    elif isinstance(value, dict | list):
        if depth >= DEPTH_LIMIT:
            raise too_deep()
        items = [*value, *value.values()] if isinstance(value, dict) else value
        for item in items:
            check_limits(item, depth + 1)
