"""JSON files that carry a format number: how they are read, and how they are replaced in one step."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from trainready.core.errors import TrainreadyError
from trainready_runtime.core.storage import rename as rename
from trainready_runtime.core.storage import replace_file as replace_file

FORMAT = 1
MAX_BYTES = 16 * 2**20  # a snapshot of 64 GPUs is under 1 MiB

T = TypeVar("T")


def parse(raw: bytes, kind: type[T]) -> T:
    """Raises ValueError with the reason, unless the document is from a newer release."""
    if len(raw) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    if not raw.strip():
        raise ValueError("it is empty")
    try:
        # Given bytes, json also reads the UTF-16 that PowerShell's `>` writes.
        document = json.loads(raw)
        json.dumps(document, ensure_ascii=False).encode()  # a lone surrogate could not be printed later
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    number = document.get("format") if isinstance(document, dict) else None
    if type(number) is not int or number < 1:
        raise ValueError("it has no `format` number")
    if number > FORMAT:
        raise NewerFormat(f"it has format {number}, and this release reads format {FORMAT}")
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


class NewerFormat(ValueError):
    """Not damage: a later release wrote it, and it must be left alone."""


def read(path: Path, kind: type[T], fault: type[TrainreadyError], hint: str) -> T:
    try:
        with path.open("rb") as file:
            return parse(file.read(MAX_BYTES + 1), kind)
    except NewerFormat as error:
        refusal = TrainreadyError(f"cannot read {path}: {error}", hint="update trainready with its installer")
        refusal.exit_status = fault.exit_status
        raise refusal from None
    except OSError as error:
        raise fault(f"cannot read {path}: {error.strerror}", hint=hint) from None
    except ValueError as error:
        raise fault(f"cannot read {path}: {error}", hint=hint) from None


def encode(value: object) -> str:
    # ASCII, so that it survives any console's code page on its way to a file.
    return json.dumps({"format": FORMAT, **msgspec.to_builtins(value)}, indent=2) + "\n"


def write(path: Path, value: object) -> None:
    replace_file(path, encode(value).encode())


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
