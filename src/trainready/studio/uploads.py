"""Streams an uploaded data file to disk. An upload never overwrites another file."""

from __future__ import annotations

import filecmp
import re
import tempfile
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from trainready.core.disk_space import require_space
from trainready.core.errors import BadInput
from trainready.studio.catalog import DATA_FILE
from trainready.studio.train_form import unused

MAX_BYTES = 2 * 2**30


class TooLarge(BadInput):
    pass


def safe_name(name: str) -> tuple[str, str]:
    """Splits a file name into a stem that is valid on every system, and its extension."""
    name = re.split(r"[/\\]", name.strip())[-1]
    if not (ending := DATA_FILE.search(name)):
        hint = "give a JSON, JSONL, CSV, TSV, Excel, Parquet or text file"
        raise BadInput(f"`{name[:100]}` is not a kind of file that `train` reads", hint=hint)
    stem = re.sub(r'[\x00-\x1f\x7f<>:"|?*]', "_", name[: ending.start()]).strip(". ")
    stem = re.sub(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)", r"\1_", stem)
    return stem.encode(errors="replace")[:150].decode(errors="ignore") or "data", ending[0]


async def receive(request: Request, folder: Path, limit: int = MAX_BYTES) -> Path:
    hint = "copy it into one of studio's folders, and choose it there"
    too_large = TooLarge(f"an upload may have at most {limit / 2**30:g} GiB", hint=hint)
    if (declared_size := int(request.headers.get("content-length", 0))) > limit:
        raise too_large
    stem, ending = safe_name(request.query_params.get("name", ""))
    require_space([(folder, declared_size)])
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        partial = Path(scratch, "upload")
        with partial.open("wb") as file:
            async for block in request.stream():
                if file.tell() + len(block) > limit:
                    raise too_large
                await run_in_threadpool(file.write, block)
        if not partial.stat().st_size:
            raise BadInput(f"{stem}{ending} is empty", hint="choose another file")
        same = folder / f"{stem}{ending}"
        if same.is_file() and await run_in_threadpool(filecmp.cmp, partial, same, shallow=False):
            return same
        return partial.rename(unused(folder, stem, ending))
