"""Cheap hashes of files and of a model's weights. The manager imports this, so it has no dependencies.

They depend on content alone, so copying, moving and touching change nothing. Small files are read whole.
Large ones are sampled within every tensor, so an edit to a few values of a large tensor can go unseen.
Users have these hashes stored: any change to how they are made needs a new `_SCHEME`.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

_SCHEME = "v1"
_WHOLE_FILE_BYTES = 64 * 2**20
_WHOLE_MODEL_BYTES = 512 * 2**20
_BLOCK_BYTES = 16 * 2**10
_FILE_BLOCKS = 1024
_MODEL_BLOCKS = 8192
_ZIP_DIRECTORY_BYTES = 2**20
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers tries them


@dataclass(frozen=True)
class _Span:
    """A tensor, or another range of a file's bytes."""

    label: str
    start: int
    size: int


def file_fingerprint(path: Path) -> str:
    size = path.stat().st_size
    if size <= _WHOLE_FILE_BYTES:
        return _fingerprint(_hash_spans(path, [_Span("", 0, size)], _BLOCK_BYTES))
    return _fingerprint(_hash_spans(path, [_Span("", 0, size), *_spans(path)], size // _FILE_BLOCKS))


def model_fingerprint(folder: Path) -> str | None:
    """Hashes the weights that transformers would load from `folder`. Returns None if any are missing.

    Safetensors give the same result however they are sharded. A Hub model needs none: it has a revision.
    """
    files = weight_files(folder)
    if not files or not all(path.is_file() for path in files):
        return None
    spans = {path: _spans(path) for path in files}
    total = sum(span.size for each in spans.values() for span in each)
    stride = _BLOCK_BYTES if total <= _WHOLE_MODEL_BYTES else total // _MODEL_BLOCKS
    return _fingerprint([line for path in files for line in _hash_spans(path, spans[path], stride)])


def weight_files(folder: Path) -> list[Path]:
    """Returns the files that transformers would load the weights from."""
    for name in _WEIGHT_FILES:
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            try:
                shards = set(json.loads(index.read_bytes())["weight_map"].values())
                return [folder / shard for shard in shards]
            except (ValueError, KeyError, TypeError, AttributeError):
                return []
    return []


def _spans(path: Path) -> list[_Span]:
    """Returns a safetensors file's tensors. Any other file is one span, with a few more over its end."""
    size = path.stat().st_size
    try:
        return _tensors(path, size)
    except (ValueError, KeyError, TypeError, AttributeError):
        # What `torch.save` writes is a zip file, which ends in a checksum for each tensor.
        starts = range(max(size - _ZIP_DIRECTORY_BYTES, 0), size, _BLOCK_BYTES)
        end = [_Span(f"bytes at {start}", start, min(_BLOCK_BYTES, size - start)) for start in starts]
        return [_Span(path.suffix, 0, size), *end]


def _tensors(path: Path, size: int) -> list[_Span]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(size, _MAX_HEADER_BYTES):
            raise ValueError("no safetensors header")
        header = json.loads(file.read(header_bytes))
    data_start = 8 + header_bytes
    spans = []
    for name, entry in header.items():
        if name == "__metadata__":
            continue
        start, end = map(int, entry["data_offsets"])
        if not 0 <= start <= end <= size - data_start:
            raise ValueError(f"{name} lies outside the file")
        spans.append(_Span(f"{name} {entry['dtype']} {entry['shape']}", data_start + start, end - start))
    return sorted(spans, key=lambda span: span.start)


def _hash_spans(path: Path, spans: list[_Span], stride: int) -> list[str]:
    lines = []
    with path.open("rb") as file:
        for span in spans:
            digest = hashlib.sha256()
            for block in _blocks(file, span, stride):
                digest.update(block)
            lines.append(f"{span.label} {span.size} {digest.hexdigest()}")
    return lines


def _blocks(file: BinaryIO, span: _Span, stride: int) -> Iterator[bytes]:
    """Reads a block every `stride` bytes of the span, and its last block."""
    last = max(span.size - _BLOCK_BYTES, 0)
    for offset in (*range(0, last, stride), last):
        file.seek(span.start + offset)
        yield file.read(min(_BLOCK_BYTES, span.size))


def _fingerprint(lines: list[str]) -> str:
    return f"{_SCHEME}-{hashlib.sha256(json.dumps(sorted(lines)).encode()).hexdigest()[:32]}"
