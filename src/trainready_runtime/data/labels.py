"""Reads the label of a KTO row, which says whether its answer is desirable."""

from __future__ import annotations

import re

from trainready_runtime.data.content import as_text
from trainready_runtime.data.records import BadRow, is_blank

# Columns that hold the label where the method needs one, beside those that do with any method.
KTO_COLUMNS = ("desirable", "is_desirable", "thumbs_up", "liked", "feedback")

_OPPOSITES = [
    ("true", "false"), ("t", "f"), ("yes", "no"), ("y", "n"), ("1", "0"), ("1.0", "0.0"), ("+1", "-1"),
    ("+1.0", "-1.0"), ("good", "bad"), ("positive", "negative"), ("desirable", "undesirable"),
    ("chosen", "rejected"), ("accepted", "rejected"), ("correct", "incorrect"), ("like", "dislike"),
    ("liked", "disliked"), ("up", "down"), ("thumbsup", "thumbsdown"), ("👍", "👎"),
]  # fmt: skip
_LABELS = {good: True for good, _ in _OPPOSITES} | {bad: False for _, bad in _OPPOSITES}
# Spaces, underscores, a hyphen between words, and an emoji's presentation and skin tone.
_IGNORED = re.compile("[\\s_\ufe0f\U0001f3fb-\U0001f3ff]|(?<=[a-z])-")


def missing_label() -> BadRow:
    hint = "give each row a `label` that is true or false, or name its column with `--columns label=NAME`"
    return BadRow("the row has no label, which `--method kto` needs", hint)


def parse_any_label(value: object) -> bool | None:
    """Returns whether the label marks a desirable answer, or None if it is neither good nor bad."""
    return _LABELS.get(_IGNORED.sub("", str(value).lower()))


def read_label(value: object, column: str) -> bool:
    """Returns whether the label marks a desirable answer. Raises `BadRow` if it is neither good nor bad."""
    if is_blank(value):
        raise missing_label()
    label = parse_any_label(value)
    if label is None:
        hint = "write true or false, 1 or 0, yes or no, or good or bad; turn a rating into one of these first"
        raise BadRow(f"`{column}` is `{as_text(value)[:40]}`, and neither true nor false", hint)
    return label
