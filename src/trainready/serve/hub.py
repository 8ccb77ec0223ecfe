"""GGUF files from the Hugging Face Hub: which one a name means, and fetching it once."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote

import httpx
import msgspec

from trainready.core import receipts
from trainready.core.disk_space import require_room
from trainready.core.errors import BadInput, TrainreadyError, Unreachable
from trainready.core.locks import locked
from trainready.core.reporter import Reporter
from trainready.core.text import download_size, listed
from trainready.env.store.deleting import survey
from trainready.env.store.home_layout import in_models
from trainready.packages.sources.download import Wheelhouse
from trainready.packages.sources.files import File
from trainready.packages.sources.network import NETWORK_HINT, open_client, unreachable
from trainready.packages.sources.settings import YES, read_settings

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
QUANT = re.compile(
    r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]+)*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z0-9])", re.I
)
COMPANION = re.compile(r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)[-/]", re.IGNORECASE)  # no model by itself
PREFERRED = ("Q4_K_M", "Q8_0")
LOGIN = "log in with `trainready run -- hf auth login`, or set HF_TOKEN"


class Sibling(msgspec.Struct):
    rfilename: str


class Listing(msgspec.Struct):
    id: str  # as it is spelt today
    sha: str
    siblings: list[Sibling]


def shards_of(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    count = int(found[2]) if (found := SHARD.search(name)) else 0
    return [SHARD.sub(f"-{each + 1:05}-of-{count:05}", name) for each in range(count)] or [name]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each whole model. A name that could lead out of a folder is none."""
    files = {name for name in names if name.lower().endswith(".gguf") and not COMPANION.search(name)}
    files = {name for name in files if not re.search(r"(^|/)(\.*/)|[\\:\x00-\x1f]", name)}
    return sorted({shards[0] for shards in map(shards_of, files) if files.issuperset(shards)})


def quant_of(name: str) -> str:
    found = [each[0] for each in QUANT.finditer(name)]
    return found[-1].upper() if found else name


def choose(repo: str, models: Sequence[str], wanted: str | None) -> str:
    """`wanted` is a quant, or a file's name."""
    for word in [wanted.upper()] if wanted else PREFERRED:
        named = [name for name in models if word in (name.upper(), name.upper().rpartition("/")[2])]
        exact = [name for name in models if quant_of(name) == word]
        matching = named or exact or [name for name in models if quant_of(name) == f"UD-{word}"]
        if len(matching) == 1:
            return matching[0]
        if matching:
            message = f"`{repo}` has several files in {word}: {listed(matching)}"
            raise BadInput(message, hint=f"name one, as in {repo}:{matching[0]}")
    if not models:
        raise BadInput(f"`{repo}` holds no GGUF model", hint=f"leave out `:{wanted}`, and it is converted")
    if not wanted and len(models) == 1:
        return models[0]
    quants = sorted(set(map(quant_of, models)))
    message = f"`{repo}` has no {wanted or PREFERRED[0]}; it has {listed(quants)}"
    raise BadInput(message, hint=f"name one, as in {repo}:{quants[0]}")


def fetch_gguf(repo: str, wanted: str | None, models: Path, reporter: Reporter) -> Path | None:
    """The model's first file. None if no quant is wanted and the repository is not known to hold any."""
    folder = models / "hub" / repo.lower().replace("/", "--")
    failure: TrainreadyError
    if offline := os.environ.get("HF_HUB_OFFLINE", "").lower() in YES:
        failure = BadInput(f"that model of `{repo}` is not here, and HF_HUB_OFFLINE is set", hint="unset it")
    else:
        try:
            with open_client(read_settings()) as client:
                return _fetch(client, repo, wanted, folder, reporter)
        except httpx.TransportError as error:
            failure = unreachable(_endpoint(), error)
        except (Unreachable, Refused) as error:
            failure = error
    if failure.hint == NETWORK_HINT:
        failure.hint = "check the connection, HTTPS_PROXY and HF_ENDPOINT; then run it again"
    if kept := _kept(repo, wanted, folder):
        if not offline:
            reporter.warn(f"{failure.message}; the copy that was fetched earlier is used")
        return kept
    if wanted or isinstance(failure, Refused) or folder.exists():
        raise failure
    return None  # it may be a safetensors model, which `train` has left in the Hub's own cache


class Refused(BadInput):
    """The Hub has no such thing for this user."""


def _kept(repo: str, wanted: str | None, folder: Path) -> Path | None:
    """Each model lies in `<folder>/<its hash>/`, under the name that it has in the repository."""
    found: dict[str, Path] = {}
    for version in folder.glob("*/"):
        names = [path.relative_to(version).as_posix() for path in version.rglob("*")]
        found |= {name: version / name for name in models_among(names)}
    try:
        return found[choose(repo, list(found), wanted)]
    except BadInput:
        return None


def _endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "").strip().rstrip("/") or "https://huggingface.co"


def _token() -> str:
    """From where `hf auth login` puts it."""
    cache = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    file = Path(os.environ.get("HF_TOKEN_PATH") or Path(cache, "token")).expanduser()
    token = os.environ.get("HF_TOKEN", "").strip()
    if not token and file.is_file():
        token = file.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise BadInput(f"HF_TOKEN, or else {file}, does not hold a token", hint=LOGIN)
    return token


def _fetch(
    client: httpx.Client, repo: str, wanted: str | None, folder: Path, reporter: Reporter
) -> Path | None:
    if token := _token():  # httpx drops it at a redirect to another host
        client.headers["Authorization"] = f"Bearer {token}"
    try:
        listing = msgspec.json.decode(
            _ok(client.get(f"{_endpoint()}/api/models/{repo}"), repo).content, type=Listing
        )
    except (msgspec.DecodeError, httpx.InvalidURL, httpx.TooManyRedirects):
        raise BadInput(f"{_endpoint()} does not answer as the Hub does", hint="correct HF_ENDPOINT") from None
    models = models_among(sibling.rfilename for sibling in listing.siblings)
    if not models and not wanted:
        return None
    first = choose(repo, models, wanted)
    prefix = f"{_endpoint()}/{listing.id}/resolve/{listing.sha}"
    files = [_described(client, repo, f"{prefix}/{quote(name)}") for name in shards_of(first)]
    version = folder / re.sub(r"\W", "", files[0].sha256 or listing.sha)[:12]
    store = Wheelhouse((version / first).parent, client)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock", reporter.say, f"fetching {repo}"):
        # A file gets its name only after its hash was checked, and hashing it again would take minutes.
        missing = [store.with_size(file) for file in files if not store.path_of(file).is_file()]
        if missing:
            size = sum(map(store.bytes_missing, missing))
            require_room([(folder, size)])
            reporter.say(f"Fetching {first} from {repo} ({download_size(size)})")
            with reporter.transfers({file.filename: file.size for file in missing}) as advance:
                for file in missing:
                    store.fetch(file, advance, threading.Event())
                    receipts.write(receipts.beside(store.path_of(file)), [file.filename])
            for other in folder.iterdir():
                if other != version and (other / first).is_file():
                    survey(other, partial(in_models, folder.parents[1])).delete()
    return version / first


def _described(client: httpx.Client, repo: str, url: str) -> File:
    """The Hub tells a large file's hash and size as it redirects to its storage."""
    headers = _ok(client.head(url, follow_redirects=False), repo).headers
    sha256 = re.search(r"[0-9a-f]{64}", headers.get("X-Linked-Etag") or headers.get("ETag", ""))
    size = headers.get("X-Linked-Size", "")
    return File(repo, "", url, sha256[0] if sha256 else None, int(size) if size.isdecimal() else None)


def _ok(response: httpx.Response, repo: str) -> httpx.Response:
    if response.headers.get("X-Error-Code") == "GatedRepo":
        raise Refused(f"`{repo}` is gated", hint=f"accept its terms at {_endpoint()}/{repo}, and {LOGIN}")
    if response.status_code in (401, 403, 404):
        message = f"`{repo}` is no file or folder here, and no model that the Hub shows you"
        raise Refused(message, hint=f"check the name; for a private model, {LOGIN}")
    if response.is_error:
        raise unreachable(_endpoint(), response.status_code)
    return response
