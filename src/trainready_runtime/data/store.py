"""Keeps tokenized rows on disk, so that RAM use does not grow with the data."""

from __future__ import annotations

import hashlib
import pickle
from array import array
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.data.examples import Example, Row
from trainready_runtime.data.images import StoredImage


class RowStore:
    """A file of rows. Add rows inside a `with` block, and read them after it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "rows.bin"
        self._offsets = array("q", [0])
        self._lengths = array("q")
        self._image_counts = array("q")
        self._image_tokens = array("q")
        self.largest_image: tuple[StoredImage, int] | None = None
        self.digest = hashlib.sha256()
        self.trained_tokens = self.longest = 0

    def __enter__(self) -> RowStore:
        self._file = self._path.open("wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
        if self._lengths:
            self._mapped = np.memmap(self._path, np.uint8, "r")

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.frombuffer(self._lengths, np.int64)

    @property
    def image_counts(self) -> NDArray[np.int64]:
        return np.frombuffer(self._image_counts, np.int64)

    @property
    def image_tokens(self) -> NDArray[np.int64]:
        return np.frombuffer(self._image_tokens, np.int64)

    def add(self, where: str, examples: list[Example], fields: dict[str, Any]) -> None:
        # A token's lowest bit holds its loss mask.
        packed = [(example.tokens * 2 + example.trained).astype("<u4").tobytes() for example in examples]
        for example, data in zip(examples, packed, strict=True):
            self.digest.update(len(data).to_bytes(8, "little") + data)
            self.trained_tokens += int(np.count_nonzero(example.trained))
            self.longest = max(self.longest, len(example))
            for image, (start, end) in zip(example.images, example.image_spans, strict=True):
                if not self.largest_image or end - start > self.largest_image[1]:
                    self.largest_image = image, end - start
                self.digest.update(image.digest.encode())
        images = [(example.images, example.image_spans) for example in examples]
        written = self._file.write(pickle.dumps((where, packed, images, fields)))
        self._offsets.append(self._offsets[-1] + written)
        self._lengths.append(sum(map(len, examples)))
        self._image_counts.append(sum(len(example.images) for example in examples))
        self._image_tokens.append(sum(example.image_tokens for example in examples))

    def read(self, index: int) -> tuple[str, Row]:
        index = range(len(self))[index]  # checks the bounds, and resolves a negative index
        where, packed, images, fields = pickle.loads(
            self._mapped[self._offsets[index] : self._offsets[index + 1]].data
        )
        numbers = [np.frombuffer(data, "<u4").astype(np.int64) for data in packed]
        examples = (Example(n // 2, n % 2 == 1, *placed) for n, placed in zip(numbers, images, strict=True))
        return where, Row(tuple(examples), fields)
