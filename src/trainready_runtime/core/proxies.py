"""Proxy variables as desktops and companies set them, in the form that Python's HTTP clients accept.

httpx, which the Hub's client uses, refuses to start over any one value that it cannot parse, used or not.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.util import find_spec
from urllib.parse import urlsplit

SCHEMES = ("http", "https", "all")
SOCKS = ("socks5", "socks5h")
HINT = (
    "write it as http://HOST:PORT or socks5://HOST:PORT, or unset it; "
    "in a password, write / as %2F, ? as %3F and # as %23"
)


def variable_for(scheme: str, env: Mapping[str, str]) -> str | None:
    """The variable that holds this setting. The lower-case one wins, as in curl and urllib."""
    name = f"{scheme}_proxy"
    return next((each for each in (name, name.upper()) if env.get(each, "").strip()), None)


def normalized(value: str) -> str:
    """Adds a missing scheme, and reads the `socks://` that GNOME writes as SOCKS 5."""
    scheme, separator, address = value.strip().partition("://")
    if not separator:
        return f"http://{scheme}"
    return f"{'socks5h' if scheme.lower() == 'socks' else scheme}://{address}"


def why_unusable(url: str) -> str | None:
    """Never quotes the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and url.isprintable() and " " not in parts.hostname
    except ValueError:
        is_valid = False
    if not is_valid:
        return "is not a valid URL"
    if parts.scheme not in ("http", "https", *SOCKS):
        return "names a kind of proxy other than HTTP, HTTPS or SOCKS 5"
    if parts.scheme in SOCKS and not find_spec("socksio"):
        return "names a SOCKS proxy, which needs a package that `trainready add socksio` installs"
    return None


def first_unusable(env: Mapping[str, str]) -> str | None:
    """Says which variable is at fault and why, if any is."""
    for name in filter(None, (variable_for(scheme, env) for scheme in SCHEMES)):
        if reason := why_unusable(normalized(env[name])):
            return f"{name} {reason}"
    return None


def respelled(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that name a proxy, normalized."""
    names = [f"{scheme}_proxy" for scheme in SCHEMES]
    return {name: normalized(value) for name, value in env.items() if name.lower() in names and value.strip()}


def for_httpx(env: Mapping[str, str]) -> dict[str, str | None]:
    """The changes that httpx needs before it starts. None removes a variable."""
    changes: dict[str, str | None] = {}
    for name, url in respelled(env).items():
        is_overridden = name.lower() == "all_proxy" and variable_for("https", env)
        changes[name] = None if is_overridden and why_unusable(url) else url
    for name in ("no_proxy", "NO_PROXY"):
        if name in env:
            changes[name] = ",".join(filter(None, map(_exception_for_httpx, env[name].split(","))))
    return {name: value for name, value in changes.items() if value != env[name]}


def _exception_for_httpx(entry: str) -> str:
    """One entry of `no_proxy`. httpx takes an IPv6 address only without brackets, and no IPv6 range."""
    host = entry.strip()
    if host.startswith("[") and host.endswith("]"):
        return host[1:-1]
    is_ipv6 = host.count(":") > 1 and "://" not in host
    return "" if is_ipv6 and ("/" in host or "[" in host) else entry


def mend_environment() -> None:
    for name, value in for_httpx(os.environ).items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
