"""Reads the mirrors and wheelhouses that the user has configured for pip or uv. uv ignores pip's."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs
import tomli
from msgspec import Struct

from trainready.core.errors import BadInput

YES = ("1", "true", "yes", "on")


class Source(Struct, frozen=True):
    url: str
    flat: bool = False  # one page or folder of files, as against an index with a page for each name


class IndexSettings(Struct, frozen=True):
    default_index: str | None = None  # None leaves it to uv
    extra_indexes: tuple[str, ...] = ()
    wheelhouses: tuple[str, ...] = ()
    no_index: bool = False
    mirror: str | None = None
    certificates: str | None = None
    proxy: str | None = None

    @property
    def user_sources(self) -> list[Source]:
        indexes = () if self.no_index else (*self.extra_indexes, *filter(None, [self.default_index]))
        return [*(Source(url, flat=True) for url in self.wheelhouses), *map(Source, indexes)]

    def mirrored(self, url: str) -> str:
        """Returns a vendor's URL, rewritten to `<mirror>/<host>/<path>` if TRAINREADY_MIRROR is set."""
        if not self.mirror or not url.startswith(("http://", "https://")):
            return url
        return f"{self.mirror}/{url.partition('://')[2]}"


def read_settings(env: Mapping[str, str] = os.environ) -> IndexSettings:
    pip, uv = _pip_options(env), _uv_options(env)
    extras = [*uv["extra"], *_split_locations(pip.get("extra-index-url", ""))]
    wheelhouses = [*uv["find-links"], *_split_locations(pip.get("find-links", ""))]
    default = next(filter(None, [*uv["default"], pip.get("index-url")]), None)
    mirror = env.get("TRAINREADY_MIRROR", "").strip()
    certificates = env.get("SSL_CERT_FILE") or pip.get("cert") or env.get("REQUESTS_CA_BUNDLE")
    proxy = pip.get("proxy")
    if proxy and "://" not in proxy:
        proxy = f"http://{proxy}"
    return IndexSettings(
        default_index=as_url(default) if default else None,
        extra_indexes=tuple(dict.fromkeys(map(as_url, extras))),
        wheelhouses=tuple(dict.fromkeys(map(as_url, wheelhouses))),
        no_index=pip.get("no-index", "").lower() in YES,
        mirror=as_url(mirror).rstrip("/") if mirror else None,
        # Absolute, since uv runs in other folders.
        certificates=str(Path(certificates).expanduser().absolute()) if certificates else None,
        proxy=proxy or None,
    )


def as_url(place: str, base: Path = Path()) -> str:
    if re.match(r"(https?|file)://", place):
        return place.replace(" ", "%20").replace(",", "%2C")  # uv splits its variables at these
    return (base / Path(place).expanduser()).absolute().as_uri()


def _split_locations(value: str) -> list[str]:
    # pip splits at white space, which a folder's name may hold.
    return [value] if value and os.path.isdir(value) else value.split()  # noqa: PTH112


def _unreadable(path: Path, error: Exception) -> BadInput:
    # The parser's message may quote a line with a password in it.
    return BadInput(f"cannot read the settings in {path} ({type(error).__name__})", hint="correct that file")


def _pip_files(env: Mapping[str, str]) -> list[Path]:
    """Returns pip's configuration files in its own order: a later file overrides an earlier one."""
    if env.get("PIP_CONFIG_FILE") == os.devnull:
        return []
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    system = platformdirs.site_config_dir("pip", appauthor=False, multipath=True).split(os.pathsep)
    user = [Path.home() / ".pip", Path.home() / "pip", Path.home() / ".config/pip"]
    user.append(platformdirs.user_config_path("pip", appauthor=False, roaming=True))
    named = Path(env.get("PIP_CONFIG_FILE", ""))
    own = [named] if named.is_file() else [folder / name for folder in user]
    return [*(Path(folder, name) for folder in (*system, "/etc")), *own]


def _pip_options(env: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for path in _pip_files(env):
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise _unreadable(path, error) from None
    sections = [parser[name] for name in ("global", "install") if name in parser]
    options = [pair for section in sections for pair in section.items()]
    options += [(name[4:], value) for name, value in env.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-"): value.strip() for name, value in options}


def _uv_files(env: Mapping[str, str]) -> Iterator[Path]:
    """Yields the user's and the system's uv.toml. One in the working folder belongs to another project."""
    if named := env.get("UV_CONFIG_FILE"):
        yield Path(named)
    elif env.get("UV_NO_CONFIG", "").lower() in YES:
        return
    elif sys.platform == "win32":
        yield from (Path(env[name], "uv/uv.toml") for name in ("APPDATA", "PROGRAMDATA") if name in env)
    else:
        yield Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config", "uv/uv.toml")
        yield Path("/etc/uv/uv.toml")


def _uv_options(env: Mapping[str, str]) -> dict[str, list[str]]:
    def index_urls(*variables: str) -> list[str]:
        entries = (entry for variable in variables for entry in env.get(variable, "").split())
        named = (re.findall(r"^(?:([\w.-]+)=)?(.*)", entry)[0] for entry in entries)
        return [_with_login(url, name, env) for name, url in named]

    options = {
        "default": index_urls("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
        "extra": index_urls("UV_INDEX", "UV_EXTRA_INDEX_URL"),
        "find-links": list(filter(None, env.get("UV_FIND_LINKS", "").split(","))),
    }
    for path in filter(Path.is_file, _uv_files(env)):
        try:
            for kind, place in _uv_locations(tomli.loads(path.read_text(encoding="utf-8-sig")), env):
                options[kind].append(as_url(place, path.parent))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _unreadable(path, error) from None
    return options


def _with_login(url: str, name: str, env: Mapping[str, str]) -> str:
    """Adds a named index's login, which uv reads from two variables, to its URL."""
    prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
    login = ":".join(quote(env.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD"))
    return url if login == ":" else re.sub(r"^(https?://)([^/]*@)?", rf"\g<1>{login}@", url)


def _uv_locations(config: dict[str, Any], env: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for index in config.get("index", ()):
        if not index.get("explicit"):
            kind = "default" if index.get("default") else "extra"
            if index.get("format") == "flat":
                kind = "find-links"
            yield kind, _with_login(index["url"], index.get("name", ""), env)
    for table in (config.get("pip", {}), config):
        if table.get("index-url"):
            yield "default", table["index-url"]
        yield from (("extra", url) for url in table.get("extra-index-url", ()))
        yield from (("find-links", url) for url in table.get("find-links", ()))
