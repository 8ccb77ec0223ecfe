"""Opens a text file in the right encoding, and chooses its reader."""

from __future__ import annotations

import codecs
import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from trainready_runtime.core.errors import describe
from trainready_runtime.data.json_rows import read_json
from trainready_runtime.data.reading import ColumnCounter, ReadOptions
from trainready_runtime.data.records import BadRow, Document, Record, input_error
from trainready_runtime.data.tables import read_table
from trainready_runtime.data.wrappers import unwrapped

FORMATS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv",
    ".txt": "text", ".text": "text", ".md": "text", ".parquet": "parquet", ".pq": "parquet",
    ".xlsx": "workbook", ".xlsm": "workbook", ".xlsb": "workbook", ".xls": "workbook", ".ods": "workbook",
}  # fmt: skip
BLOCK = 2**16  # characters of raw text that are tokenized at a time
_ENCODING_HINT = (
    "name its encoding, such as `--encoding cp1252` for Western European Windows, "
    "or save it as UTF-8 (in Excel: `CSV UTF-8`)"
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def format_of(name: str) -> str | None:
    return FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix)


def read_file(path: Path, name: str, read_options: ReadOptions) -> Iterator[Record]:
    kind = format_of(name)
    with _open_text(path, name, read_options.encoding) as file:
        if not read_options.legacy or kind == "text":
            _require_text(file, name, read_options.encoding)
        if name.lower().endswith(".txt"):
            kind = _format_of_txt(_rewind(file).readline(BLOCK), read_options.count_columns)
        if kind != "text" and not read_options.legacy and _rewind(file).read(3) == "```":
            hint = "delete the lines of three backticks at its start and its end"
            raise input_error(f"{name}, line 1: the data is inside a Markdown code fence", hint)
        if kind == "json":
            yield from unwrapped(read_json(_rewind(file), name), read_options)
        elif kind == "text":
            yield Record(name, Document(_blocks(path, name, read_options.encoding)))
        else:
            yield from read_table(_rewind(file), name, "\t" if kind == "tsv" else ",", read_options)


@contextmanager
def _open_text(path: Path, name: str, encoding: str | None) -> Iterator[TextIO]:
    """Opens a file, gzipped or not. Undecodable bytes become surrogates, so that their line can be named."""
    try:
        with gzip.open(path) if name.lower().endswith(".gz") else path.open("rb") as raw:
            is_utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # Excel's "Unicode Text"
            encoding = encoding or ("UTF-16" if is_utf16 else "UTF-8")
            yield io.TextIOWrapper(raw, encoding, "surrogateescape")
    except UnicodeError as error:
        raise input_error(f"{name} is not valid {encoding}: {error}", _ENCODING_HINT) from error
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        hint = "check the file and its permissions"
        raise input_error(f"{name} cannot be read: {describe(error)}", hint) from error


def _rewind(file: TextIO) -> TextIO:
    """Seeks to the start, after any byte order mark, and returns the file."""
    file.seek(0)
    if file.read(1) != "\ufeff":
        file.seek(0)
    return file


def _require_text(file: TextIO, name: str, encoding: str | None) -> None:
    """Checks the whole file's encoding first, so that a wrong one is never reported as one bad row."""
    line = 1
    while block := file.read(BLOCK):
        if found := _NOT_TEXT.search(block):
            line += block.count("\n", 0, found.start())
            if found[0] == "\0":
                hint = "if it is UTF-16, add `--encoding utf-16-le`; otherwise save it again as UTF-8 text"
                raise input_error(
                    f"{name}, line {line}: the text holds a NUL, as UTF-16 and binary files do", hint
                )
            raise input_error(f"{name}, line {line}: the text is not valid {file.encoding}", _ENCODING_HINT)
        line += block.count("\n")
    if encoding and not codecs.lookup(encoding).name.startswith("utf") and _is_utf8_beyond_ascii(file):
        hint = "leave out `--encoding`; if other files need it, save those as UTF-8"
        raise input_error(f"{name} is UTF-8, and `--encoding {encoding}` would garble it", hint)


def _is_utf8_beyond_ascii(file: TextIO) -> bool:
    file.seek(0)
    blocks = iter(lambda: file.buffer.read(BLOCK), b"")
    try:
        return sum(not text.isascii() for text in codecs.iterdecode(blocks, "utf-8")) > 0
    except UnicodeError:
        return False


def _format_of_txt(first_line: str, count_columns: ColumnCounter) -> str:
    """Guesses a `.txt` file's format. Notepad adds `.txt` to any name, and Excel uses it for TSV."""
    with suppress(BadRow):
        if count_columns(re.split("[\t,;]", first_line)) > 1:
            return "tsv"
    return "json" if re.match(r'\[?\{\s*"', first_line) else "text"


def _blocks(path: Path, name: str, encoding: str | None) -> Iterator[str]:
    with _open_text(path, name, encoding) as file:
        _rewind(file)
        while block := file.read(BLOCK):
            yield block


def split_at_spaces(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Re-cuts text at spaces, where tokens would end anyway. Yields each piece and whether it is the last."""
    pending = ""
    for block in blocks:
        for start in range(0, len(block), BLOCK):
            if len(pending) >= BLOCK:
                before_last_space = pending[: max(pending.rfind(" "), 0)]
                cut = len(before_last_space.rstrip()) or len(pending.rstrip()) or len(pending)
                yield pending[:cut], False
                pending = pending[cut:]
            pending += block[start : start + BLOCK]
    yield pending, True
