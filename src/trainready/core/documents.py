"""Reads and writes the JSON files that trainready stores, each of which has a `format` number."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from trainready.core.errors import Hint, TrainreadyError
from trainready_runtime.core.storage import replace_file

FORMAT = 1
MAX_BYTES = 16 * 2**20  # a snapshot of 64 GPUs is under 1 MiB

T = TypeVar("T")


def parse(raw: bytes, kind: type[T]) -> T:
    """Decodes a document. Raises ValueError with the reason, or NewerFormat."""
    if len(raw) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES // 2**20} MiB")
    if not raw.strip():
        raise ValueError("it is empty")
    try:
        # PowerShell's `>` writes UTF-16.
        document = msgspec.json.decode(raw.decode(json.detect_encoding(raw)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (UnicodeError, msgspec.MsgspecError) as error:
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
    """A later release wrote the document. It is not damaged, and must be left alone."""


def read(path: Path, kind: type[T], fault: type[TrainreadyError], hint: Hint) -> T:
    """Reads a document, and raises `fault` with `hint` if it is missing or damaged."""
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
    """Returns the JSON text. It is ASCII, so it survives being redirected through any console."""
    return json.dumps({"format": FORMAT, **msgspec.to_builtins(value)}, indent=2) + "\n"


def write(path: Path, value: object) -> None:
    replace_file(path, encode(value).encode())


def now() -> str:
    """Returns the current time in UTC, as documents store it."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
