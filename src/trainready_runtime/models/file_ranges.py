"""Locates tensors in files by their byte ranges, so that they can be read into memory of our choosing."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from trainready_runtime.core.errors import Failure
from trainready_runtime.models.weights import shard_files

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_HINT = "leave the model's files in place until the run ends"


@dataclass(frozen=True)
class FileRange:
    """A contiguous tensor in a file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    version: tuple[int, int]  # the file's size and time of change, when the range was found

    @classmethod
    def of(cls, path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, ...]) -> FileRange:
        return cls(path, offset, dtype, shape, _version(path.stat()))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def split(self, most_bytes: int) -> Iterator[FileRange]:
        """Splits it into runs of whole rows."""
        rows, row_bytes = self.shape[0], math.prod(self.shape[1:]) * self.dtype.itemsize
        step = most_bytes // row_bytes
        for row in range(0, rows, step):
            shape = min(step, rows - row), *self.shape[1:]
            yield replace(self, offset=self.offset + row * row_bytes, shape=shape)

    def read_into(self, buffer: Tensor) -> None:
        """Fills the start of a host tensor of bytes. Threads may call this at the same time."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                count = file.readinto(buffer[: self.bytes].numpy().data)
                unchanged = _version(os.fstat(file.fileno())) == self.version
        except OSError as error:
            cause = f"weights could not be read from {self.path}: {error.strerror}"
            raise Failure(cause, blame="machine", hint=_HINT) from error
        if count != self.bytes or not unchanged:
            raise Failure(f"{self.path} changed while weights were read from it", blame="machine", hint=_HINT)


def checkpoint_ranges(folder: Path) -> dict[str, FileRange]:
    """Returns the range of each floating-point tensor in a model's safetensors files."""
    ranges = {}
    for path in shard_files(folder):
        with path.open("rb") as file:  # the format: the header's length, the header as JSON, then the data
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] in _DTYPES:
                offset = 8 + length + entry["data_offsets"][0]
                ranges[name] = FileRange.of(path, offset, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
    return ranges


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
