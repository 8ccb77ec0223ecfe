"""Lists the files that an index or a wheelhouse has for a package."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urldefrag, urljoin, urlsplit

import httpx
from msgspec.structs import replace
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from trainready.core.errors import Unreachable
from trainready.packages.sources.files import File, filename_of, without_login
from trainready.packages.sources.network import local_path, unreachable
from trainready.packages.sources.settings import IndexSettings, Source

MISSING = (403, 404, 410)  # the vendors' hosts answer 403 for a name that they lack
MAX_PAGE_BYTES = 32 * 2**20


class Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[dict[str, str | None]] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found.append(dict(attrs))


def file_at(link: str, has_metadata: bool = False) -> File | None:
    """Parses a link to a wheel or a source distribution. Returns None for any other link."""
    try:
        url, fragment = urldefrag(link)
        filename = filename_of(url)
        parse = parse_wheel_filename if filename.endswith(".whl") else parse_sdist_filename
        name, version, *_ = parse(filename)
    except ValueError:
        return None
    sha256 = fragment.removeprefix("sha256=").lower() if fragment.startswith("sha256=") else None
    return File(name, str(version), without_login(url), sha256, has_metadata=has_metadata)


def files_on_page(page: str, url: str) -> Iterator[File]:
    for link in Links(page).found:
        metadata = link.get("data-core-metadata") or link.get("data-dist-info-metadata")
        try:
            target = urljoin(url, link.get("href") or "")
        except ValueError:
            continue
        # A page from the network must not link to a local file.
        allowed = target.startswith(("http://", "https://")) or url.startswith("file:")
        file = file_at(target, has_metadata=metadata not in (None, "false"))
        if file and allowed and "data-yanked" not in link:
            yield file


class Listings:
    """Reads each page once, and does not ask a server again after it has failed."""

    def __init__(self, client: httpx.Client, settings: IndexSettings) -> None:
        self.client, self.settings = client, settings
        self.failures: dict[str, Unreachable] = {}
        self._pages: dict[str, list[File]] = {}

    def files(self, source: Source, name: str, version: str | None = None) -> list[File]:
        url = source.url if source.flat else f"{source.url.rstrip('/')}/{canonicalize_name(name)}/"
        if url not in self._pages:
            path = local_path(url)
            self._pages[url] = self._read_path(path) if path else self._read_url(url, source)
        return [
            self._through_mirror(file, source)
            for file in self._pages[url]
            if file.name == canonicalize_name(name)
            and (not version or Version(file.version) == Version(version))
        ]

    def offered(self, source: Source, name: str, version: str | None = None) -> list[File]:
        """Like `files`, but returns none if the source is unreachable. `failure_of` then has the error."""
        with suppress(Unreachable):
            return self.files(source, name, version)
        return []

    def is_empty(self, wheelhouse: Source) -> bool:
        self.offered(wheelhouse, "torch")
        return not self._pages.get(wheelhouse.url)

    def failure_of(self, url: str) -> Unreachable | None:
        return self.failures.get(_server(url)) or self.failures.get(without_login(url))

    def _through_mirror(self, file: File, source: Source) -> File:
        """Points a link at the mirror, since a mirrored page may still link to the vendor's hosts."""
        if not self.settings.mirror or not source.url.startswith(f"{self.settings.mirror}/"):
            return file
        mirror = without_login(self.settings.mirror)
        host = source.url.removeprefix(f"{self.settings.mirror}/").partition("/")[0]
        redirected = f"/{host}/" in urlsplit(file.url).path
        if redirected or re.match(rf"{re.escape(mirror)}/[^/]+\.[^/]+/", file.url):
            return file
        if _server(file.url) == _server(mirror):
            return replace(file, url=f"{mirror}/{host}{urlsplit(file.url).path}")
        if file.url.startswith("https://"):
            return replace(file, url=without_login(self.settings.mirrored(file.url)))
        return file

    def _read_path(self, path: Path) -> list[File]:
        page = path / "index.html" if path.is_dir() else path
        if page.is_file():
            return list(files_on_page(page.read_text(encoding="utf-8", errors="replace"), page.as_uri()))
        return [file for each in sorted(path.glob("*")) if (file := file_at(each.as_uri()))]

    def _read_url(self, url: str, source: Source) -> list[File]:
        if failure := self.failure_of(source.url):
            raise failure
        try:
            with self.client.stream("GET", without_login(url), headers={"Accept": "text/html"}) as response:
                if response.status_code in MISSING:
                    return []
                if response.is_success:
                    return list(files_on_page(_text(response), str(response.url)))
                # Only this index has failed: others on the same server may work.
                key, failure = without_login(source.url), unreachable(url, response.status_code)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            key, failure = _server(url), unreachable(url, error)
        self.failures[key] = failure
        raise failure


def _server(url: str) -> str:
    parts = urlsplit(without_login(url))
    return f"{parts.scheme}://{parts.netloc}"


def _text(response: httpx.Response) -> str:
    page = bytearray()
    for chunk in response.iter_bytes():
        page += chunk
        if len(page) > MAX_PAGE_BYTES:
            raise httpx.DecodingError(f"its page is larger than {MAX_PAGE_BYTES // 2**20} MiB")
    return page.decode("utf-8", errors="replace")
