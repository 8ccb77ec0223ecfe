"""Streams uploaded data to disk: one file, or the files of a folder. An upload never overwrites another.

A folder's files gather in a hidden folder, their batch, which gets its name once all have arrived.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from trainready.core.disk_space import require_space
from trainready.core.errors import BadInput
from trainready.studio.allowed_folders import Missing
from trainready.studio.catalog import DATA_FILE, PICTURE_FILE
from trainready.studio.stamps import modified
from trainready.studio.train_form import unused

MAX_BYTES = 2 * 2**30
MAX_FILES = 20_000  # of a folder
ABANDONED_SECONDS = 24 * 3600
COPY_HINT = "copy it into one of studio's folders, and choose it there"
NOT_IN_NAMES = r'[\x00-\x1f\x7f<>:"|?*]'  # on Windows
DEVICE_NAME = r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)"


class TooLarge(BadInput):
    pass


def safe_name(name: str) -> tuple[str, str]:
    """Splits a file name into a stem that is valid on every system, and its extension."""
    name = re.split(r"[/\\]", name.strip())[-1]
    if not (ending := DATA_FILE.search(name)):
        hint = "give a JSON, JSONL, CSV, TSV, Excel, Parquet or text file"
        raise BadInput(f"`{name[:100]}` is not a kind of file that `train` reads", hint=hint)
    return _safe_stem(name[: ending.start()]), ending[0]


def _safe_stem(stem: str) -> str:
    stem = re.sub(rf"{NOT_IN_NAMES}|[/\\]", "_", stem).strip(". ")
    stem = re.sub(DEVICE_NAME, r"\1_", stem)
    return stem.encode(errors="replace")[:150].decode(errors="ignore") or "data"


def path_in_batch(name: str) -> Path:
    """Returns a file's path within its folder. It is never changed, because the data may name it."""
    parts = name.split("/")
    is_odd = any(
        not part or part.startswith(".") or re.search("[\0\\\\\ud800-\udfff]", part) for part in parts
    )
    if os.name == "nt":
        is_odd |= any(re.search(NOT_IN_NAMES, part) or re.search(DEVICE_NAME, part) for part in parts)
    if is_odd:
        raise BadInput(f"`{name[:100]}` cannot be stored under that name", hint=f"rename it, or {COPY_HINT}")
    if not (DATA_FILE.search(name) or PICTURE_FILE.search(name)):
        raise BadInput(f"`{name[:100]}` is neither data nor a picture", hint="leave it out")
    return Path(*parts)


def begin_batch(folder: Path) -> str:
    """Makes a new batch, and removes those that a closed tab has left behind."""
    for old in folder.glob(".batch-*"):
        if time.time() - modified(old) > ABANDONED_SECONDS:
            shutil.rmtree(old, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=".batch-", dir=folder)).name


def finish_batch(folder: Path, batch: str, name: str) -> Path:
    return _batch_folder(folder, batch).rename(unused(folder, _safe_stem(name)))


def _batch_folder(folder: Path, batch: str) -> Path:
    if not re.fullmatch(r"\.batch-\w{1,32}", batch, re.ASCII) or not (folder / batch).is_dir():
        raise Missing("that upload is no longer known", hint="upload the folder again")
    return folder / batch


def delete(folder: Path, name: str) -> None:
    """Deletes an uploaded file or folder, or a batch."""
    path = next((each for each in folder.iterdir() if each.name == name), None)
    if path is None:
        raise Missing("there is no such upload", hint="reload the page")
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


async def receive(request: Request, folder: Path, limit: int = MAX_BYTES) -> Path:
    """Stores the request's body under the query's `name`, within its `batch` if it has one."""
    name, batch = request.query_params.get("name", ""), request.query_params.get("batch")
    if (declared_size := int(request.headers.get("content-length", 0))) > limit:
        raise _too_large(limit)
    if batch:
        path = _batch_folder(folder, batch) / path_in_batch(name)
        require_space([(folder, declared_size)])
        path.parent.mkdir(parents=True, exist_ok=True)
        await _write(request, path, limit)
        return path

    stem, ending = safe_name(name)
    require_space([(folder, declared_size)])
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        partial = Path(scratch, "upload")
        await _write(request, partial, limit)
        if not partial.stat().st_size:
            raise BadInput(f"{stem}{ending} is empty", hint="choose another file")
        same = folder / f"{stem}{ending}"
        if same.is_file() and await run_in_threadpool(filecmp.cmp, partial, same, shallow=False):
            return same
        return partial.rename(unused(folder, stem, ending))


async def _write(request: Request, path: Path, limit: int) -> None:
    with path.open("xb") as file:
        async for block in request.stream():
            if file.tell() + len(block) > limit:
                raise _too_large(limit)
            await run_in_threadpool(file.write, block)


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"an upload may have at most {limit / 2**30:g} GiB", hint=COPY_HINT)
