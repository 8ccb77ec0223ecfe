"""The rows that a run trains and validates on."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import SFT_METHODS, Settings, Sources
from trainready_runtime.data.corpus import Corpus, prepare
from trainready_runtime.data.examples import Row
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import World
from trainready_runtime.train.mixing import Mix
from trainready_runtime.train.row_length import TEXT_LENGTH
from trainready_runtime.train.schedule import Indexes, hold_out


@dataclass(frozen=True)
class Rows:
    """A subset of a corpus."""

    corpus: Corpus
    indexes: Indexes

    def __len__(self) -> int:
        return len(self.indexes)

    def take(self, positions: Indexes | slice) -> list[Row]:
        return [self.corpus[int(index)] for index in self.indexes[positions]]

    @property
    def lengths(self) -> Indexes:
        return self.corpus.lengths[self.indexes]

    @property
    def labels(self) -> NDArray[np.bool_]:
        return self.corpus.labels[self.indexes]


@dataclass(frozen=True)
class Data:
    training: Rows
    validation: Rows
    mix: Mix | None = None  # of the training rows, if their sources have weights

    @property
    def corpora(self) -> list[Corpus]:
        """Returns the distinct corpora. Held-out rows are in the same corpus as the training rows."""
        return list(dict.fromkeys([self.training.corpus, self.validation.corpus]))


@dataclass(frozen=True)
class Reader:
    """Reads and tokenizes the run's data. It may be called again with a lower `max_length`."""

    settings: Settings
    tokenizer: Any
    scratch: Path
    progress: Callable[[str], None]
    resumed: Checkpoint | None

    def read(self, max_length: int) -> Data:
        corpus = self._corpus(self.settings.data, max_length, validation=False)
        trained, held_out = self._split(corpus)
        mix = Mix.of(self.settings, corpus.sources[trained]) if self.settings.data_weights else None
        if not self.settings.validation_data:
            return Data(Rows(corpus, trained), Rows(corpus, held_out), mix)
        other = self._corpus(self.settings.validation_data, max_length, validation=True)
        return Data(Rows(corpus, trained), Rows(other, np.arange(len(other))), mix)

    def _split(self, corpus: Corpus) -> tuple[Indexes, Indexes]:
        """Splits into training and validation rows.

        A conversation's examples share turns, so they stay together. So do KTO's answers to one prompt.
        """
        if self.settings.method == "kto" and self.settings.validation:
            groups, unit = corpus.prompt_groups(), "prompts"
        else:
            groups, unit = corpus.groups, "rows"
        distinct = np.unique(groups)
        _, held_out = hold_out(self.settings, len(distinct), unit)
        is_held_out = np.isin(groups, distinct[held_out])
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)

    def _corpus(self, sources: Sources, max_length: int, *, validation: bool) -> Corpus:
        folder = self.scratch / f"{'validation' if validation else 'training'}-{max_length}"
        folder.mkdir(parents=True)
        return prepare(
            sources,
            copy(self.tokenizer) if validation else self.tokenizer,  # only training data adapts the template
            self.settings,
            max_length,
            folder,
            self.progress,
            text_length=self.settings.max_length or TEXT_LENGTH,
            validation=validation,
            resumed=self.resumed.fingerprint if self.resumed else None,
        )


def require_same_data(corpus: Corpus, world: World) -> None:
    if len(set(world.gather(corpus.report["fingerprint"]))) > 1:
        raise Failure(
            "the machines do not have the same data",
            blame="input",
            hint="give each the same file and options",
        )


def share_of_longest(rows: Rows, settings: Settings) -> float:
    """Returns the fraction of rows that have the maximum length. It is near 1 for chunked raw text."""
    if settings.method not in SFT_METHODS:
        return 0.0
    return float((rows.lengths == rows.lengths.max()).mean())
