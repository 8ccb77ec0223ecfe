"""Rows with typed columns: Parquet files, and what `datasets` has loaded."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainready_runtime.data.reading import Reading
from trainready_runtime.data.records import Record

_BATCH = 256  # rows
_MEDIA_FEATURE = re.compile(r"\b(Image|Audio|Video|Pdf|Nifti)\(")


def read_parquet(path: Path, name: str, reading: Reading) -> Iterator[Record]:
    """`datasets`' own scanner reads ahead by whole row groups, and one may be the whole file."""
    from datasets import Features  # type: ignore[import-untyped]
    from pyarrow.parquet import ParquetFile  # type: ignore[import-untyped]

    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        features = Features.from_arrow_schema(file.schema_arrow)
        yield from _records(file.iter_batches(_BATCH, use_threads=False), features, name, reading)


def read_dataset(dataset: Any, name: str, reading: Reading) -> Iterator[Record]:
    return _records(dataset.with_format("arrow").iter(_BATCH), dataset.features, name, reading)


def _records(batches: Iterable[Any], features: Any, name: str, reading: Reading) -> Iterator[Record]:
    # Decoding images and audio needs libraries that may be missing, and they are never trained.
    decoded = [column for column, feature in features.items() if not _MEDIA_FEATURE.search(repr(feature))]
    labels = [column for column in decoded if "ClassLabel(" in repr(features[column]) and not reading.legacy]
    number = 0
    for batch in batches:
        columns = batch.to_pydict()
        columns |= features.decode_batch({column: columns[column] for column in decoded})
        for column in labels:
            columns[column] = [_with_names(value, features[column]) for value in columns[column]]
        for cells in zip(*columns.values(), strict=True):
            number += 1
            yield Record(f"{name}, row {number}", dict(zip(columns, map(_unpadded, cells), strict=True)))


def _with_names(value: Any, feature: Any) -> Any:
    """Replaces class labels by their names. -1 stands for a row with no label."""
    if isinstance(value, int) and hasattr(feature, "names"):
        return feature.names[value] if value >= 0 else None
    if isinstance(value, list):
        return [_with_names(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _with_names(item, feature.get(key)) for key, item in value.items()}
    return value


def _unpadded(value: Any) -> Any:
    """Arrow gives each object every key that any object of its column has, as null."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_unpadded(item) for item in value]
    return None if value != value else value  # NaN is how pandas says empty
