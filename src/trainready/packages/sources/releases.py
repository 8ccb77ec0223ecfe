"""Fetches the hashes that GitHub publishes for the files of a release."""

from __future__ import annotations

import re

import httpx
import msgspec
from msgspec import Struct

from trainready.core.errors import Unreachable
from trainready.packages.sources.network import NETWORK_HINT, local_path, unreachable
from trainready.packages.sources.settings import IndexSettings

DOWNLOADS = r"https://github\.com/(?P<repository>[^/]+/[^/]+)/releases/download/(?P<tag>[^/]+)"


class _Asset(Struct):
    name: str
    digest: str | None = None


class _Release(Struct):
    assets: list[_Asset]


def published_hashes(client: httpx.Client, settings: IndexSettings, downloads: str) -> dict[str, str]:
    """Returns the SHA-256 by file name for the release at the URL `downloads`, if it is on GitHub."""
    release = re.fullmatch(DOWNLOADS, downloads)
    if not release:
        return {}
    url = settings.mirrored(
        f"https://api.github.com/repos/{release['repository']}/releases/tags/{release['tag']}"
    )
    try:
        path = local_path(url)
        content = path.read_bytes() if path else client.get(url).raise_for_status().content
        assets = msgspec.json.decode(content, type=_Release).assets
    except httpx.HTTPStatusError as error:
        raise unreachable(url, error.response.status_code) from None
    except (OSError, httpx.HTTPError) as error:
        raise unreachable(url, error) from None
    except msgspec.DecodeError:
        raise Unreachable(
            f"the answer about release {release['tag']} is not GitHub's", hint=NETWORK_HINT
        ) from None
    digests = {asset.name: re.fullmatch(r"sha256:([0-9a-f]{64})", asset.digest or "") for asset in assets}
    return {name: digest[1] for name, digest in digests.items() if digest}
