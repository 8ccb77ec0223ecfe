"""Studio's HTTP server: the API, uploads and the page's files, all behind the guard."""

from __future__ import annotations

import inspect
import json
import mimetypes
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import FrameType
from typing import get_type_hints

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from trainready.core.errors import BadInput, TrainreadyError
from trainready.studio import api, uploads
from trainready.studio.allowed_folders import AllowedFolders, Forbidden, Missing
from trainready.studio.api.services import Services
from trainready.studio.guard import AccessPolicy, Guard
from trainready.studio.jobs import problem

PAGE = Path(__file__).with_name("page")
MAX_BODY_BYTES = 2**20
STATUSES = {uploads.TooLarge: 413, Forbidden: 403, Missing: 404, BadInput: 400, TrainreadyError: 500}


def _json(value: object, status: int = 200) -> Response:
    # A file's name that is not UTF-8 has lone surrogates, which msgspec refuses and json escapes.
    return Response(json.dumps(msgspec.to_builtins(value)), status, media_type="application/json")


async def _body(request: Request) -> object:
    body = bytearray()
    too_large = uploads.TooLarge("that is more than 1 MiB of text", hint="send less")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    async for block in request.stream():
        body += block
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return msgspec.json.decode(body or b"{}")


def _endpoint(function: Callable[..., object]) -> Callable[[Request], Awaitable[Response]]:
    """Wraps an API function in a handler that validates the request against the function's signature."""
    kinds = get_type_hints(function, include_extras=True)
    fields = [
        (name, kinds[name], msgspec.NODEFAULT if each.default is each.empty else each.default)
        for name, each in inspect.signature(function).parameters.items()
    ]
    arguments = msgspec.defstruct("Arguments", fields)

    async def endpoint(request: Request) -> Response:
        is_post = request.method == "POST"
        try:
            given = await _body(request) if is_post else dict(request.query_params)
            values = msgspec.structs.asdict(msgspec.convert(given, arguments, strict=is_post))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadInput(
                f"studio cannot use that: {error}", hint="correct it, or reload the page"
            ) from None
        return await run_in_threadpool(lambda: _json(function(**values)))

    return endpoint


def _error_response(_: Request, error: Exception) -> Response:
    if not isinstance(error, TrainreadyError):
        where = f": {name}" if (name := getattr(error, "filename", None)) else ""
        message = f"{getattr(error, 'strerror', None) or 'the request broke off'}{where}"
        error = BadInput(message, hint="check the path and the free space, then try again")
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    return _json({"error": problem(error)}, status)


def application(services: Services, policy: AccessPolicy) -> Guard:
    async def upload(request: Request) -> Response:
        return _json({"path": services.places.short(await uploads.receive(request, services.places.uploads))})

    # Windows takes these from its registry, where a script may be text/plain, and no browser would run it.
    for ending, kind in {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}.items():
        mimetypes.add_type(kind, ending)
    routes = [
        Route(path, _endpoint(function), methods=[verb]) for verb, path, function in api.routes(services)
    ]
    routes.append(Route("/api/upload", upload, methods=["POST"]))
    routes.append(Route("/download/{ticket}", services.downloads, methods=["GET"]))
    failures = dict.fromkeys((TrainreadyError, OSError, ClientDisconnect), _error_response)
    page = Mount("/", StaticFiles(directory=PAGE, html=True, follow_symlink=True))  # uv may link its files
    return Guard(Starlette(routes=[*routes, page], exception_handlers=failures), policy)


def serve(listener: socket.socket, policy: AccessPolicy, places: AllowedFolders, tools_file: Path) -> None:
    """Serves studio until Ctrl-C, or until its terminal closes."""
    services = Services(places, tools_file)
    # asyncio sets this only on sockets of its own. Without it, every answer waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            services.chats.stop_all()  # or it would wait for the page, which waits for the answer
            super().handle_exit(sig, frame)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            services.downloads.cancel_all()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        application(services, policy),
        lifespan="off",
        ws="none",
        log_level="error",
        access_log=False,  # the page's address holds the token
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=10,
    )
    server = Server(config)

    def on_hangup(*_: object) -> None:
        services.chats.stop_all()
        server.should_exit = True

    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, on_hangup)
    try:
        server.run([listener])
    finally:
        services.chats.close()
