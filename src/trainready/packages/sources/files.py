"""One file of one package, wherever it lies."""

from __future__ import annotations

from urllib.parse import unquote, urlsplit

from msgspec import Struct
from msgspec.structs import replace


class File(Struct, frozen=True):
    name: str
    version: str
    url: str
    sha256: str | None = None
    size: int | None = None
    has_metadata: bool = False  # as a file of its own, beside it
    saved_as: str | None = None  # where the URL's own name also belongs to a different file

    @property
    def filename(self) -> str:
        return self.saved_as or filename_of(self.url)

    def with_build_tag(self, tag: str) -> File:
        """This wheel under a name of its own, which installers read as the same package and version."""
        name, version, *tags = self.filename.split("-")
        return replace(self, saved_as="-".join([name, version, tag, *tags[-3:]]))

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")


def filename_of(url: str) -> str:
    """Never more than a name, whatever the URL has encoded in it."""
    return unquote(urlsplit(url).path).replace("\\", "/").rpartition("/")[2]


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if "@" in parts.netloc else url
