"""Sends each request directly or through a proxy, by the rules that uv and curl follow."""

from __future__ import annotations

import ipaddress
import os
import ssl
from contextlib import suppress
from urllib.request import getproxies, proxy_bypass_environment  # type: ignore[attr-defined]

import httpx

from trainready.core.errors import BadInput
from trainready_runtime.core import proxies


class ProxyRouter(httpx.BaseTransport):
    """Picks the proxy for each request.

    httpx's own routing supports no address ranges in NO_PROXY, and fails on a bad proxy that no request uses.
    """

    def __init__(self, context: ssl.SSLContext, pip_proxy: str | None) -> None:
        self._context, self._pip_proxy = context, pip_proxy
        self._settings = getproxies()  # the variables, or else those of Windows or macOS
        self._transports: dict[str | None, httpx.HTTPTransport] = {}

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        proxy = self.proxy_for(request.url)
        if proxy not in self._transports:
            self._transports.setdefault(proxy, httpx.HTTPTransport(verify=self._context, proxy=proxy))
        return self._transports[proxy].handle_request(request)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()

    def proxy_for(self, url: httpx.URL) -> str | None:
        scheme = url.scheme if self._settings.get(url.scheme, "").strip() else "all"
        setting = self._pip_proxy or self._settings.get(scheme, "").strip()
        if not setting or _is_exempt(url, self._settings.get("no", "")):
            return None
        proxy = proxies.normalized(setting)
        if reason := proxies.why_unusable(proxy):
            variable = proxies.variable_for(scheme, os.environ) or "the system's proxy setting"
            name = "pip's `proxy` setting" if self._pip_proxy else variable
            raise BadInput(f"{name} {reason}", hint=proxies.HINT)
        return proxy


def _is_exempt(url: httpx.URL, no_proxy: str) -> bool:
    entries = [entry.strip() for entry in no_proxy.split(",")]
    for entry in entries:
        with suppress(ValueError):  # one of the two is a name
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    names = ",".join(entry.rpartition("://")[2].removeprefix("*") for entry in entries)
    return "*" in entries or bool(proxy_bypass_environment(url.netloc.decode(), {"no": names}))
