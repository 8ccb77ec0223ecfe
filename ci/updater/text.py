"""Edits a manifest as text, so that a diff holds only the values that changed."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import msgspec
import tomli

from trainready.core.errors import BadInput
from trainready.hardware.manifests import Manifests, Row

WIDTH = 110
LAST = ("status", "source", "checked")
UNREADABLE = (OSError, ValueError, msgspec.ValidationError)


def read(path: Path, *tables: str) -> tuple[str, Manifests]:
    """Returns the manifest's text and rows. It must have a row in each of the `tables`."""
    hint = "correct that file, or name another folder in --manifests"
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = _loaded(text)
    except UNREADABLE as error:
        raise BadInput(f"cannot read the manifest {path}: {error}", hint=hint) from None
    if not all(getattr(rows, table) for table in tables):
        wanted = " and ".join(f"a `{table}`" for table in tables)
        raise BadInput(f"{path} needs {wanted} row to start from", hint=hint)
    return text, rows


def rewritten(text: str, **tables: Sequence[Row]) -> str:
    """Returns the text edited so that each of the tables holds exactly those rows."""
    try:
        known = _loaded(text)
        for table, rows in tables.items():
            text = _table(text, table, getattr(known, table), rows)
        result = _loaded(text)
        if any(getattr(result, table) != tuple(rows) for table, rows in tables.items()):
            raise ValueError("it does not read back as it was meant")
    except UNREADABLE as error:
        hint = "begin each row with its `id`, put blank lines only between rows, and run it again"
        raise BadInput(f"cannot edit the manifest: {error}", hint=hint) from None
    return text


def _loaded(text: str) -> Manifests:
    document = tomli.loads(text)
    document.pop("format", None)
    return msgspec.convert(document, Manifests)


def _table(text: str, table: str, before: Sequence[Row], after: Sequence[Row]) -> str:
    old = {row.id: row for row in before}
    for index, row in enumerate(after):
        if row.id not in old:
            block = f"[[{table}]]\n" + "".join(f"{_line(*pair)}\n" for pair in _fields(row).items())
            if index:
                end = _find(text, table, after[index - 1].id).end()
                text = f"{text[:end].rstrip()}\n\n{block}{text[end:]}"
            else:
                start = _find(text, table, before[0].id).start()
                text = f"{text[:start]}{block}\n{text[start:]}"
        elif row != old[row.id]:
            found = _find(text, table, row.id)
            text = text[: found.start()] + _edited(found[0], old[row.id], row) + text[found.end() :]
    return text


def _find(text: str, table: str, name: str) -> re.Match[str]:
    """Finds a row, together with the comment directly above it."""
    if found := re.search(rf'(?m)^(#.*\n)*\[\[{table}\]\]\nid = "{re.escape(name)}".*\n(.+\n?)*', text):
        return found
    raise ValueError(f"the `{table}` row {name} is not laid out as the others are")


def _edited(block: str, old: Row, new: Row) -> str:
    for name, value in _fields(new).items():
        if value != getattr(old, name):
            found = re.search(rf'(?m)^{name} = (\[\n[^\]]*\]|.*?)(?= *(#[^"\n]*)?$)', block)
            if found:
                block = block[: found.start()] + _line(name, value) + block[found.end() :]
            else:
                block = block.replace("\nstatus = ", f"\n{_line(name, value)}\nstatus = ", 1)
    return block


def _fields(row: Row) -> dict[str, object]:
    """Returns the row's fields in the order to write them, without those that have their default."""
    fields = sorted(msgspec.structs.fields(row), key=lambda field: field.name in LAST)
    defaults = {f.name: f.default_factory() if callable(f.default_factory) else f.default for f in fields}
    return {name: getattr(row, name) for name, default in defaults.items() if getattr(row, name) != default}


def _line(name: str, value: object) -> str:
    line = f"{name} = {_value(value)}"
    if len(line) <= WIDTH or not isinstance(value, tuple):
        return line
    items = textwrap.wrap(f"{_value(value)[1:-1]},", WIDTH - 8, break_on_hyphens=False)
    return "\n".join([f"{name} = [", *(f"    {item}" for item in items), "]"])


def _value(value: object) -> str:
    if isinstance(value, dict):
        keys = (key if re.fullmatch(r"[\w-]+", key) else json.dumps(key) for key in value)
        pairs = (f"{key} = {_value(each)}" for key, each in zip(keys, value.values(), strict=True))
        return f"{{ {', '.join(pairs)} }}"
    return value.isoformat() if isinstance(value, date) else json.dumps(value, ensure_ascii=False)
