"""Creates the HTTP client, with the user's certificates, proxy and credentials, and explains its errors."""

from __future__ import annotations

import netrc
import os
import re
import ssl
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

import httpx
import truststore

from trainready import __version__
from trainready.core.errors import BadInput, Unreachable
from trainready.packages.sources.proxies import ProxyRouter
from trainready.packages.sources.settings import IndexSettings
from trainready_runtime.core.proxies import variable_for

TIMEOUT = httpx.Timeout(30, connect=10)
NETWORK_HINT = (
    "check the connection and HTTPS_PROXY, or name a mirror in TRAINREADY_MIRROR; then run it again"
)


class Credentials(httpx.Auth):
    """Sends a login from a source's URL or from .netrc, only to the server that it belongs to."""

    def __init__(self, settings: IndexSettings) -> None:
        self._logins: dict[tuple[str, str, int | None], tuple[str, str]] = {}
        self._netrc: netrc.netrc | None = None
        for text in filter(None, [settings.mirror, *(source.url for source in settings.user_sources)]):
            url = httpx.URL(text)
            if url.userinfo:
                self._logins[url.scheme, url.host, url.port] = url.username, url.password
        with suppress(OSError, netrc.NetrcParseError):
            self._netrc = netrc.netrc(os.environ.get("NETRC"))

    def login_for(self, url: httpx.URL) -> tuple[str, str] | None:
        saved = self._netrc.hosts.get(url.host) if self._netrc else None
        return self._logins.get((url.scheme, url.host, url.port)) or (saved and (saved[0], saved[2] or ""))

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        if login := self.login_for(request.url):
            yield from httpx.BasicAuth(*login).auth_flow(request)
        else:
            yield request


def ssl_context(settings: IndexSettings) -> ssl.SSLContext:
    """Returns a context that trusts the user's certificate file if one is set, or else the system's store."""
    if not settings.certificates:
        return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=settings.certificates)
    except OSError as error:
        message = f"cannot read the certificates in {settings.certificates}: {error.strerror or error}"
        raise BadInput(message, hint="correct SSL_CERT_FILE, or pip's `cert` setting") from None


def open_client(settings: IndexSettings) -> httpx.Client:
    try:
        return httpx.Client(
            auth=Credentials(settings),
            transport=ProxyRouter(ssl_context(settings), settings.proxy),
            timeout=TIMEOUT,
            follow_redirects=True,
            headers={"User-Agent": f"trainready/{__version__}"},
        )
    except (ValueError, httpx.InvalidURL):  # the parser's message may quote a part of a password
        hint = (
            "correct TRAINREADY_MIRROR, or the index that pip's or uv's settings name; "
            "in a password, write / as %2F, ? as %3F and # as %23"
        )
        raise BadInput("a mirror or an index is not a valid URL", hint=hint) from None


def local_path(url: str) -> Path | None:
    """Returns the path of a `file:` URL, or None for any other URL."""
    parts = urlsplit(url)
    share = f"//{parts.netloc}" if parts.netloc not in ("", "localhost") else ""
    return Path(url2pathname(share + parts.path)) if parts.scheme == "file" else None


def unreachable(url: str, problem: Exception | int, default_hint: str = NETWORK_HINT) -> Unreachable:
    """Builds the error for a failed request. `problem` is an exception or an HTTP status."""
    host = urlsplit(url).netloc.rpartition("@")[2] or url
    reason = f"it answered {problem}" if isinstance(problem, int) else str(problem) or type(problem).__name__
    hint = hint_for(reason, urlsplit(url).scheme, default_hint)
    return Unreachable(f"cannot reach {host}: {reason}", hint=hint)


def hint_for(trouble: str, scheme: str = "https", default: str = NETWORK_HINT) -> str:
    """Picks a hint from the text of a network error, whether it is httpx's or uv's."""
    if re.search(r"\b407 Proxy|error \(407\b|answered 407|(?i:proxy authentication)", trouble):
        return _proxy_login_hint(scheme)
    if re.search(r"\b401 Unauthorized|error \(401\b|answered 401", trouble):
        return "give the login in that server's URL, as https://USER:PASSWORD@HOST/..., or in ~/.netrc"
    if "certificate" in trouble.lower():
        return "if a proxy signs your traffic, add its root to the system's store or name it in SSL_CERT_FILE"
    return default


def _proxy_login_hint(scheme: str) -> str:
    """Says where to put the proxy's login: in the variable that is in effect, since no other is read."""
    form = "as http://USER:PASSWORD@HOST:PORT"
    variable = variable_for(scheme, os.environ) or variable_for("all", os.environ)
    if variable is None:
        return f"give the proxy's login {form}, in pip's `proxy` setting or else in {scheme}_proxy"
    if "@" in os.environ[variable]:
        return f"the proxy refused the login in {variable}: correct it. NTLM and Kerberos need a local relay"
    return f"give the proxy's login in {variable}, {form}"
