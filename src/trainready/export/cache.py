"""GGUF files for `chat` and `serve`: made once, and again when what they were made from has changed."""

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
from trainready.export.request import make_order
from trainready.export.source import SourceModel, find_source

_READ = (".json", ".jinja", ".safetensors", ".bin", ".model")


def gguf_of(source: str, home: Home, reporter: Reporter, *, base: bool = False) -> Path:
    """As q8_0. With `base`, of the model that the run started from, with the run's chat template."""
    found = find_source(source).untrained() if base else find_source(source)
    place = home.models / "converted" / _digest([str(found.folder or source), base])
    version = _digest([found.parts, _stamps(found), runtime_hash()])  # an update may convert differently
    order = make_order(found, output=str(place / version), overwrite=True)
    place.mkdir(parents=True, exist_ok=True)
    with locked(place / "lock", reporter.say, f"converting {found.name}"):
        if not order.output.is_file():
            for older in filter(Path.is_dir, place.iterdir()):
                survey(older, partial(in_models, home.models)).delete()
            export(order, home, reporter)
    return order.output


def _stamps(source: SourceModel) -> list[tuple[str, int, int]]:
    parts = source.parts
    places = [Path(each) for each in (parts["model"], parts["adapter"], parts["tokenizer"]) if each]
    files = [
        path for place in places if place.is_absolute() for path in place.glob("*") if path.suffix in _READ
    ]
    files = [path for path in sorted(files) if path.name != "run.json" and path.is_file()]
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
