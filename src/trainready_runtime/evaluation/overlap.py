"""Finds held-out rows that a stage was trained on, which would flatter the tuned model."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.evaluation import Overlap
from trainready_runtime.core.protocol import Stage
from trainready_runtime.core.settings import Settings, each_source
from trainready_runtime.core.stages import describe_stage
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.data.examples import Example
from trainready_runtime.data.processor_files import saved_image_size
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.row_length import TEXT_LENGTH
from trainready_runtime.train.rows import Reader, Rows


class OverlapFinder:
    """Compares rows as the model sees them, so a file's format and its columns' names do not matter."""

    def __init__(
        self,
        held_out: Corpus,
        tokenizer: Any,
        settings: Settings,
        model_folder: Path,
        scratch: Path,
        callbacks: Callbacks,
    ) -> None:
        self.held_out, self.tokenizer, self.settings = held_out, tokenizer, settings
        self.model_folder, self.scratch, self.callbacks = model_folder, scratch, callbacks
        self.by_row: dict[bytes, list[int]] = defaultdict(list)
        self.by_prompt: dict[bytes, list[int]] = defaultdict(list)
        self.by_image: dict[str, list[int]] = defaultdict(list)
        # Only a conversation's last answer counts, since many open with the same greeting.
        last_of_group = {group: index for index, group in enumerate(held_out.groups.tolist())}
        for index in last_of_group.values():
            example = held_out[index].examples[0]
            if example.trained.any():
                self.by_row[_row_key(example)].append(index)
            for key in self._prompt_keys(example)[-1:]:
                self.by_prompt[key].append(index)
            for image in example.images:
                self.by_image[image.digest].append(index)

    def search(self, stages: Sequence[Stage]) -> tuple[list[Overlap], list[str]]:
        """Returns the rows that were trained on, and the stages whose data is no longer as it was."""
        overlap, unchecked = [], []
        for number, stage in enumerate(stages):
            rows, problem = self._training_rows(stage, self.scratch / str(number))
            if rows is not None:
                overlap += self._matches(rows, stage)
            if problem:
                unchecked.append(stage["folder"])
                self.callbacks.on_notice(
                    f"rows that {describe_stage(stage)} was trained on may go unnoticed: {problem}"
                )
        return overlap, unchecked

    def _training_rows(self, stage: Stage, scratch: Path) -> tuple[Rows | None, str | None]:
        """Reads a stage's data again, without its validation rows. Also returns what is wrong with it."""
        if not stage["settings"]:
            return None, "it has no record of its data"
        known = {field.name for field in fields(Settings)}
        settings = Settings.from_json({name: v for name, v in stage["settings"].items() if name in known})
        for source in each_source(settings.data):
            if Path(source).is_absolute() and not Path(source).exists():
                return None, f"{source} is gone"
        settings = replace(
            settings,
            chat_template=self.settings.chat_template,
            template_option=self.settings.template_option,
            validation_data=None,
            fetch_images=self.settings.fetch_images,
        )
        progress, image_size = self.callbacks.on_progress, saved_image_size(Path(stage["folder"]))
        reader = Reader(settings, copy(self.tokenizer), scratch, progress, None, self.model_folder)
        try:
            rows = reader.read(stage["max_length"] or TEXT_LENGTH, image_size).training
        except Failure as failure:
            return None, f"its data cannot be read now: {failure.cause}"
        if rows.corpus.report["fingerprint"] != stage["data_fingerprint"]:
            return rows, "its data has changed since, or is now tokenized differently"
        return rows, None

    def _matches(self, rows: Rows, stage: Stage) -> list[Overlap]:
        found: dict[int, tuple[Literal["row", "prompt"], int]] = {}
        with_seen_image: set[int] = set()
        for trained in rows.indexes.tolist():
            example = rows.corpus[trained].examples[0]
            for key in self._prompt_keys(example):
                for index in self.by_prompt.get(key, ()):
                    found.setdefault(index, ("prompt", trained))
            for index in self.by_row.get(_row_key(example), ()):
                found[index] = ("row", trained)
            for image in example.images:
                with_seen_image.update(self.by_image.get(image.digest, ()))
        if others := sorted(with_seen_image - found.keys()):
            self.callbacks.on_notice(
                f"{describe_stage(stage)} was trained on an image of {len(others):,} of the rows, "
                f"with another prompt; the first is {self.held_out.where(others[0])}"
            )
        return [
            Overlap(
                where=self.held_out.where(index),
                stage=stage["folder"],
                trained_as=rows.corpus.where(trained),
                same=same,
            )
            for index, (same, trained) in sorted(found.items())
        ]

    def _prompt_keys(self, example: Example) -> list[bytes]:
        """Hashes what precedes each answer. White space is left out, as it may go to either side."""
        ends = (np.flatnonzero(example.trained[1:] & ~example.trained[:-1]) + 1).tolist() or [len(example)]
        prompts = [example.cut(end) for end in ends if end > 1]  # raw text has no prompt
        texts = ["".join(self.tokenizer.decode(_text_tokens(each).tolist()).split()) for each in prompts]
        return [_digest(text.encode(), prompt) for text, prompt in zip(texts, prompts, strict=True)]


def _row_key(example: Example) -> bytes:
    return _digest(_text_tokens(example).tobytes(), example)


def _text_tokens(example: Example) -> NDArray[np.int64]:
    """Returns the tokens without those of the images, whose number depends on `--image-size`."""
    is_text = np.ones(len(example), np.bool_)
    for start, end in example.image_spans:
        is_text[start:end] = False
    return example.tokens[is_text]


def _digest(text: bytes, example: Example) -> bytes:
    return hashlib.sha256(text + "".join(image.digest for image in example.images).encode()).digest()
