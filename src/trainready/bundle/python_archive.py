"""The Python that a bundle brings: the archive that uv would fetch. uv checks its hash when it unpacks it."""

from __future__ import annotations

import httpx

from trainready.env.build.context import InstallContext
from trainready.packages.sources.files import File, without_login
from trainready.packages.sources.network import local_path


def find(context: InstallContext, minor: str) -> File | None:
    if not (url := context.pythons.archive_url(minor)):
        return None
    file = File("cpython", minor, without_login(url))
    if path := local_path(url):
        return context.wheelhouse.with_size(file) if path.is_file() else None
    try:  # once, where the downloader would keep trying: a bundle can do without
        with context.listings.client.stream("GET", file.url) as response:
            response.raise_for_status()
    except httpx.HTTPError as error:
        context.reporter.log(f"{file.url}: {error}")
        return None
    return context.wheelhouse.with_size(file)
