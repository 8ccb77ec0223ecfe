"""CSV and TSV, and what they share with a sheet. Every cell stays the text that it is."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from trainready_runtime.data.reading import Reading, Recognise
from trainready_runtime.data.records import ROW_LIMIT, BadRow, Record, check_limits, too_long

HEADER_WITHIN = 30  # lines
_QUOTE_HINT = 'put a cell that holds a separator or a `"` in quotes, and double each `"` inside it'


class NoHeader(Exception):
    """No line names the columns. `bad` says what is wrong with the likeliest, the one at `index`."""

    def __init__(self, index: int, bad: BadRow) -> None:
        super().__init__(bad.problem)
        self.index = index
        self.bad = bad


def read_table(file: TextIO, name: str, separator: str, reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(ROW_LIMIT)
    lines = _lines(file, name)
    top = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in top) and len(top) < HEADER_WITHIN:
        return
    try:
        above, separator = find_header([_ways_to_split(line, separator) for line in top], reading.recognise)
    except NoHeader as missing:
        raise missing.bad.at(f"{name}, line {missing.index + 1}") from None
    note_title(name, [line for line in top[:above] if not line.startswith("sep=")], reading)
    header = _cells(top[above], separator)
    spaced = f"{separator} " in top[above] and separator != "\t"
    row_lines: list[str] = []
    body = _remembered(chain(top[above + 1 :], lines), row_lines)
    rows = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        row_lines.clear()
        where = f"{name}, line {above + rows.line_num + 2}"
        try:
            cells = next(rows)
            if separator == "\t" and _are_rows(row_lines, len(header)) and not reading.legacy:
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


def find_header(top: list[dict[str, list[str]]], recognise: Recognise) -> tuple[int, str]:
    """The first line that names the columns, and the separator with which it does.

    `top` holds, for each line, its cells by the separator that gives them.
    """
    widths = [max(map(len, ways.values())) for ways in top]
    widest = 0
    complaint = NoHeader(0, BadRow(f"no header is in the first {HEADER_WITHIN} lines", "add one"))
    lone = None
    for index, ways in enumerate(top):
        widest_above = widest
        for separator, cells in ways.items():
            try:
                check_limits(cells)
                used = recognise(cells)
            except BadRow as bad:
                if len(cells) > widest:
                    widest, complaint = len(cells), NoHeader(index, bad)
                continue
            if lone and used < 2:
                continue
            # Under a line as wide as this one, a lone known name such as `text` is a cell's value.
            if used > 1 or widest_above < max(len(cells), 2):
                if widths[index] > 1:
                    return index, separator
                lone = index, separator  # or it is a title, such as "Chat", above the real header
                break
        if lone and lone[0] < index and widths[index]:
            break
    if lone:
        return lone
    raise complaint


def note_title(name: str, lines: list[str], reading: Reading) -> None:
    """Says what stands above the header."""
    filled = [line.strip(" \t\n,;|") for line in lines if line.strip(" \t\n,;|")]
    if filled:
        count = "1 line" if len(filled) == 1 else f"{len(filled)} lines"
        reading.notice(f"{name}: {count} above the header passed over, starting `{filled[0][:40]}`")


def as_row(header: list[str], cells: list[str]) -> dict[str, str]:
    """A cell under no name is kept as `column N`, so that it is reported as unused."""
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
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(ROW_LIMIT + 1), ""), 1):
        if len(line) > ROW_LIMIT:
            raise too_long().at(f"{name}, line {number}")
        yield line


def _remembered(lines: Iterator[str], seen: list[str]) -> Iterator[str]:
    for line in lines:
        seen.append(line)
        yield line


def _are_rows(lines: list[str], width: int) -> bool:
    """Many programs write TSV with no quoting, and there a cell may begin with a quote."""
    if len(lines) < 2 or width < 2:
        return False
    rows = (line.split("\t") for line in lines if line.strip())
    return all(len(cells) == width and cells[0].strip() for cells in rows)


def _cells(line: str, separator: str) -> list[str]:
    return trimmed(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))


def _ways_to_split(line: str, usual: str) -> dict[str, list[str]]:
    separators = sorted(dict.fromkeys([usual, *",;\t|"]), key=line.count, reverse=True)
    return {separator: _cells(line, separator) for separator in separators}
