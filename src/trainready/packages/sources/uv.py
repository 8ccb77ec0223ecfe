"""Runs uv, without the user's settings that could redirect an install. No other module runs it."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from uv import find_uv_bin

from trainready.core import process
from trainready.core.errors import BadInput, TrainreadyError, Unreachable
from trainready.core.home import Home
from trainready.core.reporter import Reporter, redact
from trainready.packages.sources.network import hint_for
from trainready.packages.sources.settings import IndexSettings
from trainready_runtime.core import proxies

# These change how uv fetches and stores. Any other UV_ variable can change what it chooses, or where.
HARMLESS = re.compile(
    r"UV_(CACHE_DIR|LINK_MODE|HTTP_\w+|CONCURRENT_\w+|KEYRING_PROVIDER|PYTHON_(INSTALL_\w+|DOWNLOADS))"
)
REDIRECTING = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONHOME", "PYTHONPATH", "ROCM_SDK_TARGET_FAMILY")
PYTHON_DOWNLOADS = "https://releases.astral.sh/github/python-build-standalone/releases/download"
NETWORK_TROUBLE = re.compile(
    r"(?i)failed to (fetch|download)[^\n]*https?://|request failed after|error sending request|dns error"
)
# uv repeats the server's own words after the number, and servers differ in them.
NOT_SERVED = re.compile(r"\((?P<status>(403|404|410)\b[^\n]*?)\) for url \((?P<url>[^\s)]+)")


class UvFailed(TrainreadyError):
    pass


class IndexUnreachable(Unreachable):
    """uv, rather than our own HTTP client, could not reach an index."""


class Uv:
    def __init__(self, home: Home, settings: IndexSettings, reporter: Reporter) -> None:
        self.home, self.reporter = home, reporter
        self.env = {
            "UV_CACHE_DIR": str(home.cache),
            "UV_PYTHON_INSTALL_DIR": str(home.pythons),
            "UV_PYTHON_INSTALL_MIRROR": settings.mirrored(PYTHON_DOWNLOADS),
            **{
                name: value
                for name, value in os.environ.items()
                if HARMLESS.fullmatch(name) or not (name.startswith("UV_") or name in REDIRECTING)
            },
            **_proxy_variables(settings),
            **({"SSL_CERT_FILE": settings.certificates} if settings.certificates else {}),
            "UV_SYSTEM_CERTS": "1",
            "UV_NO_CONFIG": "1",
            "UV_NO_PROGRESS": "1",
            "UV_NO_WRAP": "1",
        }
        self.env["UV_CACHE_DIR"] = str(Path(self.env["UV_CACHE_DIR"]).absolute())  # uv runs in other folders

    def run(
        self, *arguments: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> str:
        """Runs uv and returns its stdout. Pass indexes in `env`, so that `ps` does not show their logins."""
        self.reporter.log(f"$ uv {' '.join(map(str, arguments))}")
        argv: process.Argv = [find_uv_bin(), "--color", "never", *arguments]
        done = process.run(argv, cwd=cwd, env=self.env | dict(env or {}))
        self.reporter.log(done.output)
        if done.ok:
            return done.stdout
        stderr = "\n".join(line for line in redact(done.output).splitlines() if "experimental" not in line)
        details = stderr.strip()[-1500:] or f"exit status {done.status}"
        if re.search("No space left|not enough space|quota exceeded", stderr):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self.env["UV_CACHE_DIR"])
        if missing := NOT_SERVED.search(stderr):
            raise _not_served(missing["url"], missing["status"].strip(), arguments, details)
        if NETWORK_TROUBLE.search(stderr):
            host = re.search(r"https?://([^/\s`)]+)", stderr)
            raise IndexUnreachable(
                f"cannot reach {host[1] if host else 'an index'}", details=details, hint=hint_for(stderr)
            )
        raise UvFailed(
            f"`uv {arguments[0]} {arguments[1]}` failed", details=details, hint="run the command again"
        )


def _proxy_variables(settings: IndexSettings) -> dict[str, str]:
    """Gives uv the proxy that our own client uses. uv prefers upper-case variables, and Python lower."""
    variables = proxies.respelled(os.environ)
    for scheme in (*proxies.SCHEMES, "no"):
        if name := proxies.variable_for(scheme, os.environ):
            variables[name.upper()] = variables.get(name, os.environ[name])
    if settings.proxy:
        variables |= dict.fromkeys(("HTTPS_PROXY", "HTTP_PROXY"), proxies.normalized(settings.proxy))
    return variables


def _not_served(url: str, status: str, arguments: Sequence[str | Path], details: str) -> TrainreadyError:
    """Builds the error for a 403, 404 or 410, which blames the user's URL or else the index."""
    outcome = "was not found, or is private" if status.startswith("403") else "was not found"
    message = f"{url} {outcome}: the server answers {status}"
    if any("://" in str(argument) for argument in arguments):
        return BadInput(message, hint="check the URL; a private file also needs a login, in ~/.netrc")
    hint = "the index does not serve that file: run it again later, or use another mirror"
    return IndexUnreachable(message, details=details, hint=hint)


def index_variables(settings: IndexSettings) -> dict[str, str]:
    """Returns the variables that give uv the user's sources, for all but the vendor's packages."""
    variables = {
        "UV_FIND_LINKS": ",".join(settings.wheelhouses),
        "UV_INDEX": " ".join(settings.extra_indexes),
        "UV_DEFAULT_INDEX": settings.default_index or "",
        # Passes over an index that answers 403, or holds only a stale copy, and otherwise keeps their order.
        "UV_INDEX_STRATEGY": "unsafe-first-match",
    }
    return {name: value for name, value in variables.items() if value}
