"""Unwraps rows from a single JSON object, such as `{"data": [...]}` or a table that pandas wrote."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from trainready_runtime.data.json_rows import as_record
from trainready_runtime.data.reading import ColumnCounter, ReadOptions
from trainready_runtime.data.records import BadRow, Record, input_error, is_conversation, quoted

_MESSAGE_KEYS = {"role", "from"}  # a message's `content` would be mistaken for raw text


def unwrapped(records: Iterator[Record], read_options: ReadOptions) -> Iterator[Record]:
    """Unwraps a file's only object. In a file with several objects, each is a row, whatever it holds."""
    first = list(islice(records, 2))
    if len(first) != 1 or not isinstance(first[0].content, dict):
        yield from chain(first, records)
        return
    where, content = first[0].where, first[0].content
    if rows := _pandas_rows(content, read_options.count_columns):
        for number, row in enumerate(rows, 1):
            yield Record(f"{where}, row {number}", row)
        return
    keys = _wrappers(content, read_options.count_columns)
    if not keys:
        yield from first
        return
    if len(keys) > 1:
        hint = "save each list as a file of its own, for `--data` and `--validation-data`"
        raise input_error(f"{where}: the rows are wrapped in several lists: {quoted(keys)}", hint)
    if others := [key for key in content if key != keys[0]]:
        read_options.notice(f"{where}: the rows were taken from {quoted(keys)}, without {quoted(others)}")
    for number, row in enumerate(content[keys[0]], 1):
        yield as_record(f"{where}, row {number} of {quoted(keys)}", row)


def _pandas_rows(content: dict[str, Any], count_columns: ColumnCounter) -> list[dict[str, Any]]:
    """Returns the rows of a table that is stored by column, by index, or as `columns` and `data`."""
    values = list(content.values())
    header, data = content.get("columns"), content.get("data")
    if isinstance(header, list) and isinstance(data, list):
        fits = all(isinstance(row, list) and len(row) == len(header) for row in data)
        return [dict(zip(map(str, header), row, strict=True)) for row in data] if fits else []
    if all(isinstance(value, dict) for value in values):
        if not _is_row(content, count_columns):
            return values if all(_is_row(value, count_columns) for value in values) else []
        if all(value.keys() == values[0].keys() for value in values) and all(map(str.isdigit, values[0])):
            return [{column: cells[index] for column, cells in content.items()} for index in values[0]]
    are_columns = all(_is_column(value) for value in values) and len(set(map(len, values))) == 1
    if are_columns and _is_row(content, count_columns):
        return [dict(zip(content, cells, strict=True)) for cells in zip(*values, strict=True)]
    return []


def _is_column(value: object) -> bool:
    return isinstance(value, list) and not any(isinstance(cell, dict) for cell in value)


def _is_row(value: object, count_columns: ColumnCounter) -> bool:
    try:
        return isinstance(value, dict) and bool(count_columns(list(value)))
    except BadRow:
        return False


def _wrappers(content: dict[str, Any], count_columns: ColumnCounter) -> list[str]:
    """Returns the keys that hold lists of rows."""
    if _is_row(content, count_columns):
        return []
    firsts = {key: value[0] for key, value in content.items() if isinstance(value, list) and value}
    lists = {
        key: first
        for key, first in firsts.items()
        if is_conversation(first) or (isinstance(first, dict) and not _MESSAGE_KEYS & set(first))
    }
    # A single list is unwrapped even if its columns are unknown, so that the error names those columns.
    return [key for key, first in lists.items() if _is_row(first, count_columns) or len(lists) == 1]
