"""The rows that a run trains and validates on."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import SFT_METHODS, Settings, Sources
from trainready_runtime.data.corpus import Corpus, prepare
from trainready_runtime.data.examples import Row
from trainready_runtime.data.image_rows import ImageOptions
from trainready_runtime.data.processor import Processor, saved_image_size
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

    @classmethod
    def all_of(cls, corpus: Corpus) -> Rows:
        return cls(corpus, np.arange(len(corpus)))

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

    @property
    def processor(self) -> Processor | None:
        """The model's processor at the size in force, or None if no row has an image."""
        return self.training.corpus.processor or self.validation.corpus.processor


@dataclass(frozen=True)
class Reader:
    """Reads and tokenizes the run's data, and again for a lower `max_length` or `image_size`."""

    settings: Settings
    tokenizer: Any
    scratch: Path
    progress: Callable[[str], None]
    resumed: Checkpoint | None
    model_folder: Path | None = None  # for its processor

    def read(self, max_length: int, image_size: int | None = None) -> Data:
        """Without `image_size`, it takes the user's, an earlier stage's or else the model's default."""
        image_size = (
            image_size or self._resumed_image_size or self.settings.image_size or self._earlier_image_size
        )
        corpus = self._corpus(self.settings.data, max_length, image_size, validation=False)
        _require_suitable_images(self.settings, corpus)
        trained, held_out = self._split(corpus)
        mix = Mix.of(self.settings, corpus.sources[trained]) if self.settings.data_weights else None
        if not self.settings.validation_data:
            return Data(Rows(corpus, trained), Rows(corpus, held_out), mix)
        other = self._corpus(self.settings.validation_data, max_length, image_size, validation=True)
        _refuse_grpo_images(self.settings, other)
        return Data(Rows(corpus, trained), Rows.all_of(other), mix)

    @property
    def _resumed_image_size(self) -> int | None:
        return saved_image_size(self.resumed.folder(Path(self.settings.output))) if self.resumed else None

    @property
    def _earlier_image_size(self) -> int | None:
        """The size at which the adapter or the model that this run starts from was trained."""
        folders = [self.settings.from_adapter, self.model_folder]
        return next(filter(None, (saved_image_size(Path(folder)) for folder in folders if folder)), None)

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

    def _corpus(
        self, sources: Sources, max_length: int, image_size: int | None, *, validation: bool
    ) -> Corpus:
        self.scratch.mkdir(parents=True, exist_ok=True)
        folder = Path(mkdtemp(prefix="validation-" if validation else "training-", dir=self.scratch))
        images = None
        if self.model_folder:
            images = ImageOptions(self.model_folder, self.scratch / "images", image_size)
        # The first release read no images, so its rules cannot apply to a run that has them.
        may_be_legacy = self.resumed if not self._resumed_image_size else None
        return prepare(
            sources,
            copy(self.tokenizer) if validation else self.tokenizer,  # only training data adapts the template
            self.settings,
            max_length,
            folder,
            self.progress,
            text_length=self.settings.max_length or TEXT_LENGTH,
            validation=validation,
            resumed=may_be_legacy.fingerprint if may_be_legacy else None,
            images=images,
        )


def _require_suitable_images(settings: Settings, corpus: Corpus) -> None:
    _refuse_grpo_images(settings, corpus)
    if settings.train_vision and not corpus.processor:
        hint = "leave it out, or name the images' column with `--columns image=NAME`"
        raise Failure("`--train-vision` needs images, and the data has none", blame="input", hint=hint)


def _refuse_grpo_images(settings: Settings, corpus: Corpus) -> None:
    if settings.method == "grpo" and corpus.processor:
        where = corpus.where(int(corpus.image_counts.argmax()))
        hint = "lora, qlora, full, dpo, kto and orpo can"
        raise Failure(f"{where}: `--method grpo` cannot train on images", blame="input", hint=hint)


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
