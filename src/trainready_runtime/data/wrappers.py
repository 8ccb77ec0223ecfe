"""Rows that lie inside one object, as in `{"data": [...]}` or a table that pandas has written."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from trainready_runtime.data.json_rows import as_record
from trainready_runtime.data.reading import Reading, Recognise
from trainready_runtime.data.records import BadRow, Record, is_conversation, quoted, refusal

_MESSAGE_KEYS = {"role", "from"}  # a message's `content` would pass for raw text


def unwrapped(records: Iterator[Record], reading: Reading) -> Iterator[Record]:
    """Only a file's sole object is opened. One of many is a row, whatever it holds."""
    first = list(islice(records, 2))
    if len(first) != 1 or not isinstance(first[0].content, dict):
        yield from chain(first, records)
        return
    where, content = first[0].where, first[0].content
    if rows := _pandas_rows(content, reading.recognise):
        for place, row in enumerate(rows, 1):
            yield Record(f"{where}, row {place}", row)
        return
    keys = _wrappers(content, reading.recognise)
    if not keys:
        yield from first
        return
    if len(keys) > 1:
        hint = "save each list as a file of its own, for `--data` and `--validation-data`"
        raise refusal(f"{where}: the rows are wrapped in several lists: {quoted(keys)}", hint)
    if others := [key for key in content if key != keys[0]]:
        reading.notice(f"{where}: the rows were taken from {quoted(keys)}, without {quoted(others)}")
    for place, row in enumerate(content[keys[0]], 1):
        yield as_record(f"{where}, row {place} of {quoted(keys)}", row)


def _pandas_rows(content: dict[str, Any], recognise: Recognise) -> list[dict[str, Any]]:
    """The rows of a table that is stored by column, by index, or as `columns` and `data`."""
    values = list(content.values())
    header, data = content.get("columns"), content.get("data")
    if isinstance(header, list) and isinstance(data, list):
        fits = all(isinstance(row, list) and len(row) == len(header) for row in data)
        return [dict(zip(map(str, header), row, strict=True)) for row in data] if fits else []
    if all(isinstance(value, dict) for value in values):
        if not _is_row(content, recognise):
            return values if all(_is_row(value, recognise) for value in values) else []
        if all(value.keys() == values[0].keys() for value in values) and all(map(str.isdigit, values[0])):
            return [{column: cells[index] for column, cells in content.items()} for index in values[0]]
    are_columns = all(_is_column(value) for value in values) and len(set(map(len, values))) == 1
    if are_columns and _is_row(content, recognise):
        return [dict(zip(content, cells, strict=True)) for cells in zip(*values, strict=True)]
    return []


def _is_column(value: object) -> bool:
    return isinstance(value, list) and not any(isinstance(cell, dict) for cell in value)


def _is_row(value: object, recognise: Recognise) -> bool:
    try:
        return isinstance(value, dict) and bool(recognise(list(value)))
    except BadRow:
        return False


def _wrappers(content: dict[str, Any], recognise: Recognise) -> list[str]:
    """The keys that hold lists of rows."""
    if _is_row(content, recognise):
        return []
    firsts = {key: value[0] for key, value in content.items() if isinstance(value, list) and value}
    lists = {
        key: first
        for key, first in firsts.items()
        if is_conversation(first) or (isinstance(first, dict) and not _MESSAGE_KEYS & set(first))
    }
    # A lone list is opened even if its columns are unknown: it is those that `--columns` must name.
    return [key for key, first in lists.items() if _is_row(first, recognise) or len(lists) == 1]
