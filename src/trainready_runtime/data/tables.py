"""Reads CSV and TSV, and finds the header of any table. Cells stay text: `007` is never parsed as 7."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from trainready_runtime.data.reading import ColumnCounter, ReadOptions
from trainready_runtime.data.records import ROW_LIMIT, BadRow, Record, check_limits, too_long

HEADER_WITHIN = 30  # lines
_QUOTE_HINT = 'put a cell that holds a separator or a `"` in quotes, and double each `"` inside it'


class NoHeader(Exception):
    """No line names the columns. `bad` says what is wrong with the best candidate, the line at `index`."""

    def __init__(self, index: int, bad: BadRow) -> None:
        super().__init__(bad.problem)
        self.index = index
        self.bad = bad


def read_table(file: TextIO, name: str, separator: str, read_options: ReadOptions) -> Iterator[Record]:
    csv.field_size_limit(ROW_LIMIT)
    lines = _lines(file, name)
    top = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in top) and len(top) < HEADER_WITHIN:
        return
    try:
        header_index, separator = find_header(
            [_ways_to_split(line, separator) for line in top], read_options.count_columns
        )
    except NoHeader as missing:
        raise missing.bad.at(f"{name}, line {missing.index + 1}") from None
    warn_of_title(name, [line for line in top[:header_index] if not line.startswith("sep=")], read_options)
    header = _cells(top[header_index], separator)
    space_after_separator = f"{separator} " in top[header_index] and separator != "\t"
    row_lines: list[str] = []
    body = _recording(chain(top[header_index + 1 :], lines), row_lines)
    rows = csv.reader(body, delimiter=separator, skipinitialspace=space_after_separator, strict=True)
    while True:
        row_lines.clear()
        where = f"{name}, line {header_index + rows.line_num + 2}"
        try:
            cells = next(rows)
            if separator == "\t" and _look_like_rows(row_lines, len(header)) and not read_options.legacy:
                hint = "save the file as CSV or JSONL, where a quote has only one meaning"
                problem = f"a quote joins {len(row_lines)} lines that each look like a row"
                raise BadRow(problem, hint).at(where)
            if any(cell.strip() for cell in cells[len(header) :]):
                raise BadRow(f"the row has {len(cells)} cells for {len(header)} columns", _QUOTE_HINT)
            if [cell.strip("\ufeff ") for cell in cells[: len(header)]] != header:  # joined files repeat it
                yield Record(where, as_row(header, cells))
        except StopIteration:
            return
        except BadRow as bad:
            yield Record(where, bad)
        except csv.Error as error:
            stray = BadRow("a quote is left open or stray", _QUOTE_HINT)
            broken = too_long() if "limit" in str(error) else stray
            if len(row_lines) > 1:  # it may have swallowed good rows
                raise broken.at(where) from error
            yield Record(where, broken)


def find_header(top: list[dict[str, list[str]]], count_columns: ColumnCounter) -> tuple[int, str]:
    """Returns the index of the first line that names the columns, and its separator. Raises `NoHeader`.

    `top` maps, for each line, each possible separator to the cells that it gives.
    """
    widths = [max(map(len, ways.values())) for ways in top]
    widest = 0
    error_to_raise = NoHeader(0, BadRow(f"no header is in the first {HEADER_WITHIN} lines", "add one"))
    single_column = None
    for index, ways in enumerate(top):
        widest_above = widest
        for separator, cells in ways.items():
            try:
                check_limits(cells)
                used = count_columns(cells)
            except BadRow as bad:
                if len(cells) > widest:
                    widest, error_to_raise = len(cells), NoHeader(index, bad)
                continue
            if single_column and used < 2:
                continue
            # Under a line as wide as this one, a lone known name such as `text` is a cell's value.
            if used > 1 or widest_above < max(len(cells), 2):
                if widths[index] > 1:
                    return index, separator
                single_column = index, separator  # or it is a title, such as "Chat", above the real header
                break
        if single_column and single_column[0] < index and widths[index]:
            break
    if single_column:
        return single_column
    raise error_to_raise


def warn_of_title(name: str, lines: list[str], read_options: ReadOptions) -> None:
    """Warns that the lines above the header are skipped."""
    filled = [line.strip(" \t\n,;|") for line in lines if line.strip(" \t\n,;|")]
    if filled:
        count = "1 line" if len(filled) == 1 else f"{len(filled)} lines"
        read_options.notice(f"{name}: {count} above the header skipped, starting `{filled[0][:40]}`")


def as_row(header: list[str], cells: list[str]) -> dict[str, str]:
    """Pairs cells with column names. A cell without a name becomes `column N`, to be reported as unused."""
    pairs = list(zip(header, cells, strict=False))
    row: dict[str, str] = {}
    for column, cell in pairs:
        if column and (column not in row or not row[column].strip()):
            row[column] = cell
    if any(cell.strip() for cell in row.values()):
        for number, (column, cell) in enumerate(pairs, 1):
            if cell.strip() and row.get(column) != cell:
                row[f"column {number}"] = cell
    return row


def trimmed(cells: list[str]) -> list[str]:
    """Strips each cell, and drops the empty ones at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(ROW_LIMIT + 1), ""), 1):
        if len(line) > ROW_LIMIT:
            raise too_long().at(f"{name}, line {number}")
        yield line


def _recording(lines: Iterator[str], seen: list[str]) -> Iterator[str]:
    """Yields the lines, and appends each to `seen`."""
    for line in lines:
        seen.append(line)
        yield line


def _look_like_rows(lines: list[str], width: int) -> bool:
    """Returns whether each line is a whole TSV row.

    Many programs write TSV without quoting, and there a cell may begin with a quote.
    """
    if len(lines) < 2 or width < 2:
        return False
    rows = (line.split("\t") for line in lines if line.strip())
    return all(len(cells) == width and cells[0].strip() for cells in rows)


def _cells(line: str, separator: str) -> list[str]:
    return trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))


def _ways_to_split(line: str, usual: str) -> dict[str, list[str]]:
    separators = sorted(dict.fromkeys([usual, *",;\t|"]), key=line.count, reverse=True)
    return {separator: _cells(line, separator) for separator in separators}
