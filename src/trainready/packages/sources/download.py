"""Downloads files with resume and a hash check, and keeps wheels in the wheelhouse."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Iterator
from pathlib import Path

import httpx
from msgspec.structs import replace

from trainready.core.errors import BuildFault
from trainready.core.reporter import Advance
from trainready.packages.sources import inventory
from trainready.packages.sources.files import File
from trainready.packages.sources.listing import MISSING
from trainready.packages.sources.network import NETWORK_HINT, local_path, unreachable
from trainready_runtime.core.storage import rename

PAUSES = (0.2, 1, 3, 8)  # seconds between attempts that make no progress
CHUNKS_PER_BLOCK = 16
PLAIN = {"Accept-Encoding": "identity"}  # so that a range counts the file's own bytes


class Cancelled(Exception):
    pass


def digest_of(path: Path) -> hashlib._Hash:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest


class Wheelhouse:
    """A folder of downloaded files, each of which is downloaded only once."""

    def __init__(self, folder: Path, client: httpx.Client) -> None:
        self.folder, self.client = folder, client

    def path_of(self, file: File) -> Path:
        """Returns where the file is or will be. A local file is used in place."""
        local = local_path(file.url)
        return local if local and local.is_file() else self.folder / file.filename

    def with_size(self, file: File) -> File:
        """Returns the file with its size, asking the server if the index gave none."""
        if file.size is not None:
            return file
        if local := local_path(file.url):
            return replace(file, size=local.stat().st_size) if local.is_file() else file
        try:
            response = self.client.head(file.url, headers=PLAIN)
            return replace(file, size=int(response.raise_for_status().headers["Content-Length"]))
        except (httpx.HTTPError, KeyError, ValueError):
            return file  # some servers refuse HEAD; the download will tell of any real trouble

    def bytes_missing(self, file: File) -> int:
        if self.path_of(file).is_file():
            return 0
        partial = self._partial(file)
        return max((file.size or 0) - (partial.stat().st_size if partial.exists() else 0), 0)

    def fetch(self, file: File, advance: Advance, cancelled: threading.Event) -> File:
        """Downloads the file unless it is here, and returns it with its hash and size."""
        if cancelled.is_set():
            raise Cancelled
        path = self.path_of(file)
        if path.is_file():
            sha256, size = digest_of(path).hexdigest(), path.stat().st_size
            if file.sha256 in (None, sha256) and file.size in (None, size):
                return replace(file, sha256=sha256, size=size)
        if local_path(file.url):
            state = "does not have the hash that is on record for it" if path.is_file() else "is gone"
            raise BuildFault(f"{local_path(file.url)} {state}", hint="replace that file, then run it again")
        inventory.require_replaceable(path)
        partial = self._partial(file)
        sha256 = download_checked(self.client, file, partial, advance, cancelled)
        inventory.add(self.folder, path.name, sha256)
        rename(partial, path)
        return replace(file, sha256=sha256, size=path.stat().st_size)

    def _partial(self, file: File) -> Path:
        identity = file.sha256 or hashlib.sha256(f"{file.url} {file.size}".encode()).hexdigest()
        return self.folder / f"{file.filename}.{identity[:12]}.part"


def download_checked(
    client: httpx.Client,
    file: File,
    partial: Path,
    advance: Advance,
    cancelled: threading.Event,
    network_hint: str = NETWORK_HINT,
) -> str:
    """Downloads a file into `partial`, resuming from what is there. Checks and returns its SHA-256."""
    resumed = partial.exists()
    sha256 = _download(client, file, partial, advance, cancelled, network_hint)
    if file.sha256 not in (None, sha256) and resumed:  # the part from an earlier run may be the corrupt one
        partial.unlink()
        sha256 = _download(client, file, partial, advance, cancelled, network_hint)
    if file.sha256 not in (None, sha256):
        partial.unlink()
        raise BuildFault(
            f"{file.filename} arrived with the wrong hash, and was discarded",
            details=f"expected {file.sha256}\nreceived {sha256}\nfrom {file.url}",
            hint="a mirror or a proxy may hold a damaged copy: run it again, or use another mirror",
        )
    return sha256


def _download(
    client: httpx.Client,
    file: File,
    partial: Path,
    advance: Advance,
    cancelled: threading.Event,
    network_hint: str,
) -> str:
    """Retries until the file is complete, or until several attempts in a row make no progress."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    transfer = Transfer(file, partial)
    furthest, pauses = transfer.done, iter(PAUSES)
    while True:
        try:
            if transfer.attempt(client, advance, cancelled):
                return transfer.digest.hexdigest()
            problem: Exception | int = httpx.ReadError("the file ended early")
        except httpx.HTTPStatusError as error:
            problem = error.response.status_code
            if problem in MISSING:
                message = f"the server answers {problem} for {file.filename}"
                raise BuildFault(message, details=file.url, hint="use another mirror") from None
        except httpx.HTTPError as error:
            problem = error
        if transfer.done > furthest:
            furthest, pauses = transfer.done, iter(PAUSES)
            continue
        pause = next(pauses, None)
        if pause is None or problem == 401:
            failure = unreachable(file.url, problem, network_hint)
            failure.details = f"What has arrived of {file.filename} is kept, and the next run resumes it."
            raise failure
        if cancelled.wait(pause):
            raise Cancelled


class Transfer:
    """The state of one file's download, kept from one attempt to the next."""

    def __init__(self, file: File, partial: Path) -> None:
        self.file, self.partial = file, partial
        self.digest, self.done = digest_of(partial), partial.stat().st_size

    def attempt(self, client: httpx.Client, advance: Advance, cancelled: threading.Event) -> bool:
        """Requests the rest of the file, and returns whether it is now complete."""
        if self.done == self.file.size:
            return True
        headers = PLAIN | ({"Range": f"bytes={self.done}-"} if self.done else {})
        with client.stream("GET", self.file.url, headers=headers) as response:
            if response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
                self._start_over()
                return False
            response.raise_for_status()
            if not response.headers.get("Content-Range", "").startswith(f"bytes {self.done}-"):
                self._start_over()  # this server cannot resume
            with self.partial.open("ab") as output:
                for block in _blocks(response):
                    if cancelled.is_set():
                        raise Cancelled
                    output.write(block)
                    self.digest.update(block)
                    self.done += len(block)
                    advance(self.file.filename, self.done)
        return self.done >= (self.file.size or 0)

    def _start_over(self) -> None:
        self.partial.write_bytes(b"")
        self.digest, self.done = hashlib.sha256(), 0


def _blocks(response: httpx.Response) -> Iterator[bytes]:
    """Joins the response's 16 KiB chunks into larger blocks.

    httpx can do so too, but it drops its buffer when the connection breaks.
    """
    chunks: list[bytes] = []
    try:
        for chunk in response.iter_bytes():
            chunks.append(chunk)
            if len(chunks) == CHUNKS_PER_BLOCK:
                yield b"".join(chunks)
                chunks.clear()
    except httpx.TransportError:
        yield b"".join(chunks)
        raise
    yield b"".join(chunks)
