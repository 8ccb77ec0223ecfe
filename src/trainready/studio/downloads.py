"""Streams a file, or a folder as a ZIP archive, to the holder of a short-lived ticket.

A browser's download cannot send the token in a header, and it keeps its URL in the list of downloads. So the
URL holds a ticket instead, which is good for one path and ends with the download.
"""

from __future__ import annotations

import io
import secrets
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import anyio
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from trainready.studio.allowed_folders import Missing
from trainready.studio.runs.export_files import in_folder

START_SECONDS = 60
RESUME_SECONDS = 600  # after the connection broke
BLOCK_BYTES = 2**20


@dataclass
class Ticket:
    path: Path
    expires: float


class _Pipe(io.RawIOBase):
    """Collects what zipfile writes. It cannot seek, so zipfile never goes back to what has been sent."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._written += data
        return len(data)

    def take(self) -> bytes:
        data = bytes(self._written)
        self._written.clear()
        return data


def zipped(folder: Path) -> Iterator[bytes]:
    """Yields a folder's archive, a block at a time. It is not compressed, since weights hardly shrink."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for file in in_folder(folder):
            entry = zipfile.ZipInfo.from_file(file, file.relative_to(folder.parent), strict_timestamps=False)
            with file.open("rb") as source, archive.open(entry, "w") as target:
                while block := source.read(BLOCK_BYTES):
                    target.write(block)
                    yield pipe.take()
    yield pipe.take()


def _response(path: Path) -> Response:
    name = f"{path.name}.zip" if path.is_dir() else path.name
    headers = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(name, errors='replace')}"}
    if path.is_dir():
        return StreamingResponse(zipped(path), media_type="application/zip", headers=headers)
    response = FileResponse(path, media_type="application/octet-stream", headers=headers)
    response.chunk_size = BLOCK_BYTES
    return response


class Downloads:
    """Issues tickets, and is the ASGI application that answers /download/{ticket}."""

    def __init__(self) -> None:
        self._tickets: dict[str, Ticket] = {}
        self._transfers: set[anyio.CancelScope] = set()

    def offer(self, path: Path) -> str:
        """Returns a URL for the path, relative to the page."""
        name = secrets.token_hex(24)
        self._tickets[name] = Ticket(path, time.monotonic() + START_SECONDS)
        return f"download/{name}"

    def cancel_all(self) -> None:
        for transfer in self._transfers:
            transfer.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = scope["path_params"]["ticket"]
        ticket = self._tickets.get(name)
        if not ticket or ticket.expires < time.monotonic() or not ticket.path.exists():
            raise Missing("that download's address is no longer valid", hint="press Download again")

        async def send_and_keep_ticket(message: Message) -> None:
            ticket.expires = time.monotonic() + RESUME_SECONDS
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and scope["method"] == "GET":
                self._tickets.pop(name, None)
            await send(message)

        with anyio.CancelScope() as transfer:
            self._transfers.add(transfer)
            try:
                await _response(ticket.path)(scope, receive, send_and_keep_ticket)
            finally:
                self._transfers.remove(transfer)
