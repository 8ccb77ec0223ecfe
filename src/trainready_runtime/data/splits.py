"""Implements `--split`: finds a source's splits, and selects rows from them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import Record, input_error, is_empty_row

_SPLIT_OF_WORD = {
    "train": "train", "training": "train",
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation",
    "test": "test", "testing": "test", "eval": "test", "evaluation": "test",
}  # fmt: skip
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")  # as `push_to_hub` names its files
_BOUND = r"\s*(-?\d[\d_]{0,17}%?)?\s*"
_SELECTION = re.compile(rf"\s*(\w[\w.-]*)(?:\[{_BOUND}:{_BOUND}\](?:\(closest\))?)?\s*")


class Selection(NamedTuple):
    split: str
    start: str | None = None  # a count of rows or a percentage
    stop: str | None = None

    @property
    def is_slice(self) -> bool:
        return bool(self.start or self.stop)


def parse_split(text: str) -> list[Selection]:
    """Parses `datasets`' notation, such as `train[:10%]+test`."""
    selections = []
    for term in text.split("+"):
        found = _SELECTION.fullmatch(term)
        if not found:
            hint = "write it as `train`, `train[:1000]`, `train[10%:]` or `train+test`"
            raise input_error(f"`--split {text}` is neither a split nor a slice of one", hint)
        selections.append(Selection(*found.groups()))
    return selections


def splits_by_name(names: Sequence[str], *, documents: bool) -> dict[str, list[str]]:
    """Groups relative paths into splits. The result is empty unless they clearly are a dataset's splits.

    `train.csv` and `shop_train.csv` beside `shop_test.csv` are; `staff-training.txt` beside
    `eye-test.txt` is not. Tables may have other files beside them, and those are in no split.
    """
    splits: defaultdict[str, list[str]] = defaultdict(list)
    other_words: defaultdict[str, set[str]] = defaultdict(set)
    for name in names:
        if found := _split_of(name):
            split, rest = found
            splits[split].append(name)
            other_words[split].add(rest)
    ordered = dict(sorted(splits.items(), key=lambda item: item[0] != "train"))
    all_named = sum(map(len, splits.values())) == len(names)
    if all_named and all(each == {""} for each in other_words.values()):
        return ordered
    training = other_words.pop("train", set())
    paired = bool(other_words) and all(each <= training for each in other_words.values())
    return ordered if paired and (all_named or not documents) else {}


def named_exactly(names: Sequence[str], split: str) -> list[str]:
    """Returns the paths whose name is this split and nothing else."""
    return [name for name in names if _split_of(name) == (split, "")]


def _split_of(name: str) -> tuple[str, str] | None:
    """Returns the split that a path names and the other words in that name, or None."""
    path = PurePosixPath(name.lower().removesuffix(".gz"))
    shard = _SHARD.match(path.name)
    if shard and path.parent.name == "data":
        return shard[1], ""
    for component in (*path.parent.parts, shard[1] if shard else path.stem):
        words = re.findall(r"[^\W\d_]+", component)
        named = [word for word in words if word in _SPLIT_OF_WORD]
        if len(named) == 1:
            return _SPLIT_OF_WORD[named[0]], " ".join(word for word in words if word not in named)
    return None


def selected(parts: Sequence[Part], selection: Selection) -> Iterator[tuple[Part, Record]]:
    """Yields the rows of one split, or of a slice of it. Empty rows do not count."""

    def rows() -> Iterator[tuple[Part, Record]]:
        return ((part, record) for part in parts for record in part.read() if not is_empty_row(record))

    bounds = (selection.start, selection.stop)
    # A percentage or a negative bound needs the row count, which costs a pass over the data.
    if all(not bound or bound.replace("_", "").isdigit() for bound in bounds):
        start, stop = (_row_number(bound, 0) for bound in bounds)
        return islice(rows(), start, stop)
    total = sum(1 for _ in rows())
    start, stop, _ = slice(*(_row_number(bound, total) for bound in bounds)).indices(total)
    return islice(rows(), start, stop)


def _row_number(bound: str | None, total: int) -> int | None:
    if bound is None:
        return None
    number = int(bound.replace("_", "").removesuffix("%"))
    return round(number * total / 100) if bound.endswith("%") else number
