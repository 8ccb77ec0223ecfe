"""Reads spreadsheets. Each sheet is a separate table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.data.cell_formats import cell_text, number_formats
from trainready_runtime.data.reading import Part, ReadOptions
from trainready_runtime.data.records import Record, input_error
from trainready_runtime.data.tables import (
    HEADER_WITHIN,
    NoHeader,
    as_row,
    find_header,
    trimmed,
    warn_of_title,
)


def sheet_titles(path: Path, name: str) -> tuple[list[str], list[str]]:
    """Returns the titles of all worksheets, and of the hidden ones."""
    with _workbook(path, name) as book:
        from python_calamine import SheetTypeEnum, SheetVisibleEnum

        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        titles = [sheet.name for sheet in sheets]
        hidden = [sheet.name for sheet in sheets if sheet.visible != SheetVisibleEnum.Visible]
    return titles, hidden


def open_sheets(path: Path, name: str, read_options: ReadOptions, only: str | None = None) -> dict[str, Part]:
    """Returns the visible sheets that have rows, or just the sheet `only`. It warns of the others."""
    titles, hidden = sheet_titles(path, name)
    if only and only not in titles:
        raise input_error(f"{name} has no sheet `{only}`", f"give `--subset` one of: {', '.join(titles)}")

    parts, errors = {}, []
    wanted = [only] if only else titles
    for title in wanted:
        place = f"{name}, sheet `{title}`"
        if title in hidden and not only:
            read_options.notice(f"{place} was skipped, because it is hidden")
            continue
        top = list(islice(_rows(path, name, title), HEADER_WITHIN))
        if not top:
            continue
        try:
            index, _ = find_header([{"": trimmed(cells)} for _, cells in top], read_options.count_columns)
        except NoHeader as missing:
            errors.append(missing.bad.at(f"{place}, row {top[missing.index][0]}"))
            continue
        warn_of_title(place, [" ".join(cells) for _, cells in top[:index]], read_options)
        parts[title] = Part(place, partial(_records, path, name, title, index))
    if errors and not parts:
        raise errors[0]
    for error in errors:
        read_options.notice(f"{error.cause}, so that sheet was skipped")
    return parts


def _records(path: Path, name: str, title: str, header_index: int) -> Iterator[Record]:
    rows = islice(_rows(path, name, title), header_index, None)
    header = [cell.strip() for cell in next(rows)[1]]
    for number, cells in rows:
        if [cell.strip() for cell in cells] != header:
            yield Record(f"{name}, sheet `{title}`, row {number}", as_row(header, cells))


def _rows(path: Path, name: str, title: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not empty, as text, each with its row number in Excel."""
    with _workbook(path, name) as book:
        sheet = book.get_sheet_by_name(title)
        values = sheet.to_python(skip_empty_area=False)
        formats = number_formats(path, title)
        # A cell that is merged downwards belongs to each of its rows.
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
            for row in values[top + 1 : bottom + 1]:
                if left < len(row) and any(value != "" for value in row):
                    row[left] = values[top][left]
    for index, row in enumerate(values):
        cells = [cell_text(value, formats.get((index, column))) for column, value in enumerate(row)]
        if any(cell.strip() for cell in cells):
            yield index + 1, cells


@contextmanager
def _workbook(path: Path, name: str) -> Iterator[Any]:
    try:
        from python_calamine import CalamineWorkbook
    except ModuleNotFoundError as error:
        cause = f"reading {name} needs python-calamine, which this environment lacks"
        raise Failure(cause, blame="machine", hint="trainready add python-calamine") from error
    try:
        with path.open("rb") as file:
            yield CalamineWorkbook.from_filelike(file)
    except Exception as error:  # the library, zipfile and the XML parser each raise their own types
        hint = "open it in Excel, and save it again as .xlsx with no password"
        raise input_error(f"{name} cannot be read as a workbook: {describe(error)}", hint) from error
