"""Finds the GGUF files that a Hub name refers to, and downloads them if necessary."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from trainready.core.errors import BadInput, TrainreadyError, Unreachable
from trainready.core.reporter import Reporter
from trainready.packages import hub
from trainready.serve.gguf_files import choose, models_among, projectors_among, shards_of


class Fetched(NamedTuple):
    model: Path  # its first shard
    projector: Path | None


def fetch_gguf(repo: str, quant: str | None, models: Path, reporter: Reporter) -> Fetched | None:
    """Returns the model and the repository's projector, using a cached copy if the Hub cannot be asked.

    Returns None if no quant is named and the repository is not known to have GGUF files.
    `models` is the home's folder of models, where release 0.1 put its downloads.
    """
    in_home = models / "hub" / repo.lower().replace("/", "--")
    failure: TrainreadyError
    if hub.is_offline():
        failure = BadInput(
            f"that model of `{repo}` is not cached, and HF_HUB_OFFLINE is set", hint="unset it"
        )
    else:
        try:
            return _download(repo, quant, in_home, reporter)
        except (Unreachable, hub.Refused) as error:
            failure = error

    folders = [*in_home.glob("*/"), *hub.cached_snapshots(repo)]
    cached = _models_in(folders)
    try:
        name = choose(repo, list(cached), quant)
    except BadInput:
        if quant or cached or isinstance(failure, hub.Refused):
            raise failure from None
        return None  # it may be a safetensors model that `train` has cached
    if not hub.is_offline():
        reporter.warn(f"{failure.message}; using the cached copy")
    files = {name: folder / name for folder in folders for name in _files_in(folder)}
    projectors = projectors_among(files, name)
    return Fetched(cached[name], files[projectors[0]] if projectors else None)


def _download(repo: str, quant: str | None, in_home: Path, reporter: Reporter) -> Fetched | None:
    repository = hub.list_repository(repo)
    models = models_among(repository.files)
    if not models and not quant:
        return None
    name = choose(repo, models, quant)
    model = _download_model(repository.id, name, in_home, reporter)
    projectors = projectors_among(repository.files, name)
    return Fetched(model, hub.download(repository.id, projectors[:1], reporter)[0] if projectors else None)


def _download_model(repo: str, name: str, in_home: Path, reporter: Reporter) -> Path:
    if in_home.is_dir() and (sha256 := hub.sha256_of(repo, name)):
        # There, a model's folder is named after the hash of its first shard.
        unchanged = _models_in([in_home / sha256[:12]])
        if name in unchanged:
            return unchanged[name]
    return hub.download(repo, shards_of(name), reporter)[0]


def _models_in(folders: Iterable[Path]) -> dict[str, Path]:
    """Maps the name of each complete model to its first shard. A later folder overrides an earlier one."""
    found: dict[str, Path] = {}
    for folder in folders:
        found |= {name: folder / name for name in models_among(_files_in(folder))}
    return found


def _files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
