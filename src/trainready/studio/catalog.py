"""Finds the models, runs and data files to choose from: in the allowed folders, the Hub cache and the Hub."""

from __future__ import annotations

import json
import math
import os
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput
from trainready.llamacpp.projector import is_projector
from trainready.serve.gguf_files import models_among
from trainready.studio.allowed_folders import AllowedFolders

DATA_FILE = re.compile(
    r"\.((jsonl?|ndjson|[ct]sv|tab|te?xt|md)(\.gz)?|parquet|pq|xls[xmb]?|ods)$", re.IGNORECASE
)
PICTURE_FILE = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif)$", re.IGNORECASE)
PICTURES_METADATA = re.compile(r"metadata\.(jsonl|csv|parquet)", re.IGNORECASE)
SKIPPED = re.compile(r"\..*|~\$.*|node_modules|__pycache__|site-packages|AppData|Library")
DEPTH, MAX_ENTRIES, FRESH_SECONDS = 3, 20_000, 10  # so that scanning a home folder stays quick


@dataclass
class Found:
    runs: list[Path] = field(default_factory=list)
    models: list[Path] = field(default_factory=list)
    ggufs: list[Path] = field(default_factory=list)
    data: list[Path] = field(default_factory=list)  # files, and folders of pictures with their metadata
    scripts: list[Path] = field(default_factory=list)
    when: float = field(default_factory=time.monotonic)


def parameters_in(folder: Path) -> int | None:
    """Counts a model's parameters from its safetensors headers."""
    count = 0
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        for file in folder.glob("*.safetensors"):
            with file.open("rb") as stream:
                header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), 2**24)))
            count += sum(math.prod(each["shape"]) for name, each in header.items() if name != "__metadata__")
        return count or None
    return None


def _is_causal(folder: Path) -> bool:
    """Tells from `config.json` whether this is a language model, or a multimodal model around one."""
    with suppress(OSError, ValueError, KeyError, TypeError), (folder / "config.json").open("rb") as file:
        config = json.loads(file.read(2**20))
        classes = " ".join(config["architectures"])
        if "ForConditionalGeneration" in classes:
            return "text_config" in config and not config.get("is_encoder_decoder")
        return "CausalLM" in classes or "LMHead" in classes
    return False


def _cached_models() -> list[dict[str, Any]]:
    """Lists the causal language models in the Hub cache."""
    from trainready.packages import hub

    models: list[dict[str, Any]] = []
    for folder in sorted(hub.cache_folder().glob("models--*")):
        snapshot = hub.main_snapshot(folder)
        if snapshot and _is_causal(snapshot):
            name = folder.name.removeprefix("models--").replace("--", "/")
            # A dry run leaves a model's small files there, without its weights.
            has_weights = any(snapshot.glob("*.safetensors")) or any(snapshot.glob("*.bin"))
            source = "cache" if has_weights else "hub"
            models.append({"name": name, "source": source, "parameters": parameters_in(snapshot)})
    return models


class Catalog:
    def __init__(self, places: AllowedFolders) -> None:
        self.places = places
        self._found: Found | None = None

    def found(self, *, anew: bool = False) -> Found:
        if anew or not self._found or time.monotonic() - self._found.when > FRESH_SECONDS:
            self._found = self._scan()
        return self._found

    def _scan(self) -> Found:
        found, seen = Found(), 0
        pending = deque((folder, 0) for folder in self.places.folders)
        while pending and seen < MAX_ENTRIES:
            folder, depth = pending.popleft()
            with suppress(OSError), os.scandir(folder) as listing:
                entries = {each.name: each for each in listing if not SKIPPED.fullmatch(each.name)}
                seen += len(entries)
                if {"run.json", "metrics.jsonl"} <= entries.keys():
                    found.runs.append(folder)
                elif (
                    "config.json" in entries
                    and self.places.allows(folder / "config.json")
                    and _is_causal(folder)
                ):
                    found.models.append(folder)
                elif "pyvenv.cfg" not in entries and folder != self.places.home.root:
                    pending += [
                        (Path(each), depth + 1)
                        for each in entries.values()
                        if depth < DEPTH and each.is_dir(follow_symlinks=False)
                    ]
                    files = [name for name, each in entries.items() if each.is_file(follow_symlinks=False)]
                    found.data += self._data_among(folder, sorted(files))
                    found.scripts += [folder / name for name in sorted(files) if name.endswith(".py")]
                    found.ggufs += filterfalse(is_projector, (folder / name for name in models_among(files)))
        return found

    def _data_among(self, folder: Path, files: list[str]) -> list[Path]:
        """Returns a folder's data files. The folder itself stands for the metadata of its pictures."""
        is_own = folder not in self.places.folders
        paths = (
            folder if is_own and PICTURES_METADATA.fullmatch(name) else folder / name
            for name in files
            if DATA_FILE.search(name)
        )
        return list(dict.fromkeys(paths))

    def models(self) -> list[dict[str, Any]]:
        models = []
        for folder in self.found(anew=True).models:
            with suppress(BadInput):
                count = parameters_in(self.places.tree_inside(folder))
                models.append({"name": self.places.short(folder), "source": "folder", "parameters": count})
        return models + _cached_models()

    def model_folder(self, name: str) -> Path | None:
        """Returns the folder that has a listed model's configuration, or None if only the Hub has that."""
        from trainready.packages import hub

        if self.places.inside(name).is_dir():
            return self.places.tree_inside(name)
        snapshots = [each for each in hub.cached_snapshots(name) if (each / "config.json").is_file()]
        return snapshots[-1] if snapshots else None

    def data(self) -> list[dict[str, Any]]:
        uploads = sorted(self.places.uploads.glob("[!.]*"), key=os.path.getmtime, reverse=True)
        return [
            {
                "path": self.places.short(path),
                "name": path.name,
                "uploaded": path in uploads,
                "is_folder": path.is_dir(),
            }
            for path in [*uploads, *self.found(anew=True).data[:200]]
            if "\n" not in str(path)  # the form has one source a line
        ]


def search_hub(text: str) -> list[dict[str, Any]]:
    from trainready.packages import hub

    if hub.is_offline():
        raise BadInput("the Hub cannot be searched while HF_HUB_OFFLINE is set", hint="unset it")
    return [
        {
            "name": model.id,
            "source": "hub",
            "parameters": model.parameters,
            "downloads": model.downloads,
            "gated": model.gated,
        }
        for model in hub.search(text[:200])
    ]
