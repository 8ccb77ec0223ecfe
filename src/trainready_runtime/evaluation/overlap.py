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

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.evaluation import Overlap
from trainready_runtime.core.protocol import Stage
from trainready_runtime.core.settings import Settings, each_source
from trainready_runtime.core.stages import describe_stage
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.data.examples import Example
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.row_length import TEXT_LENGTH
from trainready_runtime.train.rows import Reader, Rows


class OverlapFinder:
    """Compares rows as the model sees them, so a file's format and its columns' names do not matter."""

    def __init__(
        self, held_out: Corpus, tokenizer: Any, settings: Settings, scratch: Path, callbacks: Callbacks
    ) -> None:
        self.held_out, self.tokenizer, self.settings = held_out, tokenizer, settings
        self.scratch, self.callbacks = scratch, callbacks
        self.by_row: dict[bytes, list[int]] = defaultdict(list)
        self.by_prompt: dict[bytes, list[int]] = defaultdict(list)
        # Only a conversation's last answer counts, since many open with the same greeting.
        last_of_group = {group: index for index, group in enumerate(held_out.groups.tolist())}
        for index in last_of_group.values():
            example = held_out[index].examples[0]
            if example.trained.any():
                self.by_row[_digest(example.tokens.tobytes())].append(index)
            for key in self._prompt_keys(example)[-1:]:
                self.by_prompt[key].append(index)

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
        )
        reader = Reader(settings, copy(self.tokenizer), scratch, self.callbacks.on_progress, None)
        try:
            rows = reader.read(stage["max_length"] or TEXT_LENGTH).training
        except Failure as failure:
            return None, f"its data cannot be read now: {failure.cause}"
        if rows.corpus.report["fingerprint"] != stage["data_fingerprint"]:
            return rows, "its data has changed since, or is now tokenized differently"
        return rows, None

    def _matches(self, rows: Rows, stage: Stage) -> list[Overlap]:
        found: dict[int, tuple[Literal["row", "prompt"], int]] = {}
        for trained in rows.indexes.tolist():
            example = rows.corpus[trained].examples[0]
            for key in self._prompt_keys(example):
                for index in self.by_prompt.get(key, ()):
                    found.setdefault(index, ("prompt", trained))
            for index in self.by_row.get(_digest(example.tokens.tobytes()), ()):
                found[index] = ("row", trained)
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
        """Hashes the text before each answer. White space is left out, as it may go to either side."""
        ends = (np.flatnonzero(example.trained[1:] & ~example.trained[:-1]) + 1).tolist() or [len(example)]
        prompts = [example.tokens[:end].tolist() for end in ends if end > 1]  # raw text has no prompt
        return [_digest("".join(self.tokenizer.decode(prompt).split()).encode()) for prompt in prompts]


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
