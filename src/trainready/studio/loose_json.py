"""Parses JSON with a small model's typical mistakes. Only the syntax between values is repaired.

Libraries for this also guess at the inside of a string, and so change the code that a tool is to run.
"""

from __future__ import annotations

import json
import re

TOKEN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[\w.+-]+|\S""", re.DOTALL)
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
REQUOTED = {"\\'": "'", '"': '\\"'}
CLOSING = {"{": "}", "[": "]"}


def parse(text: str) -> object:
    """Parses JSON that has Python's quotes or literals, bare keys, trailing commas or unbalanced braces.

    Raises ValueError for anything else.
    """
    tokens = TOKEN.findall(text)
    if not tokens or tokens[-1] not in CLOSING.values():
        raise ValueError("the text ends inside a value, so it may be truncated")
    kept: list[str] = []
    unclosed: list[str] = []
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if token in CLOSING:
            unclosed.append(CLOSING[token])
        elif token in CLOSING.values():
            if not unclosed:
                continue
            unclosed.pop()
        if token != "," or following not in CLOSING.values():
            kept.append(_as_json(token, is_key=following == ":"))
    return json.loads(
        " ".join([*kept, *reversed(unclosed)]), strict=False, object_pairs_hook=_without_duplicates
    )


def _as_json(token: str, *, is_key: bool) -> str:
    if len(token) > 1 and token[0] == "'":
        return '"' + re.sub(r'\\.|"', lambda found: REQUOTED.get(found[0], found[0]), token[1:-1]) + '"'
    return json.dumps(token) if is_key and token.isidentifier() else PYTHON_LITERALS.get(token, token)


def _without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key has two values")
    return fields
