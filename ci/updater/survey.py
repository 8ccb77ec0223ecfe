"""Finds out which builds of torch the vendors' indexes serve."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import httpx
from packaging.metadata import parse_email
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import parse_wheel_filename

from trainready.core.errors import Unreachable
from trainready.core.versions import numbers
from trainready.hardware.manifests import Build, Platform, matches
from trainready.packages.lock.locker import TRITON_NAMES
from trainready.packages.sources.files import File, without_login
from trainready.packages.sources.listing import Links, Listings
from trainready.packages.sources.metadata import metadata_in, remote_metadata
from trainready.packages.sources.network import local_path, unreachable
from trainready.packages.sources.settings import Source

PLATFORMS: dict[Platform, str] = {
    "linux-x86_64": r"(many)?linux.*_x86_64",
    "linux-aarch64": r"(many)?linux.*_aarch64",
    "windows-x86_64": r"win_amd64",
    "windows-aarch64": r"win_arm64",
    "macos-aarch64": r"macosx_.*_arm64",
}
VARIANT = r"cu\d{3}|rocm\d+(\.\d+)+"


@dataclass(frozen=True)
class Offer:
    """One build of one release on one platform."""

    index: str
    label: str
    torch: str
    platform: Platform


@dataclass
class Wheels:
    """The wheels of one offer: any one of them, and the Pythons of all."""

    sample: File
    pythons: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Metadata:
    triton: str | None  # major.minor
    devices: tuple[str, ...]
    oldest_python: str


class Survey:
    """The offers of the indexes that the manifests name, and of their siblings for newer CUDA or ROCm."""

    def __init__(self, listings: Listings, builds: Sequence[Build]) -> None:
        self.listings = listings
        self.offers: dict[Offer, Wheels] = {}
        self.unchecked: dict[str, str] = {}  # what, and why
        self._metadata: dict[File, Metadata | None] = {}
        known = dict.fromkeys(build.index for build in builds)
        for index in known:
            # A firewall's 403 looks like an empty page, so an empty page proves nothing.
            if not self._read(index):
                self.unchecked.setdefault(without_login(index), "it lists no torch")
        for root in dict.fromkeys(parent(b.index) for b in builds if b.index.endswith(f"/{b.label}")):
            for index in self._variants(root):
                if index not in known:
                    self._read(index)

    def metadata(self, offer: Offer) -> Metadata | None:
        file = self.offers[offer].sample
        if file not in self._metadata:
            path = local_path(file.url)
            content = metadata_in(path) if path else remote_metadata(self.listings.client, file)
            self._metadata[file] = _parsed(content) if content else None
            if not self._metadata[file]:
                self.unchecked[file.filename] = "its metadata cannot be read"
        return self._metadata[file]

    def _read(self, index: str) -> bool:
        """Records the index's offers, and returns whether it lists any torch."""
        try:
            files = self.listings.files(Source(self.listings.settings.mirrored(index)), "torch")
        except Unreachable as failure:
            self.unchecked[without_login(index)] = failure.message
            return False
        for file in files:
            for offer, python in _offers(index, file):
                self.offers.setdefault(offer, Wheels(file)).pythons.add(python)
        return bool(files)

    def _variants(self, root: str) -> list[str]:
        """Returns the indexes under `root` that are named like `cu130` or `rocm7.1`."""
        url = without_login(self.listings.settings.mirrored(f"{root}/"))
        try:
            if path := local_path(url):
                names = [each.name for each in path.iterdir()]
            else:
                page = self.listings.client.get(url).raise_for_status().text
                names = [(link.get("href") or "").rstrip("/").split("/")[-1] for link in Links(page).found]
        except (OSError, httpx.HTTPError) as error:
            problem = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else error
            self.unchecked[f"the variants at {without_login(root)}"] = unreachable(url, problem).message
            return []
        return [f"{root}/{name}" for name in sorted(set(names)) if re.fullmatch(VARIANT, name)]


def parent(index: str) -> str:
    return index.rpartition("/")[0]


def _offers(index: str, file: File) -> Iterator[tuple[Offer, str]]:
    """Yields each offer that the wheel belongs to, with the wheel's Python."""
    torch, _, label = file.version.partition("+")
    if not file.is_wheel or not re.fullmatch(r"\d+\.\d+\.\d+", torch):
        return
    for tag in parse_wheel_filename(file.filename)[3]:
        python = re.fullmatch(r"cp(3)(\d+)", tag.interpreter)
        for platform, pattern in PLATFORMS.items():
            if python and not tag.abi.endswith("t") and re.fullmatch(pattern, tag.platform):
                yield Offer(index, label, torch, platform), ".".join(python.groups())


def _parsed(content: bytes) -> Metadata | None:
    fields, triton = parse_email(content)[0], None
    if fields.get("name") != "torch":  # a proxy's error page
        return None
    for line in fields.get("requires_dist", ()):
        with suppress(InvalidRequirement):
            need = Requirement(line)
            pins = [each.version for each in need.specifier if each.operator in ("==", "~=", ">=")]
            if matches(need.name, TRITON_NAMES) and pins:
                triton = "{}.{}".format(*numbers(pins[0]), 0)
    extras = (re.fullmatch(r"device-(gfx\d{1,2}[0-9a-f]{2})", e) for e in fields.get("provides_extra", ()))
    devices = sorted({extra[1] for extra in extras if extra}, key=lambda name: int(name[3:], 16))
    floor = re.search(r">=\s*(\d+\.\d+)", fields.get("requires_python", ""))
    return Metadata(triton, tuple(devices), floor[1] if floor else "")
