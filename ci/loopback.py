"""A loopback file server that can act like a vendor's host or a bad network, for tests and benchmarks."""

from __future__ import annotations

import base64
import re
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

BLOCK_BYTES = 2**19


@dataclass
class Served:
    """How the server behaves, and what it has been asked for."""

    root: Path
    url: str = ""
    missing_status: int = 403  # as S3 answers
    ranges: bool = True
    cut_after: int | None = None  # bytes of a body, after which the connection drops
    bytes_per_second: float | None = None  # for all connections together
    credentials: str | None = None  # user:password
    certificate: Path | None = None  # with its key; the server then speaks HTTPS
    proxy: bool = False  # serves http://HOST/PATH from <root>/HOST/PATH, and opens no tunnel
    redirects: bool = False  # a link to a folder is a redirect, and holds no files of its own
    requests: list[tuple[str, str, str | None]] = field(default_factory=list)  # method, path, Range
    sent: dict[str, int] = field(default_factory=dict)  # bytes of body, by file name


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, served: Served) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.served, self.busy_until, self.lock = served, 0.0, threading.Lock()
        if served.certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(served.certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def throttle(self, count: int) -> None:
        """Sleeps until the bandwidth limit allows `count` more bytes."""
        if self.served.bytes_per_second:
            with self.lock:
                self.busy_until = max(self.busy_until, time.monotonic() - 0.05)
                turn = self.busy_until = self.busy_until + count / self.served.bytes_per_second
            time.sleep(max(turn - time.monotonic(), 0))

    def handle_error(self, request: object, client_address: object) -> None:
        pass  # clients that hang up are part of the tests


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def do_GET(self) -> None:
        served = self.server.served
        served.requests.append((self.command, self.path, self.headers["Range"]))
        url = urlsplit(self.path)
        path = served.root / (url.netloc if served.proxy else "") / unquote(url.path).lstrip("/")
        if path.is_dir():
            path /= "index.html"
        token = base64.b64encode((served.credentials or "").encode()).decode()
        header, refusal = ("Proxy-Authorization", 407) if served.proxy else ("Authorization", 401)
        if served.credentials and self.headers[header] != f"Basic {token}":
            self.refuse(refusal)
        elif served.redirects and path.parent.is_symlink():
            self.redirect(path)
        elif not path.is_file():
            self.refuse(served.missing_status)
        else:
            self.send_file(path)

    def do_HEAD(self) -> None:
        self.do_GET()

    def redirect(self, path: Path) -> None:
        served = self.server.served
        if path.name != "index.html":
            self.refuse(served.missing_status)
            return
        folder = path.parent.resolve().relative_to(served.root.resolve())
        self.send_response(302)
        self.send_header("Location", f"/{folder.as_posix()}/")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def send_file(self, path: Path) -> None:
        served, size = self.server.served, path.stat().st_size
        start, end = 0, size
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "") if served.ranges else None
        if asked and asked[1]:
            start, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
        elif asked:
            start = max(size - int(asked[2]), 0)
        if asked and start >= size:
            self.refuse(416)
            return
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
        if served.ranges:
            self.send_header("Accept-Ranges", "bytes")
        self.send_header(
            "Content-Type", "text/html" if path.suffix == ".html" else "application/octet-stream"
        )
        self.send_header("Content-Length", str(end - start))
        self.end_headers()
        if self.command == "GET":
            cut = min(end, start + (served.cut_after or size))
            self.close_connection |= cut < end
            self.send_body(path, start, cut)

    def send_body(self, path: Path, start: int, end: int) -> None:
        sent = self.server.served.sent
        with path.open("rb") as file, suppress(OSError):
            for offset in range(start, end, BLOCK_BYTES):
                count = min(BLOCK_BYTES, end - offset)
                self.server.throttle(count)
                sent[path.name] = sent.get(path.name, 0) + count
                self.connection.sendfile(file, offset, count)

    def refuse(self, status: int) -> None:
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def serve(root: Path, **behaviour: Any) -> Iterator[Served]:
    """Serves `root` on a free port. The keywords are fields of `Served`."""
    with Server(Served(Path(root), **behaviour)) as server:
        scheme = "https" if server.served.certificate else "http"
        server.served.url = f"{scheme}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.served
        finally:
            server.shutdown()
