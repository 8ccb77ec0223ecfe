"""Downloads and unpacks the archives of a llama.cpp release."""

from __future__ import annotations

import hashlib
from pathlib import Path

from msgspec.structs import replace

from trainready.core import disk_space
from trainready.core.archives import extract
from trainready.core.errors import BuildFault, Command, Unreachable
from trainready.core.home import Home
from trainready.core.text import download_size
from trainready.env.build.context import InstallContext
from trainready.packages.sources.files import File
from trainready.packages.sources.network import local_path
from trainready.packages.sources.releases import published_hashes
from trainready.resolve.llamacpp import Download, LlamaCandidate, LlamaCandidates
from trainready_runtime.core.storage import staged_directory

ELSEWHERE = ("use another mirror, or a build of your own: ", Command("install", "--llama-cpp", "PATH"))


class NotFetched(BuildFault):
    """The download failed. That says nothing about the build, so the next install tries it again."""


def folder_for(llama: Path, *identity: object) -> Path:
    """Returns the folder for a build. Its name is short, because Windows limits the length of paths."""
    return llama / "builds" / hashlib.sha256(repr(identity).encode()).hexdigest()[:10]


def folder_of(download: Download, home: Home) -> Path:
    return folder_for(home.llama, download.url, download.sha256)


def unpack(context: InstallContext, download: Download) -> Path:
    """Returns the folder with an archive's contents, and downloads and unpacks it first if need be."""
    folder = folder_of(download, context.home)
    if folder.is_dir():
        return folder
    archive = fetch(context, download)
    with staged_directory(folder) as staging:
        extract(archive, staging, ELSEWHERE, links=True)
    return folder


def file_of(context: InstallContext, download: Download) -> File:
    return File("llama.cpp", "", context.settings.mirrored(download.url), download.sha256)


def fetch(context: InstallContext, download: Download) -> Path:
    """Downloads an archive into the wheelhouse unless it is there, checks its hash, and returns its path."""
    wheelhouse, file = context.wheelhouse, file_of(context, download)
    is_here = wheelhouse.path_of(file).is_file()
    is_offline = context.settings.no_index and not context.settings.mirror
    if not is_here and local_path(file.url):
        raise NotFetched(f"the mirror does not have {file.filename}", hint=ELSEWHERE)
    if not is_here and is_offline:
        raise NotFetched(f"{file.filename} is not here, and this install is offline", hint=ELSEWHERE)
    if not file.sha256 and not is_offline:  # an offline file came from a bundle, whose SHA256SUMS covers it
        file = replace(file, sha256=_published_hash(context, download))
    if not is_here:
        file = wheelhouse.with_size(file)
        disk_space.require_space([(context.home.root, wheelhouse.bytes_missing(file))])
        if file.size:
            context.reporter.say(f"Downloading {file.filename}, {download_size(file.size)}")
    try:
        context.fetched([file])
    except BuildFault as fault:
        raise NotFetched(fault.message, details=fault.details, hint=fault.advice) from None
    return wheelhouse.path_of(file)


def _published_hash(context: InstallContext, download: Download) -> str:
    """Looks up the hash of an archive that the manifests do not list. One without a hash is refused."""
    release, _, name = download.url.rpartition("/")
    try:
        hashes = published_hashes(context.wheelhouse.client, context.settings, release)
    except Unreachable as failure:
        raise NotFetched(
            f"the hash of {name} is not available: {failure.message}", hint=failure.advice
        ) from None
    if name not in hashes:
        raise NotFetched(f"no hash is published for {name}, so it cannot be checked", hint=ELSEWHERE)
    return hashes[name]


def fetch_prebuilts(context: InstallContext, ranking: LlamaCandidates) -> list[LlamaCandidate]:
    """Downloads the best prebuilt of each backend, since only the target machine can tell which works."""
    found: dict[str, LlamaCandidate] = {}
    for candidate in ranking.candidates:
        if candidate.origin == "prebuilt" and candidate.backend not in found:
            try:
                for download in candidate.downloads:
                    fetch(context, download)
            except (NotFetched, Unreachable) as fault:
                context.reporter.warn(f"going without llama.cpp's {candidate.id} prebuilt: {fault.message}")
            else:
                found[candidate.backend] = candidate
    return list(found.values())


def find_file(folder: Path, name: str) -> Path | None:
    """Finds a file at most two folders deep, since the archives differ in where they keep programs."""
    found = (path for pattern in ("", "*/", "*/*/") for path in sorted(folder.glob(pattern + name)))
    return next((path for path in found if path.is_file()), None)
