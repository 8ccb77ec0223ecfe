"""Finds the Python archive that uv would download, for a bundle. uv checks its hash when it unpacks it."""

from __future__ import annotations

import httpx

from trainready.env.build.context import InstallContext
from trainready.packages.sources.files import File, without_login
from trainready.packages.sources.network import local_path


def find(context: InstallContext, minor: str) -> File | None:
    """Returns the archive for a `major.minor` version, or None if it is not available."""
    url = context.pythons.archive_url(minor)
    if not url:
        return None
    file = File("cpython", minor, without_login(url))
    if path := local_path(url):
        return context.wheelhouse.with_size(file) if path.is_file() else None
    try:  # only once, unlike the downloader, since a bundle can do without a Python
        with context.listings.client.stream("GET", file.url) as response:
            response.raise_for_status()
    except httpx.HTTPError as error:
        context.reporter.log(f"{file.url}: {error}")
        return None
    return context.wheelhouse.with_size(file)
