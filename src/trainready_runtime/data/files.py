"""Opening one file of text, and choosing its reader."""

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
from trainready_runtime.data.reading import Reading, Recognise
from trainready_runtime.data.records import BadRow, Document, Record, refusal
from trainready_runtime.data.tables import read_table
from trainready_runtime.data.wrappers import unwrapped

FORMATS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv",
    ".txt": "text", ".text": "text", ".md": "text", ".parquet": "parquet", ".pq": "parquet",
    ".xlsx": "workbook", ".xlsm": "workbook", ".xlsb": "workbook", ".xls": "workbook", ".ods": "workbook",
}  # fmt: skip
BLOCK = 2**16  # characters of raw text that are tokenised at a time
_ENCODING_HINT = (
    "name its encoding, such as `--encoding cp1252` for Western European Windows, "
    "or save it as UTF-8 (in Excel: `CSV UTF-8`)"
)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def format_of(name: str) -> str | None:
    return FORMATS.get(Path(name.lower().removesuffix(".gz")).suffix)


def read_file(path: Path, name: str, reading: Reading) -> Iterator[Record]:
    kind = format_of(name)
    with _open_text(path, name, reading.encoding) as file:
        if not reading.legacy or kind == "text":
            _require_text(file, name, reading.encoding)
        if name.lower().endswith(".txt"):
            kind = _behind_txt(_rewound(file).readline(BLOCK), reading.recognise)
        if kind != "text" and not reading.legacy and _rewound(file).read(3) == "```":
            hint = "delete the lines of three backticks at its start and its end"
            raise refusal(f"{name}, line 1: the data is inside a Markdown code fence", hint)
        if kind == "json":
            yield from unwrapped(read_json(_rewound(file), name), reading)
        elif kind == "text":
            yield Record(name, Document(_blocks(path, name, reading.encoding)))
        else:
            yield from read_table(_rewound(file), name, "\t" if kind == "tsv" else ",", reading)


@contextmanager
def _open_text(path: Path, name: str, encoding: str | None) -> Iterator[TextIO]:
    """Bytes that cannot be decoded become surrogates, so that their line can be named."""
    try:
        with gzip.open(path) if name.lower().endswith(".gz") else path.open("rb") as raw:
            is_wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # Excel's "Unicode Text"
            encoding = encoding or ("UTF-16" if is_wide else "UTF-8")
            yield io.TextIOWrapper(raw, encoding, "surrogateescape")
    except UnicodeError as error:
        raise refusal(f"{name} is not valid {encoding}: {error}", _ENCODING_HINT) from error
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        hint = "check the file and its permissions"
        raise refusal(f"{name} cannot be read: {describe(error)}", hint) from error


def _rewound(file: TextIO) -> TextIO:
    """The file at its start, after any byte order mark."""
    file.seek(0)
    if file.read(1) != "\ufeff":
        file.seek(0)
    return file


def _require_text(file: TextIO, name: str, encoding: str | None) -> None:
    """Reads the whole file first. A wrong encoding is the file's fault, and never one row's."""
    line = 1
    while block := file.read(BLOCK):
        if found := _NOT_TEXT.search(block):
            line += block.count("\n", 0, found.start())
            if found[0] == "\0":
                hint = "if it is UTF-16, add `--encoding utf-16-le`; otherwise save it again as UTF-8 text"
                raise refusal(
                    f"{name}, line {line}: the text holds a NUL, as UTF-16 and binary files do", hint
                )
            raise refusal(f"{name}, line {line}: the text is not valid {file.encoding}", _ENCODING_HINT)
        line += block.count("\n")
    if encoding and not codecs.lookup(encoding).name.startswith("utf") and _is_utf8_beyond_ascii(file):
        hint = "leave out `--encoding`; if other files need it, save those as UTF-8"
        raise refusal(f"{name} is UTF-8, and `--encoding {encoding}` would garble it", hint)


def _is_utf8_beyond_ascii(file: TextIO) -> bool:
    file.seek(0)
    blocks = iter(lambda: file.buffer.read(BLOCK), b"")
    try:
        return sum(not text.isascii() for text in codecs.iterdecode(blocks, "utf-8")) > 0
    except UnicodeError:
        return False


def _behind_txt(first_line: str, recognise: Recognise) -> str:
    """Notepad adds `.txt` to any name, and Excel gives it to tab-separated tables."""
    with suppress(BadRow):
        if recognise(re.split("[\t,;]", first_line)) > 1:
            return "tsv"
    return "json" if re.match(r'\[?\{\s*"', first_line) else "text"


def _blocks(path: Path, name: str, encoding: str | None) -> Iterator[str]:
    with _open_text(path, name, encoding) as file:
        _rewound(file)
        while block := file.read(BLOCK):
            yield block


def between_words(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The same text, cut where a tokenizer would cut it too, and whether each piece is the last."""
    held = ""
    for block in blocks:
        for start in range(0, len(block), BLOCK):
            if len(held) >= BLOCK:
                cut = len(held[: max(held.rfind(" "), 0)].rstrip()) or len(held.rstrip()) or len(held)
                yield held[:cut], False
                held = held[cut:]
            held += block[start : start + BLOCK]
    yield held, True
