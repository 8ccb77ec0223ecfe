"""Reads a source's first rows for display, with the role that training would give each column."""

from __future__ import annotations

import base64
import io
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.inspection import Cell, Column, Problem, Table
from trainready_runtime.core.settings import Settings
from trainready_runtime.data.cells import assign_roles
from trainready_runtime.data.columns import normalize_name, parse_mapping
from trainready_runtime.data.files import format_of
from trainready_runtime.data.folders import is_metadata_file
from trainready_runtime.data.image_columns import images_in, split_images
from trainready_runtime.data.image_sources import ImageStore
from trainready_runtime.data.reading import ColumnCounter, Part, ReadOptions
from trainready_runtime.data.records import BadRow, Document, Record, is_empty_row
from trainready_runtime.data.row_layouts import LayoutFinder
from trainready_runtime.data.sources import has_several_tables, read_sources
from trainready_runtime.data.workbooks import sheet_titles

ROWS_READ, ROWS_SHOWN = 50, 4  # later rows of JSON may have more columns
MAX_COLUMNS = 200
CELL_CHARACTERS, TEXT_CHARACTERS = 200, 1000
PICTURES_IN_CELL, THUMBNAIL_PIXELS = 3, 96
_HEADERS_TRIED = 6


@dataclass(frozen=True)
class _Top:
    """The first records of a source's first file or sheet."""

    part: Part
    records: list[Record]
    notices: list[str]

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [content for _, content in self.records if isinstance(content, dict)]


def preview(source: str, settings: Settings, scratch: Path, *, one_of_many: bool) -> Table:
    """Returns the table. One that training would refuse has a `problem`, and whatever could be read."""
    table = Table(name=Path(source).name, sheets=[], columns=[], rows=[], notices=[], problem=None)
    layouts = LayoutFinder(settings, one_of_many or has_several_tables(source))

    def read(count_columns: ColumnCounter) -> _Top:
        return _read_top(source, settings, count_columns, scratch, one_of_many=one_of_many)

    try:
        if format_of(source) == "workbook" and Path(source).is_file():
            table["sheets"], _ = sheet_titles(Path(source), table["name"])
        _fill(table, _read_any_header(read, layouts), layouts, ImageStore(scratch, fetch=False))
    except Failure as failure:
        table["problem"] = Problem(message=failure.cause, hint=failure.hint)
    return table


def _read_top(
    source: str, settings: Settings, count_columns: ColumnCounter, scratch: Path, *, one_of_many: bool
) -> _Top:
    notices: list[str] = []
    options = ReadOptions(count_columns, notices.append, settings.encoding)
    [rows] = read_sources([source], settings, options, scratch, print, one_of_many=one_of_many)
    first = next(rows, None)
    if first is None:
        raise Failure(
            f"{Path(source).name} has no rows", blame="input", hint="check that it is the right file"
        )
    part, record = first
    records = [record]
    with suppress(Failure):  # a fault further down is for the dry run to report
        for other_part, record in islice(rows, ROWS_READ):
            if other_part is not part:
                break
            records.append(record)
    return _Top(part, [each for each in records if not is_empty_row(each)], notices)


def _read_any_header(read: Callable[[ColumnCounter], _Top], layouts: LayoutFinder) -> _Top:
    """Reads as training does. That finds no header among unknown names, so then it tries the first lines."""
    refused: list[list[str]] = []

    def count_columns(names: list[str]) -> int:
        try:
            return layouts.count_columns(names)
        except BadRow:
            if names and names not in refused:
                refused.append(names)
            raise

    try:
        return read(count_columns)
    except Failure:
        # A line with one cell may be a title, or a line that was split at the wrong separator.
        wide = [names for names in refused if len(names) > 1]
        for header in [*wide[:_HEADERS_TRIED], *[names for names in refused if len(names) == 1][:1]]:
            with suppress(Failure):
                top = read(_accepting_only(header))
                if _suits(header, top):
                    return top
        raise


def _accepting_only(header: list[str]) -> ColumnCounter:
    def count_columns(names: list[str]) -> int:
        if names != header:
            raise BadRow("it has other columns")
        return len(names)

    return count_columns


def _suits(header: list[str], top: _Top) -> bool:
    """Returns whether most rows have the header's columns, and no more."""
    named = set(filter(None, header))

    def suits(row: dict[str, Any]) -> bool:
        unnamed = [re.fullmatch(r"column (\d+)", name) for name in row.keys() - named]
        return named <= row.keys() and all(found and int(found[1]) <= len(header) for found in unnamed)

    return 2 * sum(map(suits, top.rows)) > len(top.records)


def _fill(table: Table, top: _Top, layouts: LayoutFinder, images: ImageStore) -> None:
    """Fills in the table, and then raises the first reason for which training would refuse its rows."""
    table["name"], table["notices"] = top.part.name, list(dict.fromkeys(top.notices))
    failures = [content.at(where) for where, content in top.records if isinstance(content, BadRow)]
    for _, content in top.records:
        if isinstance(content, Document):
            table["rows"] = [[Cell(text=_text(next(content.blocks, ""), TEXT_CHARACTERS), pictures=[])]]

    roles: dict[str, str] = {}
    shown = [(where, row) for where, row in top.records if isinstance(row, dict)][:ROWS_SHOWN]
    for where, row in shown:
        try:
            _note_roles(roles, row, top.part, layouts)
        except BadRow as bad:
            failures.append(bad.at(where))
        except Failure as failure:
            failures.append(failure)

    names = list(dict.fromkeys(name for row in top.rows for name in row))
    if len(names) > MAX_COLUMNS:
        table["notices"].append(f"only the first {MAX_COLUMNS} of its {len(names):,} columns are shown")
        names = names[:MAX_COLUMNS]
    table["columns"] = [_column(name, roles.get(name), layouts.settings) for name in names]
    for where, row in shown:
        cells = [Cell(text=_text(row.get(name), CELL_CHARACTERS), pictures=[]) for name in names]
        table["rows"].append(cells)
        for name, cell in zip(names, cells, strict=True):
            try:
                if roles.get(name) == "image":
                    _add_pictures(cell, row.get(name), top.part, images)
            except BadRow as bad:
                failures.append(bad.at(where))
            except Failure as failure:
                failures.append(failure)
    if failures:
        raise failures[0]


def _note_roles(roles: dict[str, str], row: dict[str, Any], part: Part, layouts: LayoutFinder) -> None:
    """Adds the roles of a row's columns. Raises `BadRow` if they are not enough to train on."""
    mapping = parse_mapping(layouts.settings.columns)
    images = split_images(row, mapping, is_metadata=is_metadata_file(part.name))
    roles.update(dict.fromkeys(images.columns, "image"))
    layout = layouts.of_row(images.rest, has_images=bool(images.listed))
    by_key = {normalize_name(name): name for name in images.rest}
    roles.update({by_key[key]: role for role, key in layout.required.items() if key in by_key})
    unused = assign_roles(layout, images.rest).unused
    for role, keys in layout.optional.items():
        for key in keys:
            if key in by_key and by_key[key] not in unused:
                roles.setdefault(by_key[key], role)


def _column(name: str, role: str | None, settings: Settings) -> Column:
    key = normalize_name(name)
    entries = {
        entry: given
        for entry in settings.columns
        for given, keys in parse_mapping((entry,)).items()
        if key in keys
    }
    return Column(name=name, key=key, role=role, entries=entries)


def _text(value: Any, limit: int) -> str:
    if value is None:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_described)
    return text if len(text) <= limit else f"{text[:limit]}…"


def _described(value: object) -> str:
    return f"{len(value):,} bytes" if isinstance(value, bytes) else str(value)


def _add_pictures(cell: Cell, value: Any, part: Part, images: ImageStore) -> None:
    names = []
    for each in images_in(value)[:PICTURES_IN_CELL]:
        if isinstance(each, str) and re.match("https?://", each.strip(), re.IGNORECASE):
            return  # looking at a table downloads nothing
        stored = images.add(each, part)
        image = stored.open()
        image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
        image.save(encoded := io.BytesIO(), "JPEG")
        cell["pictures"].append(f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}")
        names.append(stored.name)
    cell["text"] = ", ".join(names)
