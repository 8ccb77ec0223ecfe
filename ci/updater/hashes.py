"""Fills in the hashes that llama.cpp's archives lack, from what GitHub publishes for the pinned release."""

from __future__ import annotations

from datetime import date

from msgspec.structs import replace

from trainready.core.errors import Unreachable
from trainready.hardware.manifests import LlamaAsset, Manifests
from trainready.packages.sources.network import open_client
from trainready.packages.sources.releases import published_hashes
from trainready.packages.sources.settings import IndexSettings

HASH_OF = {"file": "sha256", "runtime_file": "runtime_sha256"}


def filled_in(
    known: Manifests, settings: IndexSettings, today: date
) -> tuple[list[LlamaAsset], dict[str, str]]:
    """Returns the rows, and what could not be confirmed. A hash that is on record is never replaced."""
    tag = known.llama[0].id
    try:
        with open_client(settings) as client:
            published = published_hashes(client, settings, known.llama[0].assets.replace("{tag}", tag))
    except Unreachable as failure:
        return list(known.llama_asset), {f"llama.cpp {tag}": failure.message}
    rows, unchecked = [], {}
    for row in known.llama_asset:
        found = {}
        for file_field, hash_field in HASH_OF.items():
            pattern = getattr(row, file_field)
            if not pattern:
                continue
            name, recorded = pattern.replace("{tag}", tag), getattr(row, hash_field)
            if name not in published:
                unchecked[name] = "the release gives no hash for it"
            elif recorded is None:
                found[hash_field] = published[name]
            elif recorded != published[name]:
                unchecked[name] = f"the release gives another hash than the manifest, {published[name]}"
        source = f"{row.source}; the hash from GitHub's release API"
        rows.append(replace(row, **found, source=source, checked=today) if found else row)
    return rows, unchecked
