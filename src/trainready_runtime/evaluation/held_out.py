"""Reads the held-out rows: as answers or pairs to score, and as prompts to answer."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import Method, Settings, each_source
from trainready_runtime.data.columns import KNOWN_COLUMNS, Layout, find_layout, normalize_name, parse_mapping
from trainready_runtime.data.corpus import Corpus, prepare
from trainready_runtime.data.image_rows import ImageOptions
from trainready_runtime.data.labels import KTO_COLUMNS
from trainready_runtime.data.reading import ReadOptions
from trainready_runtime.data.records import BadRow, input_error
from trainready_runtime.data.sources import read_sources
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.row_length import TEXT_LENGTH

# The methods whose rules read pairs, answers and bare prompts. Each kind of row also passes for the next.
_METHODS: tuple[Method, ...] = ("dpo", "lora", "grpo")


@dataclass(frozen=True)
class HeldOut:
    scored: Corpus | None  # None where the rows have no answers
    prompts: Corpus | None  # None where nothing is generated

    @property
    def corpora(self) -> list[Corpus]:
        return [corpus for corpus in (self.scored, self.prompts) if corpus is not None]


def read_held_out(
    settings: Settings,
    tokenizer: Any,
    max_length: int,
    scratch: Path,
    callbacks: Callbacks,
    *,
    samples: int,
    after_kto: bool,
    images: ImageOptions,
) -> HeldOut:
    """Reads `settings.data`, whichever kind of rows it has. It need not be the kind that was trained on.

    Answers that are labelled as undesirable are left out. `after_kto` reads the labels as KTO did.
    """

    def read(settings: Settings, method: Method, limit: int) -> Corpus:
        folder = scratch / method
        folder.mkdir(parents=True)
        return prepare(
            settings.data,
            copy(tokenizer),
            replace(settings, method=method),
            limit,
            folder,
            callbacks.on_progress,
            text_length=settings.max_length or TEXT_LENGTH,
            validation=not settings.split,  # takes a dataset's validation or test split
            images=images,
        )

    columns = _first_columns(settings, scratch / "first-row", callbacks)
    method = _method_for(columns, settings)
    if method == "grpo" and not settings.reward:
        hint = "add `--reward NAME` to score generated answers, or name the answers with `--columns`"
        raise input_error("the rows have prompts but no answers, so there is no loss to measure", hint)
    if after_kto and method == "lora":
        settings = _with_label(settings, columns, (*KNOWN_COLUMNS["label"], *KTO_COLUMNS))
    scored = None if method == "grpo" else read(settings, method, settings.max_length or max_length)
    if scored is not None and scored.undesirable:  # a reward must not expect those answers either
        settings = _with_label(settings, columns, KNOWN_COLUMNS["label"])
    if settings.reward:
        return HeldOut(scored, read(settings, "grpo", max_length))
    if not samples or (scored is not None and scored.report["shape"] == "text"):
        return HeldOut(scored, None)
    try:
        return HeldOut(scored, read(settings, "grpo", max_length))
    except Failure as failure:
        callbacks.on_notice(f"no answers are shown, because {failure.cause}")
        return HeldOut(scored, None)


def _with_label(settings: Settings, columns: Collection[str], names: Sequence[str]) -> Settings:
    """Names the label's column, if one of `names` is among `columns` and `--columns` has no say in it."""
    mapping = parse_mapping(settings.columns)
    free = set(map(normalize_name, columns)).difference(*mapping.values())
    found = [name for name in names if name in free]
    if "label" in mapping or not found:
        return settings
    return replace(settings, columns=(*settings.columns, f"label={found[0]}"))


def _method_for(columns: Collection[str], settings: Settings) -> Method:
    """Chooses how to read rows with these columns."""
    if columns:
        with suppress(BadRow):
            return _first_layout(columns, settings)[0]
    return "lora"  # reads raw text too, and explains what is wrong with anything else


def _first_columns(settings: Settings, scratch: Path, callbacks: Callbacks) -> list[str]:
    """Returns the columns of the first readable row. Raw text has none."""

    def count_columns(columns: list[str]) -> int:
        return len(_first_layout(columns, settings)[1].required)

    scratch.mkdir(parents=True)
    options = ReadOptions(count_columns, lambda _: None, settings.encoding)
    sources = read_sources(
        each_source(settings.data),
        settings,
        options,
        scratch,
        callbacks.on_progress,
        validation=not settings.split,
    )
    for _, (_, content) in sources[0]:
        if not isinstance(content, BadRow):
            return list(content) if isinstance(content, dict) else []
    return []


def _first_layout(columns: Collection[str], settings: Settings) -> tuple[Method, Layout]:
    for method in _METHODS:
        with suppress(BadRow, Failure):
            return method, find_layout(columns, replace(settings, method=method), one_of_many=True)
    return "lora", find_layout(columns, replace(settings, method="lora"), one_of_many=True)  # raises
