"""Reads rows with typed columns: Parquet files, and what `datasets` has loaded."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainready_runtime.data.reading import ReadOptions
from trainready_runtime.data.records import Record

_BATCH_ROWS = 256
_MEDIA_BATCH_ROWS = 4  # each may hold megabytes
_MEDIA_FEATURE = re.compile(r"\b(Image|Audio|Video|Pdf|Nifti)\(")


def read_parquet(path: Path, name: str, read_options: ReadOptions) -> Iterator[Record]:
    """Reads with pyarrow, since `datasets` reads ahead by row groups, and one may be the whole file."""
    from datasets import Features  # type: ignore[import-untyped]
    from pyarrow import default_memory_pool
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        features = Features.from_arrow_schema(file.schema_arrow)
        batches = file.iter_batches(_batch_rows(features), use_threads=False)
        yield from _records(batches, features, name, read_options)
    default_memory_pool().release_unused()  # a page is read whole, and may hold a thousand images


def read_dataset(dataset: Any, name: str, read_options: ReadOptions) -> Iterator[Record]:
    batches = dataset.with_format("arrow").iter(_batch_rows(dataset.features))
    return _records(batches, dataset.features, name, read_options)


def _batch_rows(features: Any) -> int:
    has_media = _MEDIA_FEATURE.search(repr(features)) or "binary" in repr(features)
    return _MEDIA_BATCH_ROWS if has_media else _BATCH_ROWS


def _records(batches: Iterable[Any], features: Any, name: str, read_options: ReadOptions) -> Iterator[Record]:
    # Images stay encoded until they are needed, and audio and video need libraries that may be missing.
    decoded = [column for column, feature in features.items() if not _MEDIA_FEATURE.search(repr(feature))]
    labels = [
        column for column in decoded if "ClassLabel(" in repr(features[column]) and not read_options.legacy
    ]
    number = 0
    for batch in batches:
        columns = batch.to_pydict()
        columns |= features.decode_batch({column: columns[column] for column in decoded})
        for column in labels:
            columns[column] = [_with_label_names(value, features[column]) for value in columns[column]]
        for cells in zip(*columns.values(), strict=True):
            number += 1
            yield Record(f"{name}, row {number}", dict(zip(columns, map(_without_nulls, cells), strict=True)))


def _with_label_names(value: Any, feature: Any) -> Any:
    """Replaces class labels by their names. -1 stands for a row with no label."""
    if isinstance(value, int) and hasattr(feature, "names"):
        return feature.names[value] if value >= 0 else None
    if isinstance(value, list):
        return [_with_label_names(item, getattr(feature, "feature", None)) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _with_label_names(item, feature.get(key)) for key, item in value.items()}
    return value


def _without_nulls(value: Any) -> Any:
    """Drops null members. Arrow pads each object with every key that its column has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return None if value != value else value  # pandas stores an empty cell as NaN
