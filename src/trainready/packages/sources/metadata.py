"""Reads a wheel's METADATA while downloading as little of the wheel as its server allows."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import httpx

from trainready.packages.sources.download import PLAIN
from trainready.packages.sources.files import File

BLOCK_BYTES = 2**16
UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, OSError)


def metadata_in(wheel: Path | IO[bytes]) -> bytes | None:
    with suppress(*UNREADABLE), zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if re.fullmatch(r"[^/]+\.dist-info/METADATA", name):
                return archive.read(name)
    return None


def remote_metadata(client: httpx.Client, file: File) -> bytes | None:
    """Returns the METADATA, or None if the whole wheel must be downloaded to read it."""
    if file.has_metadata:
        with suppress(httpx.HTTPError):
            path, mark, query = file.url.partition("?")
            return client.get(f"{path}.metadata{mark}{query}").raise_for_status().content
    with suppress(httpx.HTTPError, KeyError, ValueError):
        headers = client.head(file.url, headers=PLAIN).raise_for_status().headers
        if headers["Accept-Ranges"] == "bytes":
            ranges = Ranges(client, file.url, int(headers["Content-Length"]))
            return metadata_in(io.BufferedReader(ranges, BLOCK_BYTES))
    return None


class Ranges(io.RawIOBase):
    """A file on a server, read by range requests."""

    def __init__(self, client: httpx.Client, url: str, size: int) -> None:
        self.client, self.url, self.size, self.position = client, url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}[whence]
        self.position = max(origin + offset, 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        start, end = self.position, min(self.position + len(buffer), self.size)
        if start >= end:
            return 0
        with self.client.stream(
            "GET", self.url, headers=PLAIN | {"Range": f"bytes={start}-{end - 1}"}
        ) as got:
            if not got.headers.get("Content-Range", "").startswith(f"bytes {start}-{end - 1}/"):
                raise OSError("the server ignored the range")
            block = got.read()[: end - start]
        buffer[: len(block)] = block
        self.position += len(block)
        return len(block)
