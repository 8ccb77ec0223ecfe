"""Checks every request's Host and Origin headers and, under /api/, its token."""

from __future__ import annotations

import ipaddress
import re
import secrets
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# With Trusted Types and no policy, the browser refuses any text as markup, whatever our scripts do.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
}
# The frame in which a model's page runs. It may use only what it carries inline.
CANVAS_HEADERS = HEADERS | {
    "Content-Security-Policy": (
        "sandbox allow-scripts allow-forms; default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; "
        "style-src 'unsafe-inline'; img-src data: blob:; media-src data: blob:; font-src data:; "
        "frame-src 'none'; base-uri about:; form-action 'none'; frame-ancestors 'self'"
    ),
    # These cover what that policy does not, in the browsers that know them: WebRTC and connection hints.
    "Connection-Allowlist": "(); webrtc=block",
    "X-DNS-Prefetch-Control": "off",
}
# An empty frame in which only the allowlist forbids requests, to check that the browser enforces it.
CANVAS_CHECK_HEADERS = CANVAS_HEADERS | {
    "Content-Security-Policy": "default-src 'none'; connect-src 'self'; frame-ancestors 'self'"
}
HEADERS_BY_PATH = {"/chat/canvas.html": CANVAS_HEADERS, "/chat/canvas-check.html": CANVAS_CHECK_HEADERS}
HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::\d{1,5})?")
ADDRESS_HINT = "open the address that `trainready studio` printed"


@dataclass
class AccessPolicy:
    """The token and the host names that studio accepts."""

    token: str
    names: set[str]

    @classmethod
    def new(cls, host: str) -> AccessPolicy:
        own = socket.gethostname().lower()
        names = [] if ipaddress.ip_address(host).is_loopback else [own, f"{own.partition('.')[0]}.local"]
        return cls(secrets.token_hex(24), {"localhost", *names})

    def accepts_host(self, host: str) -> bool:
        """Returns whether a Host header is acceptable.

        Any port and any IP address is, since port forwarding changes both. DNS rebinding needs a name.
        """
        if not (found := HOST.fullmatch(host)):
            return False
        name = found[1] or found[2]
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self.names
        return True

    def refusal(self, path: str, headers: Mapping[str, str]) -> tuple[int, str] | None:
        """Returns the HTTP status and message with which to refuse a request, or None to allow it."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self.accepts_host(host):
            return 403, "studio does not answer to that host name"
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return 403, "studio answers only its own page"
        scheme, _, token = headers.get("authorization", "").partition(" ")
        has_token = scheme.lower() == "bearer" and secrets.compare_digest(token.encode(), self.token.encode())
        return (401, "this needs studio's token") if _is_api(path) and not has_token else None


def _is_api(path: str) -> bool:
    return f"{path}/".startswith("/api/")


@dataclass
class Guard:
    """ASGI middleware that enforces an `AccessPolicy`, and adds the security headers."""

    app: ASGIApp
    policy: AccessPolicy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                is_private = _is_api(scope["path"]) or scope["path"].startswith("/download/")
                caching = "no-store" if is_private else "no-cache"
                headers = HEADERS_BY_PATH.get(scope["path"], HEADERS)
                MutableHeaders(scope=message).update(headers | {"Cache-Control": caching})
            await send(message)

        app = self.app
        if refusal := self.policy.refusal(scope["path"], Headers(scope=scope)):
            status, message = refusal
            error = {"error": {"message": message, "details": "", "hint": ADDRESS_HINT}}
            app = JSONResponse(error, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)
        await app(scope, receive, with_headers)
