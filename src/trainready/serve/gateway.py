"""Stands between API clients and a llama-server that has a projector.

llama-server downloads any image URL that a client names, and has no option against that. Its decoder also
ignores EXIF rotation and transparency, and cannot read WebP. So the gateway replaces the pictures in each
request. The response is relayed as it arrives, without being parsed.
"""

from __future__ import annotations

import json
import secrets
import selectors
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from urllib.parse import urlsplit

import h11

from trainready.core.errors import BadInput, TrainreadyError
from trainready.llamacpp.server import Server, client_for, free_port, url_of
from trainready.serve.image_parts import Convert, rewrite_pictures

MAX_REQUEST_MIB = 100  # llama-server's own limit
SILENCE_SECONDS = 600  # how long a client may stall while it sends or receives
BLOCK_BYTES = 2**16
KEY_HEADERS = (b"authorization", b"x-api-key")
REWRITTEN_HEADERS = (
    *KEY_HEADERS,
    b"connection",
    b"content-length",
    b"content-type",
    b"transfer-encoding",
    b"expect",
)


class TooLarge(BadInput):
    """The request is beyond llama-server's limit."""


@contextmanager
def gateway(upstream: Server, convert: Convert, *, host: str, port: int, key: str) -> Iterator[Server]:
    """Listens until the block ends. Yields the server as clients see it, who never learn `upstream`'s key."""
    port = free_port(host, port)
    url = url_of(host, port)
    with _Listener((host, port), upstream, convert, key) as listener, client_for(url, key) as client:
        threading.Thread(target=listener.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield replace(upstream, url=url, key=key, client=client)
        finally:
            listener.shutdown()


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN
    allow_reuse_address = not hasattr(socket, "SO_EXCLUSIVEADDRUSE")  # on Windows, that would share the port

    def __init__(self, address: tuple[str, int], upstream: Server, convert: Convert, key: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.upstream, self.convert, self.key = upstream, convert, key
        super().__init__(address, _Exchange)


class _Exchange(socketserver.BaseRequestHandler):
    """One request and its response. The connection then closes, so no request can pass unread."""

    server: _Listener
    request: socket.socket

    def handle(self) -> None:
        self.http = h11.Connection(h11.SERVER)
        self.request.settimeout(SILENCE_SECONDS)
        with suppress(OSError):  # the client has left, or llama-server has stopped
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                head = self._next_event()
                if isinstance(head, h11.Request):
                    self._relay(self._rewritten(head))
            except h11.RemoteProtocolError as error:
                self._refuse(HTTPStatus.BAD_REQUEST, f"the request is not valid HTTP: {error}")
            except TrainreadyError as error:
                is_large = isinstance(error, TooLarge)
                status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE if is_large else HTTPStatus.BAD_REQUEST
                self._refuse(status, f"{error.message}; {error.hint}")
            # Closing while the client is still sending would reset the connection, and lose the response.
            self.request.shutdown(socket.SHUT_WR)
            while self.request.recv(BLOCK_BYTES):
                pass

    def _next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.request.recv(BLOCK_BYTES))
        return event

    def _rewritten(self, head: h11.Request) -> bytes:
        """Reads the request's body, and returns the request that llama-server gets.

        One without the key goes on without its body, for llama-server to refuse or to answer with its page.
        """
        has_key = self._has_key(head)
        body = self._read_body(head) if has_key else b""
        body = _with_pictures_converted(body, self.server.convert) if body else b""
        headers = [(name, value) for name, value in head.headers if name not in REWRITTEN_HEADERS]
        headers += [(b"connection", b"close"), (b"content-length", b"%d" % len(body))]
        # curl's default type is that of a form, which llama-server limits to less than a photo takes.
        headers.append((b"content-type", b"application/json"))
        if has_key:
            headers.append((b"authorization", f"Bearer {self.server.upstream.key}".encode()))
        if b"host" not in dict(headers):  # HTTP/1.0 needs none
            headers.append((b"host", b"localhost"))
        request = h11.Request(method=head.method, target=head.target, headers=headers)
        return h11.Connection(h11.CLIENT).send(request) + body

    def _has_key(self, head: h11.Request) -> bool:
        given = [value.removeprefix(b"Bearer ") for name, value in head.headers if name in KEY_HEADERS]
        return any(secrets.compare_digest(each, self.server.key.encode()) for each in given)

    def _read_body(self, head: h11.Request) -> bytes:
        _require_within_limit(int(dict(head.headers).get(b"content-length", 0)))
        if self.http.they_are_waiting_for_100_continue:
            go_on = h11.InformationalResponse(status_code=100, reason="Continue", headers=[])
            self.request.sendall(self.http.send(go_on))
        body = bytearray()
        while isinstance(event := self._next_event(), h11.Data):
            body += event.data
            _require_within_limit(len(body))
        return bytes(body)

    def _relay(self, request: bytes) -> None:
        """Copies the response to the client. If the client hangs up, so do we, which ends generation."""
        url = urlsplit(self.server.upstream.url)
        upstream = socket.create_connection((url.hostname, url.port or 0))
        with upstream, selectors.DefaultSelector() as selector:
            upstream.sendall(request)
            selector.register(upstream, selectors.EVENT_READ)
            selector.register(self.request, selectors.EVENT_READ)
            while True:
                for ready, _ in selector.select():
                    source = upstream if ready.fileobj is upstream else self.request
                    block = source.recv(BLOCK_BYTES)
                    if not block:
                        return
                    if source is upstream:
                        self.request.sendall(block)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """Answers with an error in a form that the clients of both APIs read."""
        error = {"code": status.value, "type": "invalid_request_error", "message": message}
        body = json.dumps({"type": "error", "error": error}).encode()
        headers = {
            "Content-Type": "application/json",
            "Content-Length": str(len(body)),
            "Connection": "close",
            "Access-Control-Allow-Origin": "*",  # as llama-server does, so that a web page can show the error
        }
        head = h11.Response(status_code=status.value, reason=status.phrase, headers=list(headers.items()))
        self.request.sendall(self.http.send(head) + body)


def _with_pictures_converted(body: bytes, convert: Convert) -> bytes:
    """Always encodes the JSON anew, so that llama-server cannot read into it what we did not."""
    try:
        document = json.loads(body)
        if isinstance(document, dict):
            rewrite_pictures(document, convert)
        encoded = json.dumps(document, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise BadInput(f"the request is not JSON: {error}", hint="send a JSON object, in UTF-8") from None
    _require_within_limit(len(encoded))
    return encoded


def _require_within_limit(size: int) -> None:
    if size > MAX_REQUEST_MIB * 2**20:
        message = f"the request takes more than {MAX_REQUEST_MIB} MiB, as sent or with its pictures as PNG"
        raise TooLarge(message, hint="send fewer or smaller pictures")
