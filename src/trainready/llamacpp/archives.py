"""Fetches one of the release's archives, and unpacks it into a folder that appears whole."""

from __future__ import annotations

import hashlib
from pathlib import Path

from msgspec.structs import replace

from trainready.core import disk_space
from trainready.core.archives import extract
from trainready.core.errors import BuildFault, Unreachable
from trainready.core.home import Home
from trainready.core.text import download_size
from trainready.env.build.context import InstallContext
from trainready.packages.sources.files import File
from trainready.packages.sources.network import local_path
from trainready.packages.sources.releases import published_hashes
from trainready.resolve.llamacpp import Download, LlamaCandidate, LlamaCandidates
from trainready_runtime.core.storage import staged_directory

ELSEWHERE = "use another mirror, or a build of your own: `trainready install --llama-cpp PATH`"


class NotFetched(BuildFault):
    """Says nothing of the build itself, so the next install tries again."""


def folder_for(llama: Path, *identity: object) -> Path:
    """Short, for Windows' limit on paths."""
    return llama / "builds" / hashlib.sha256(repr(identity).encode()).hexdigest()[:10]


def folder_of(download: Download, home: Home) -> Path:
    return folder_for(home.llama, download.url, download.sha256)


def unpacked(context: InstallContext, download: Download) -> Path:
    folder = folder_of(download, context.home)
    if folder.is_dir():
        return folder
    archive = fetched(context, download)
    with staged_directory(folder) as staging:
        extract(archive, staging, ELSEWHERE, links=True)
    return folder


def file_of(context: InstallContext, download: Download) -> File:
    return File("llama.cpp", "", context.settings.mirrored(download.url), download.sha256)


def fetched(context: InstallContext, download: Download) -> Path:
    wheelhouse, file = context.wheelhouse, file_of(context, download)
    is_here = wheelhouse.path_of(file).is_file()
    is_offline = context.settings.no_index and not context.settings.mirror
    if not is_here and local_path(file.url):
        raise NotFetched(f"the mirror does not hold {file.filename}", hint=ELSEWHERE)
    if not is_here and is_offline:
        raise NotFetched(f"{file.filename} is not here, and this install is offline", hint=ELSEWHERE)
    if not file.sha256 and not is_offline:  # offline it came from a bundle, whose SHA256SUMS covers it
        file = replace(file, sha256=_published_hash(context, download))
    if not is_here:
        file = wheelhouse.with_size(file)
        disk_space.require_room([(context.home.root, wheelhouse.bytes_missing(file))])
        if file.size:
            context.reporter.say(f"Downloading {file.filename}, {download_size(file.size)}")
    try:
        context.fetched([file])
    except BuildFault as fault:
        raise NotFetched(fault.message, details=fault.details, hint=fault.hint) from None
    return wheelhouse.path_of(file)


def _published_hash(context: InstallContext, download: Download) -> str:
    """For an archive whose hash the manifests lack. One that cannot be checked is not used."""
    release, _, name = download.url.rpartition("/")
    try:
        hashes = published_hashes(context.wheelhouse.client, context.settings, release)
    except Unreachable as failure:
        raise NotFetched(f"the hash of {name} cannot be had: {failure.message}", hint=failure.hint) from None
    if name not in hashes:
        raise NotFetched(f"no hash is published for {name}, so it cannot be checked", hint=ELSEWHERE)
    return hashes[name]


def fetch_prebuilts(context: InstallContext, steps: LlamaCandidates) -> list[LlamaCandidate]:
    """Fetches the best one of each back end, since only the target machine can tell which works."""
    found: dict[str, LlamaCandidate] = {}
    for rung in steps.rungs:
        if rung.origin == "prebuilt" and rung.backend not in found:
            try:
                for download in rung.downloads:
                    fetched(context, download)
            except (NotFetched, Unreachable) as fault:
                context.reporter.warn(f"going without llama.cpp's {rung.id} prebuilt: {fault.message}")
            else:
                found[rung.backend] = rung
    return list(found.values())


def shallowest(folder: Path, name: str) -> Path | None:
    """Upstream's tarballs have a top folder and its zips have none; others keep programs in `bin`."""
    found = (path for pattern in ("", "*/", "*/*/") for path in sorted(folder.glob(pattern + name)))
    return next((path for path in found if path.is_file()), None)
