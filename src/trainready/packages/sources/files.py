"""Describes one file of one package, local or remote."""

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
    has_metadata: bool = False  # the index serves its METADATA separately (PEP 658)
    saved_as: str | None = None  # set if a different file has the same name as this URL's

    @property
    def filename(self) -> str:
        return self.saved_as or filename_of(self.url)

    def with_build_tag(self, tag: str) -> File:
        """Returns this wheel under a distinct file name, for the same package and version."""
        name, version, *tags = self.filename.split("-")
        return replace(self, saved_as="-".join([name, version, tag, *tags[-3:]]))

    @property
    def is_wheel(self) -> bool:
        return self.filename.endswith(".whl")


def filename_of(url: str) -> str:
    """Returns the last part of a URL's path. It never contains a slash, even an encoded one."""
    return unquote(urlsplit(url).path).replace("\\", "/").rpartition("/")[2]


def without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl() if "@" in parts.netloc else url
