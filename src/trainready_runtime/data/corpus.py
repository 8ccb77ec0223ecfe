"""Reads and tokenizes the user's data once, into a `Corpus` on disk."""

from __future__ import annotations

import hashlib
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import DataReport, Sample
from trainready_runtime.core.settings import Settings, Sources, each_source
from trainready_runtime.data.columns import parse_mapping
from trainready_runtime.data.examples import Example, Row
from trainready_runtime.data.formatting import FormattedRow, RowFormatter
from trainready_runtime.data.image_rows import ImageFormatter, ImageOptions, TemplateChanged
from trainready_runtime.data.images import StoredImage
from trainready_runtime.data.lengths import tokenize_rows, truncate, whole_length
from trainready_runtime.data.processor import Processor
from trainready_runtime.data.raw_text import Splitter
from trainready_runtime.data.reading import ReadOptions
from trainready_runtime.data.records import input_error, quoted
from trainready_runtime.data.row_layouts import LayoutFinder
from trainready_runtime.data.samples import as_sample
from trainready_runtime.data.skipped_rows import LEFT_OUT, TOO_LONG
from trainready_runtime.data.sources import Rows, has_several_tables, read_sources
from trainready_runtime.data.store import RowStore
from trainready_runtime.data.tokens import Tokenizer

_MAX_NOTICES = 20  # about files and columns, of which a folder may have thousands
_LEGACY_NOTICE = (
    "the data was read by the rules of the release that began this run, so that the run can resume; "
    "a new run would read it differently, as `--dry-run` without `--resume` shows"
)
_ONE_LABEL_NOTICE = "every row is labelled as {}; KTO learns best from both kinds, so check the labels"


@dataclass(frozen=True, eq=False)
class Corpus:
    """The tokenized rows, and what was noticed while reading them."""

    lengths: NDArray[np.int64]  # tokens of each row, summed over its examples
    groups: NDArray[np.int64]  # rows with the same number are the examples of one conversation
    sources: NDArray[np.int64]  # each row's position in `--data`
    labels: NDArray[np.bool_]  # for KTO, whether each row is desirable; otherwise empty
    report: DataReport
    notices: list[str]
    end_tokens: tuple[int, ...]  # generation stops at any of these
    too_long: int  # source rows that were cut or left out because of `max_length`
    undesirable: int  # source rows that were left out because of their label
    longest_row: int  # the `max_length` that takes every row whole; raw text is split, and does not count
    processor: Processor | None  # only where there are images
    _store: RowStore
    _tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: int) -> Row:
        return self._store.read(index)[1]

    @property
    def image_counts(self) -> NDArray[np.int64]:
        """The images of each row, summed over its examples."""
        return self._store.image_counts

    @property
    def image_tokens(self) -> NDArray[np.int64]:
        """The part of each row's length that stands for images."""
        return self._store.image_tokens

    @property
    def largest_image(self) -> tuple[StoredImage, int] | None:
        """The image with the most tokens, and their count."""
        return self._store.largest_image

    def where(self, index: int) -> str:
        """Returns a row's place in its file, such as `data.jsonl, line 3`."""
        return self._store.read(index)[0]

    def prompt_groups(self) -> NDArray[np.int64]:
        """Returns a number for each row. Rows with the same text and images before their answer share one."""
        numbers: dict[bytes, int] = {}
        groups = np.empty(len(self), np.int64)
        for index in range(len(self)):
            example = self[index].examples[0]
            prompt = self._tokenizer.decode(example.tokens[: example.trained.argmax()].tolist())
            # White space at the prompt's end may have merged into the answer's first token.
            images = "".join(image.digest for image in example.images)
            digest = hashlib.sha256((prompt.rstrip() + images).encode()).digest()
            groups[index] = numbers.setdefault(digest, len(numbers))
        return groups

    def samples(self, count: int) -> list[Sample]:
        """Returns the first `count` rows as text, for display. A pair gives two samples."""
        samples = []
        for where, row in map(self._store.read, range(min(count, len(self)))):
            labels = ["chosen", "rejected"] if len(row.examples) == 2 else [""]
            if len(self.labels):
                labels = ["desirable" if row.fields["label"] else "undesirable"]
            for label, example in zip(labels, row.examples, strict=True):
                samples.append(as_sample(where, label, example, self._tokenizer))
        return samples


def prepare(
    sources: Sources,
    tokenizer: Tokenizer,
    settings: Settings,
    max_length: int,
    folder: Path,
    progress: Callable[[str], None],
    *,
    text_length: int | None = None,
    validation: bool = False,
    resumed: str | None = None,
    images: ImageOptions | None = None,
) -> Corpus:
    """Reads and tokenizes the sources. Rows are cut at `max_length`, and raw text is split at `text_length`.

    `resumed` is the fingerprint of the training data in the checkpoint. A resumed run cannot change
    `--columns`, so if current rules reject the data or read it differently, the first release's are tried.
    """
    parse_mapping(settings.columns)  # a mistake in the flag is named before anything is downloaded
    text_length = min(text_length or max_length, max_length)
    reader = _CorpusReader(
        each_source(sources), tokenizer, settings, max_length, text_length, validation, progress, images
    )
    if resumed is None or settings.method == "kto":  # the first release had no KTO, and read no labels
        return reader.read(folder, legacy=False)

    def matches_checkpoint(corpus: Corpus) -> bool:
        return validation or corpus.report["fingerprint"] == resumed

    corpus = None
    with suppress(Failure):
        corpus = reader.read(folder, legacy=False)
    if corpus is None or not matches_checkpoint(corpus):
        with suppress(Failure):
            legacy_corpus = reader.read(folder / "legacy", legacy=True)
            if matches_checkpoint(legacy_corpus) or corpus is None:
                return replace(legacy_corpus, notices=[_LEGACY_NOTICE, *legacy_corpus.notices])
    return reader.read(folder, legacy=False) if corpus is None else corpus  # raises the current rules' error


@dataclass(frozen=True)
class _CorpusReader:
    sources: tuple[str, ...]
    tokenizer: Tokenizer
    settings: Settings
    max_length: int
    text_length: int
    validation: bool
    progress: Callable[[str], None]
    images: ImageOptions | None

    def read(self, folder: Path, *, legacy: bool) -> Corpus:
        try:
            return self._read(folder, legacy=legacy)
        except TemplateChanged:
            return self._read(folder, legacy=legacy)

    def _read(self, folder: Path, *, legacy: bool) -> Corpus:
        tokenizer, settings = self.tokenizer, self.settings
        limit = _token_limit(tokenizer, settings, self.max_length)
        one_of_many = self.validation or len(self.sources) > 1 or has_several_tables(self.sources[0])
        layouts = LayoutFinder(settings, one_of_many, legacy)
        images = ImageFormatter(None if legacy else self.images, tokenizer, settings)

        notices: list[str] = []
        read_options = ReadOptions(layouts.count_columns, notices.append, settings.encoding, legacy)
        sources = read_sources(
            self.sources, settings, read_options, folder, self.progress, validation=self.validation
        )
        formatter = RowFormatter(tokenizer, layouts, images, limit)
        splitter = Splitter(tokenizer, self.text_length, legacy=legacy)
        groups, source_numbers, labels, longest = array("q"), array("q"), bytearray(), 0
        reported_at = time.monotonic()
        with RowStore(folder) as store:
            for source, formatted_row, examples in self._tokenized(sources, formatter, limit):
                if formatted_row.kind in ("text", "end of text"):
                    for piece in splitter.feed(examples[0], last=formatted_row.kind == "end of text"):
                        groups.append(len(store))
                        store.add(formatted_row.where, [piece], {})
                else:
                    rows, issue = truncate(formatted_row, examples, limit)
                    if issue:
                        formatter.issues.note(issue, formatted_row.where)
                    if rows or issue in TOO_LONG:
                        longest = max(longest, whole_length(formatted_row, examples, tokenizer, limit))
                    groups.extend([len(store)] * len(rows))
                    for row in rows:
                        store.add(formatted_row.where, row, formatted_row.fields)
                        if settings.method == "kto":
                            labels.append(formatted_row.fields["label"])
                source_numbers.extend([source] * (len(store) - len(source_numbers)))
                if time.monotonic() - reported_at >= 1:
                    reported_at = time.monotonic()
                    self.progress(f"tokenizing {self._name}: {len(store):,} examples")
        store.digest.update(labels)  # a run must not resume with other labels
        processor = images.processor if store.image_counts.any() else None
        if processor:  # the size may change an image's pixels, and not its tokens
            store.digest.update(str(processor.image_size).encode())

        notices = _capped(notices) + _capped(formatter.unused.notices())
        notices += formatter.issues.notices(limit, has_images=bool(images.processor))
        if not self.validation:
            notices += images.notices()
        if formatter.format:
            notices += formatter.format.notices()
        if not len(store):
            raise self._no_rows_error(formatter.rows, notices)
        if not self.validation:
            formatter.unused.require_mapped_columns()
            if len(set(labels)) == 1:
                notices.append(_ONE_LABEL_NOTICE.format("desirable" if labels[0] else "undesirable"))
        ends = formatter.format.ends if formatter.format else [tokenizer.eos_token]
        return Corpus(
            lengths=store.lengths,
            groups=np.frombuffer(groups, np.int64),
            sources=np.frombuffer(source_numbers, np.int64),
            labels=np.array(labels, np.bool_),
            report=_report(formatter, store, processor),
            notices=notices,
            end_tokens=tuple(tokenizer.convert_tokens_to_ids(list(ends))),
            too_long=formatter.issues.total(TOO_LONG),
            undesirable=formatter.issues.counts["undesirable"],
            longest_row=longest + self.max_length - limit,  # GRPO reserves tokens for the completion
            processor=processor,
            _store=store,
            _tokenizer=tokenizer,
        )

    def _tokenized(
        self, sources: list[Rows], formatter: RowFormatter, limit: int
    ) -> Iterator[tuple[int, FormattedRow, list[Example]]]:
        """Yields each row with its source's position and its examples."""
        for source, records in enumerate(sources):
            for row, examples in tokenize_rows(formatter.formatted_rows(records), self.tokenizer, limit):
                yield source, row, examples

    def _no_rows_error(self, rows_read: int, notices: list[str]) -> Failure:
        if rows_read:
            hint = ". ".join(notices)
        elif self.settings.split:
            hint = f"check that `--split {self.settings.split}` selects any"
        else:
            hint = "it is empty: check that it is the right file"
        purpose = "evaluate" if self.validation else "train"
        return input_error(f"{self._name} has no row to {purpose} on", hint)

    @property
    def _name(self) -> str:
        names = [Path(source).name for source in self.sources]
        return names[0] if len(names) == 1 else f"the data in {quoted(names)}"


def _capped(notices: list[str]) -> list[str]:
    """Removes duplicate notices, and shortens a long list."""
    notices = list(dict.fromkeys(notices))
    if len(notices) <= _MAX_NOTICES:
        return notices
    return [*notices[:_MAX_NOTICES], f"and {len(notices) - _MAX_NOTICES:,} more notices like these"]


def _token_limit(tokenizer: Tokenizer, settings: Settings, max_length: int) -> int:
    """Returns the most tokens that a stored example may have."""
    if tokenizer.eos_token is None:
        hint = "set `eos_token` in the model's `tokenizer_config.json`"
        raise input_error("the tokenizer has no end token, so the model could not learn to stop", hint)
    limit = max_length - (settings.max_new_tokens if settings.method == "grpo" else 0)
    if limit < 1:
        cause = f"answers of {settings.max_new_tokens} tokens leave no room for a prompt in {max_length}"
        raise input_error(cause, "lower `--max-new-tokens` or raise `--max-length`")
    return limit


def _report(formatter: RowFormatter, store: RowStore, processor: Processor | None) -> DataReport:
    report = DataReport(
        shape=" + ".join(formatter.shapes),
        template=formatter.template,
        rows=formatter.rows,
        examples=len(store),
        tokens=int(store.lengths.sum()),
        trained_tokens=store.trained_tokens,
        longest=store.longest,
        truncated=formatter.issues.counts["cut"],
        nothing_to_learn=formatter.issues.total(LEFT_OUT),
        bad_rows=formatter.issues.counts["bad"],
        fingerprint=store.digest.hexdigest()[:16],
    )
    if processor:
        report["images"] = int(store.image_counts.sum())
        report["image_tokens"] = int(store.image_tokens.sum())
        report["image_size"] = processor.image_size
    return report
