"""Writes in-memory data to files, so that it is read and checked as any other data is."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainready.api.staged_images import StagedImages
from trainready.core.errors import BadInput
from trainready.train.folder import Folder
from trainready_runtime.core import ownership
from trainready_runtime.core.run_files import IN_THE_WAY_HINT
from trainready_runtime.core.settings import Settings, Sources, each_source

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Data = Source | Iterable[Source]
"""A path or a Hub name, a `datasets.Dataset`, rows as dicts, or a list of several of those."""

_IMAGE_BATCH_ROWS = 16
_KINDS = "give a path, a Hub name, a `datasets.Dataset` or a list of dicts"


class StagedData:
    """The files that stand for a call's in-memory data, in a temporary folder."""

    def __init__(self, folder: Path, columns: Sequence[str] = ()) -> None:
        self.folder = folder.resolve()
        self._tables: list[str] = []
        self._images = StagedImages(self.folder, columns)

    @property
    def names(self) -> list[str]:
        return [*self._images.names, *self._tables]

    def sources(self, data: Data | None, option: str) -> list[str] | None:
        """Returns the paths and Hub names that the argument `option` stands for."""
        if data is None:
            return None
        if not isinstance(data, list | tuple) or not data or isinstance(data[0], Mapping):
            return [self._source(data, option, option)]
        return [self._source(each, option, f"{option}-{number}") for number, each in enumerate(data, 1)]

    def as_stored(self, settings: Settings) -> Settings:
        """Returns the settings for `run.json`, which name the copies in the output folder."""

        def moved(sources: Sources) -> Sources:
            paths = [Path(each) for each in each_source(sources)]
            names = [
                str(Path(settings.output, path.name)) if path.parent == self.folder else name
                for path, name in zip(paths, each_source(sources), strict=True)
            ]
            return names[0] if isinstance(sources, str) else tuple(names)

        validation = settings.validation_data and moved(settings.validation_data)
        return replace(settings, data=moved(settings.data), validation_data=validation)

    def require_free(self, output: Folder) -> None:
        for name in ownership.external(output.path, self.names):
            raise BadInput(f"this run would replace {name} in {output.path}", hint=IN_THE_WAY_HINT)

    def copy_to(self, output: Folder) -> None:
        """Keeps the data with the run, which needs it to resume."""
        if not self.names:
            return
        ownership.record_growing(output.path, self.names)  # so that they stay ours if this is interrupted
        for name in self.names:
            (output.path / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(self.folder / name, output.path / name)
        ownership.record(output.path, self.names)

    def _source(self, data: Any, option: str, stem: str) -> str:
        if isinstance(data, str | os.PathLike):
            return os.fsdecode(data)
        if isinstance(data, Mapping):  # such as a `DatasetDict`
            hint = f'choose a split, as in `{option}=dataset["train"]`; or {_KINDS}'
            raise BadInput(f"`{option}` cannot be a `{type(data).__name__}`", hint=hint)
        if not isinstance(data, Iterable):
            raise BadInput(f"`{option}` cannot be a `{type(data).__name__}`", hint=_KINDS)
        if _is_plain_dataset(data):  # Parquet keeps the columns' types, and the names of class labels
            path = self.folder / f"{stem}.parquet"
            _write_dataset(data, path, self._images)
        else:
            path = self.folder / f"{stem}.jsonl"
            _write_rows(data, path, option, self._images)
        self._tables.append(path.name)
        return str(path)


def _is_plain_dataset(data: Any) -> bool:
    """Returns whether it is a `datasets.Dataset` with no transform or format, which its table would lack."""
    format_ = getattr(data, "format", None)
    is_dataset = hasattr(data, "to_parquet") and isinstance(format_, dict)
    return is_dataset and data.format["type"] is None and data.format["columns"] == data.column_names


def _write_dataset(dataset: Any, path: Path, images: StagedImages) -> None:
    """Writes a dataset as Parquet. One with images is written in small parts, with absolute paths."""
    from pyarrow import Table
    from pyarrow.parquet import ParquetWriter

    schema = dataset.features.arrow_schema
    nested = re.findall(r"(\w+): ", " ".join(map(str, schema.types)))
    if not any(map(images.is_image_key, [*schema.names, *nested])):
        dataset.to_parquet(path)
        return
    with ParquetWriter(path, schema) as writer:
        for batch in dataset.with_format("arrow").iter(_IMAGE_BATCH_ROWS):
            rows = [images.with_absolute_paths(row) for row in batch.to_pylist()]
            writer.write_table(Table.from_pylist(rows, schema))


def _write_rows(rows: Iterable[Any], path: Path, option: str, images: StagedImages) -> None:
    def plain(value: Any) -> Any:
        return images.as_json(value) or _plain_value(value)

    with path.open("w", encoding="ascii") as file:
        for index, row in enumerate(rows):
            if not isinstance(row, Mapping):
                hint = f"{_KINDS}; for a DataFrame, `datasets.Dataset.from_pandas(frame)`"
                raise BadInput(f"`{option}[{index}]` is a `{type(row).__name__}`, and not a dict", hint=hint)
            try:
                file.write(json.dumps(images.with_absolute_paths(row), default=plain) + "\n")
            except (TypeError, ValueError, RecursionError) as error:
                hint = "convert that value to text, or remove its column"
                raise BadInput(f"`{option}[{index}]` cannot be stored as JSON: {error}", hint=hint) from None


def _plain_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's and torch's numbers and arrays
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a `{type(value).__name__}`")
