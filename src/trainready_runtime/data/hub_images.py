"""Downloads the images that a Hub dataset's rows name by a path within its repository."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.data.records import BadRow

_HUB_FILE = re.compile(r"hf://datasets/(?P<repository>[^@]+)@(?P<revision>[^/]+)/(?P<path>.*)")
_HINT = "if the images come apart or in an archive, unpack them beside a local copy of the rows"


def downloader_beside(file: str) -> Callable[[str], Path] | None:
    """Returns a function that downloads a path relative to a data file, if that file is on the Hub."""
    hub_file = _HUB_FILE.fullmatch(file)
    if not hub_file:
        return None

    def download(path: str) -> Path:
        from huggingface_hub import errors, hf_hub_download

        missing = BadRow(f"the image `{path[:120]}` is not among the dataset's files", _HINT)
        name = posixpath.normpath(posixpath.join(posixpath.dirname(hub_file["path"]), path))
        if name.startswith(("../", "/")):
            raise missing
        try:
            return Path(
                hf_hub_download(
                    hub_file["repository"], name, repo_type="dataset", revision=hub_file["revision"]
                )
            )
        except errors.RemoteEntryNotFoundError as error:
            raise missing from error
        except OSError as error:
            cause = f"the image `{path[:120]}` could not be downloaded: {describe(error)}"
            raise Failure(cause, blame="machine", hint="check the network and `HF_HUB_OFFLINE`") from error

    return download


def cache_folders() -> tuple[str, ...]:
    """Returns the folders to which datasets from the Hub are downloaded."""
    from datasets.config import HF_DATASETS_CACHE  # type: ignore[import-untyped]
    from huggingface_hub.constants import HF_HUB_CACHE

    return str(HF_DATASETS_CACHE), HF_HUB_CACHE
