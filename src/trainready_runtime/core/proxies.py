"""Rewrites proxy variables, as desktops and companies set them, into a form that Python's clients accept.

httpx, which the Hub's client uses, fails on any value that it cannot parse, even one that it would not use.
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
    """Returns the name of the variable for this scheme. The lower-case one wins, as in curl and urllib."""
    name = f"{scheme}_proxy"
    return next((each for each in (name, name.upper()) if env.get(each, "").strip()), None)


def normalized(value: str) -> str:
    """Adds a missing scheme, and reads the `socks://` that GNOME writes as SOCKS 5."""
    scheme, separator, address = value.strip().partition("://")
    if not separator:
        return f"http://{scheme}"
    return f"{'socks5h' if scheme.lower() == 'socks' else scheme}://{address}"


def why_unusable(url: str) -> str | None:
    """Returns why a proxy URL cannot be used, or None. It never quotes the URL, which may hold a password."""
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
    """Returns the first unusable variable's name with the reason, or None."""
    for name in filter(None, (variable_for(scheme, env) for scheme in SCHEMES)):
        if reason := why_unusable(normalized(env[name])):
            return f"{name} {reason}"
    return None


def respelled(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that name a proxy, with normalized values."""
    names = [f"{scheme}_proxy" for scheme in SCHEMES]
    return {name: normalized(value) for name, value in env.items() if name.lower() in names and value.strip()}


def for_httpx(env: Mapping[str, str]) -> dict[str, str | None]:
    """Returns the changes to `env` that httpx needs. None removes a variable."""
    changes: dict[str, str | None] = {}
    for name, url in respelled(env).items():
        is_overridden = name.lower() == "all_proxy" and variable_for("https", env)
        changes[name] = None if is_overridden and why_unusable(url) else url
    for name in ("no_proxy", "NO_PROXY"):
        if name in env:
            changes[name] = ",".join(filter(None, map(_exception_for_httpx, env[name].split(","))))
    return {name: value for name, value in changes.items() if value != env[name]}


def _exception_for_httpx(entry: str) -> str:
    """Rewrites one entry of `no_proxy`. httpx takes no IPv6 range, and no brackets around an address."""
    host = entry.strip()
    if host.startswith("[") and host.endswith("]"):
        return host[1:-1]
    is_ipv6 = host.count(":") > 1 and "://" not in host
    return "" if is_ipv6 and ("/" in host or "[" in host) else entry


def mend_environment() -> None:
    """Applies `for_httpx` to this process."""
    for name, value in for_httpx(os.environ).items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
