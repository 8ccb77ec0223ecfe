"""Lists, searches and downloads from the Hugging Face Hub, with the user's own token and Hub cache.

`huggingface_hub` is slow to import, so import this module inside the function that needs it.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import httpx2
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import are_symlinks_supported, repo_folder_name
from msgspec import Struct

from trainready.core.disk_space import require_space
from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.core.reporter import Advance, Reporter
from trainready.core.storage import locked
from trainready.core.text import download_size
from trainready.packages.sources.download import download_checked
from trainready.packages.sources.files import File
from trainready.packages.sources.network import open_client, ssl_context, unreachable
from trainready.packages.sources.proxies import ProxyRouter
from trainready.packages.sources.settings import read_settings
from trainready_runtime.core.storage import rename

TIMEOUT_SECONDS = 30
SEARCH_RESULTS = 20
SEARCHED_TASKS = ("text-generation", "image-text-to-text")
LOGIN_HINT = ("log in with ", Command("run", "--", "hf", "auth", "login"), ", or set HF_TOKEN")
NETWORK_HINT = "check the connection, HTTPS_PROXY and HF_ENDPOINT; then run it again"


class Refused(BadInput):
    """The repository does not exist, or this user has no access to it."""


class Repository(Struct, frozen=True):
    id: str
    files: tuple[str, ...]


class SearchResult(Struct, frozen=True):
    id: str
    parameters: int | None
    downloads: int
    gated: bool


class _Download(Struct, frozen=True):
    """A file that is missing from the cache, and the paths that the cache's layout gives it."""

    name: str
    file: File
    destination: Path
    partial: Path
    lock: Path

    def bytes_missing(self) -> int:
        downloaded = self.partial.stat().st_size if self.partial.exists() else 0
        return max((self.file.size or 0) - downloaded, 0)


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE)


def cached_snapshots(repo: str) -> list[Path]:
    """Returns the repository's snapshot folders in the cache, oldest first and `main` last.

    The Hub ignores the letter case of a repository's name, so this does too.
    """
    wanted = f"models--{repo.replace('/', '--')}".lower()
    snapshots: list[Path] = []
    main = set()
    for folder in cache_folder().glob("models--*"):
        if folder.name.lower() == wanted:
            snapshots += folder.glob("snapshots/*")
            main.add(main_snapshot(folder))
    return sorted(snapshots, key=lambda snapshot: (snapshot in main, snapshot.stat().st_mtime))


def main_snapshot(folder: Path) -> Path | None:
    """Returns the snapshot that `main` points to, given a repository's folder in the cache."""
    with suppress(OSError, ValueError):
        return folder / "snapshots" / (folder / "refs/main").read_text().strip()
    return None


def list_repository(repo: str) -> Repository:
    with _hub_errors(repo), _malformed_answers():
        info = huggingface_hub.HfApi().model_info(repo, token=_token(), timeout=TIMEOUT_SECONDS)
        # The cache has a folder for each spelling, so take the Hub's letter case. A renamed
        # repository keeps the name that the user typed, since it is looked up by that offline.
        name = info.id if info.id.lower() == repo.lower() else repo
        return Repository(name, tuple(sibling.rfilename for sibling in info.siblings or ()))


def search(text: str) -> list[SearchResult]:
    """Returns the most downloaded models that write text, and whose name contains `text`."""
    results = [result for task in SEARCHED_TASKS for result in _search_task(text, task)]
    return sorted(results, key=lambda result: result.downloads, reverse=True)[:SEARCH_RESULTS]


def _search_task(text: str, task: str) -> list[SearchResult]:
    with _hub_errors(None), _malformed_answers():
        models = huggingface_hub.HfApi().list_models(
            search=text,
            pipeline_tag=task,
            sort="downloads",
            limit=SEARCH_RESULTS,
            expand=["downloads", "gated", "safetensors"],
            token=_token(),
        )
        return [
            SearchResult(
                id=model.id,
                parameters=model.safetensors.total if model.safetensors else None,
                downloads=model.downloads or 0,
                gated=bool(model.gated),
            )
            for model in models
        ]


def sha256_of(repo: str, name: str) -> str | None:
    """Asks the Hub for a file's hash. It knows none for small files that are stored in git."""
    with _hub_errors(repo):
        metadata = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo, name), _token())
    return metadata.etag if re.fullmatch(r"[0-9a-f]{64}", metadata.etag or "") else None


def download(repo: str, names: Sequence[str], reporter: Reporter) -> list[Path]:
    """Downloads files into the Hub cache unless they are there, and returns their paths.

    `hf_hub_download` discards a partial file when it is interrupted, and does not check the hash of what
    it gets over HTTP. So our downloader fills the cache's blobs, and the library then links them.
    """
    with _hub_errors(repo):
        missing = [each for name in names if (each := _missing_download(repo, name))]
        if missing:
            size = sum(each.bytes_missing() for each in missing)
            require_space(
                [(cache_folder(), size)], hint="free some space, or set HF_HUB_CACHE to a larger drive"
            )
            reporter.say(f"Downloading {names[0]} from {repo} ({download_size(size)})")
            with reporter.transfers({each.file.filename: each.file.size for each in missing}) as advance:
                for each in missing:
                    _download_blob(each, advance, reporter)
        return [Path(huggingface_hub.hf_hub_download(repo, name, token=_token())) for name in names]


def _missing_download(repo: str, name: str) -> _Download | None:
    """Returns None for a file that is cached, or that only `hf_hub_download` can fetch."""
    info = huggingface_hub.hf_hub_download(repo, name, token=_token(), dry_run=True)
    # The Hub serves its largest files only through Xet, a protocol that our downloader lacks.
    if info.is_cached or (info.file_size or 0) > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return None
    sha256 = sha256_of(repo, name)
    if sha256 is None:
        return None
    folder = repo_folder_name(repo_id=repo, repo_type="model")
    blob = cache_folder() / folder / "blobs" / sha256
    url = huggingface_hub.hf_hub_url(repo, name, revision=info.commit_hash)
    return _Download(
        name=name,
        file=File(repo, "", url, sha256, info.file_size),
        # Without symlinks, as on most Windows machines, the snapshot holds the file itself.
        destination=blob if are_symlinks_supported(cache_folder()) else Path(info.local_path),
        partial=blob.with_suffix(".incomplete"),
        lock=cache_folder() / ".locks" / folder / f"{sha256}.lock",
    )


def _download_blob(missing: _Download, advance: Advance, reporter: Reporter) -> None:
    for path in (missing.lock, missing.destination):
        path.parent.mkdir(parents=True, exist_ok=True)
    with locked(missing.lock, reporter.say, f"downloading {missing.name}"):
        if missing.destination.exists():
            return
        with open_client(read_settings()) as client:
            if token := _token():  # httpx drops the header when it is redirected to another host
                client.headers["Authorization"] = f"Bearer {token}"
            download_checked(client, missing.file, missing.partial, advance, threading.Event(), NETWORK_HINT)
        rename(missing.partial, missing.destination)


def _token() -> str | None:
    """Returns the user's token. A malformed one is refused here, since an HTTP error would quote it."""
    malformed = BadInput(
        f"HF_TOKEN, or else {constants.HF_TOKEN_PATH}, does not hold a token", hint=LOGIN_HINT
    )
    try:
        token = huggingface_hub.get_token() or ""
    except UnicodeDecodeError:
        raise malformed from None
    token = token.removeprefix("\ufeff")  # from a file that Notepad saved
    if not re.fullmatch(r"[!-~]*", token):
        raise malformed
    return token or None


class _Transport(httpx2.BaseTransport):
    """Gives `huggingface_hub` the same proxy rules and certificates as all our other downloads."""

    def __init__(self) -> None:
        settings = read_settings()
        self._context = ssl_context(settings)
        self._router = ProxyRouter(self._context, settings.proxy)
        self._transports: dict[str | None, httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = self._router.proxy_for(httpx.URL(str(request.url)))
        if proxy not in self._transports:
            self._transports[proxy] = httpx2.HTTPTransport(verify=self._context, proxy=proxy)
        return self._transports[proxy].handle_request(request)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()


@functools.cache
def _configure_library() -> None:
    constants.HF_HUB_DISABLE_SYMLINKS_WARNING = True
    constants.HF_HUB_DISABLE_TELEMETRY = True  # it costs a request, and reports on the user's tools
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=_Transport(), timeout=TIMEOUT_SECONDS, follow_redirects=True)
    )


@contextmanager
def _hub_errors(repo: str | None) -> Iterator[None]:
    """Wraps calls of `huggingface_hub`, and turns its exceptions into ours."""
    _configure_library()
    try:
        yield
    except errors.LocalEntryNotFoundError as error:  # how `hf_hub_download` wraps a failed request
        raise _translated(error.__cause__ or error, repo) from None
    except (errors.HFValidationError, errors.FileMetadataError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise _translated(error, repo) from None


@contextmanager
def _malformed_answers() -> Iterator[None]:
    """Reports an answer that the library cannot parse, such as a captive portal's page."""
    try:
        yield
    except errors.HFValidationError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _translated(error, None) from None


def _translated(error: BaseException, repo: str | None) -> TrainreadyError:
    endpoint = constants.ENDPOINT
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return Refused(
            f"`{repo}` is gated", hint=(f"accept its terms at {endpoint}/{repo}, and ", LOGIN_HINT)
        )
    if repo and (status in (401, 403, 404) or isinstance(error, errors.HFValidationError)):
        message = f"`{repo}` is not a local file or folder, nor a Hub model that you have access to"
        return Refused(message, hint=("check the name; for a private model, ", LOGIN_HINT))
    if status:
        return unreachable(endpoint, status, NETWORK_HINT)
    if isinstance(error, httpx2.TransportError):
        return unreachable(endpoint, error, NETWORK_HINT)
    return BadInput(f"{endpoint} does not answer as the Hub does", hint="correct HF_ENDPOINT")
