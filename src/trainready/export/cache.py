"""Caches the GGUF conversions that `chat` and `serve` need, until their source changes."""

from __future__ import annotations

import hashlib
import json
from functools import partial
from pathlib import Path

from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.storage import locked
from trainready.env.runtime_wheel import runtime_hash
from trainready.env.store.deleting import survey
from trainready.env.store.home_layout import in_models
from trainready.export.export import export
from trainready.export.request import make_request
from trainready.export.source import SourceModel, find_source

_SOURCE_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin", ".model")


def gguf_of(source: str, home: Home, reporter: Reporter, *, base: bool = False) -> Path:
    """Returns a q8_0 GGUF file of the source, and converts it first if need be.

    With `base`, converts the model that the run started from, with the run's chat template.
    """
    found = find_source(source).untrained() if base else find_source(source)
    place = _place(str(found.folder or source), home, base=base)
    version = _digest([found.parts, _file_stamps(found), runtime_hash()])  # an update may convert differently
    request = make_request(found, output=str(place / version), overwrite=True)
    place.mkdir(parents=True, exist_ok=True)
    with locked(place / "lock", reporter.say, f"converting {found.name}"):
        if not request.output.is_file():
            for older in filter(Path.is_dir, place.iterdir()):
                survey(older, partial(in_models, home.models)).delete()
            export(request, home, reporter)
    return request.output


def forget(folder: Path, home: Home) -> None:
    """Deletes the conversions of a run that has been renamed or deleted, which nothing would use again."""
    for base in (False, True):
        survey(_place(str(folder), home, base=base), partial(in_models, home.models)).delete()


def _place(source: str, home: Home, *, base: bool) -> Path:
    return home.models / "converted" / _digest([source, base])


def _file_stamps(source: SourceModel) -> list[tuple[str, int, int]]:
    """Returns the path, size and modification time of each local file that the conversion reads."""
    parts = source.parts
    places = [Path(each) for each in (parts["model"], parts["adapter"], parts["tokenizer"]) if each]
    files = [
        path
        for place in places
        if place.is_absolute()
        for path in place.glob("*")
        if path.suffix in _SOURCE_SUFFIXES
    ]
    files = [path for path in sorted(files) if path.name != "run.json" and path.is_file()]
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
