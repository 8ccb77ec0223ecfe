"""Reads the metadata in a GGUF file's header.

The `gguf` package needs numpy, which the manager lacks, and takes seconds to decode a vocabulary.
The format: https://github.com/ggml-org/ggml/blob/master/docs/gguf.md
"""

from __future__ import annotations

import mmap
import struct
from contextlib import suppress
from pathlib import Path

MAGIC = b"GGUF"
ARCHITECTURE = "general.architecture"
STRING, ARRAY = 8, 9
SCALAR_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
MAX_HEADER_BYTES = 256 * 2**20  # many times the largest vocabulary

Metadata = dict[str, str | float | None]


def read_metadata(path: Path, *, until: str | None = None) -> Metadata:
    """Returns the file's keys and values, with None in place of each array. It stops after the key `until`.

    Of a damaged header, it returns the keys before the damage, and leaves the error to llama.cpp.
    """
    metadata: Metadata = {}
    size = min(path.stat().st_size, MAX_HEADER_BYTES)
    with (
        suppress(struct.error, KeyError, ValueError, OverflowError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content,
    ):
        _magic, _version, _tensors, count = struct.unpack("<4sIQQ", content.read(24))
        for _ in range(count):
            key = _string(content)
            metadata[key] = _value(content)
            if key == until:
                break
    return metadata


def _integer(content: mmap.mmap, size: int) -> int:
    data = content.read(size)
    if len(data) < size:
        raise ValueError("the header ends early")
    return int.from_bytes(data, "little")


def _string(content: mmap.mmap) -> str:
    length = _integer(content, 8)
    start = content.tell()
    _skip(content, length)
    return content[start : start + length].decode(errors="replace")


def _skip(content: mmap.mmap, size: int) -> None:
    content.seek(content.tell() + size)  # raises ValueError past the end


def _value(content: mmap.mmap) -> str | float | None:
    kind = _integer(content, 4)
    if kind == STRING:
        return _string(content)
    if kind == ARRAY:
        _skip_array(content)
        return None
    layout = f"<{SCALAR_FORMATS[kind]}"
    value: float = struct.unpack(layout, content.read(struct.calcsize(layout)))[0]
    return value


def _skip_array(content: mmap.mmap) -> None:
    kind, count = _integer(content, 4), _integer(content, 8)
    if kind == STRING:
        for _ in range(count):
            _skip(content, _integer(content, 8))
    else:  # an array of arrays raises KeyError; llama.cpp refuses those too
        _skip(content, count * struct.calcsize(f"<{SCALAR_FORMATS[kind]}"))
