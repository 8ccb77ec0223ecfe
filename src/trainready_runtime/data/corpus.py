"""The user's data, read once and tokenised, as the trainer sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.data.chat import Marked
from trainready_runtime.data.columns import Layout, find_layout, parse_mapping
from trainready_runtime.data.drafts import Draft, Drafter
from trainready_runtime.data.examples import Example, Row
from trainready_runtime.data.records import refusal
from trainready_runtime.data.sources import read_source
from trainready_runtime.data.store import Store
from trainready_runtime.data.tally import Fate, Tally
from trainready_runtime.data.tokens import Splitter, Tokenizer, encode
from trainready_runtime.data.wrappers import unwrapped
from trainready_runtime.protocol import DataReport, Sample
from trainready_runtime.settings import Settings, Sources, each_source

_BATCH = 2**18  # characters; a tokenizer takes a hundred bytes and more for each


@dataclass(frozen=True, eq=False)
class Corpus:
    lengths: NDArray[np.int64]  # tokens of each row, summed over its examples
    report: DataReport
    notices: list[str]
    end_tokens: tuple[int, ...]  # generation stops at any of these
    too_long: int  # source rows that were cut or left out because of `max_length`
    longest_row: int  # the `max_length` that takes every row whole; raw text is split, and does not count
    _store: Store
    _tokenizer: Tokenizer

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, index: int) -> Row:
        return self._store.read(index)[1]

    def samples(self, count: int) -> list[Sample]:
        """The first `count` rows; a pair gives two samples."""
        samples = []
        for where, row in map(self._store.read, range(min(count, len(self)))):
            labels = ["chosen", "rejected"] if len(row.examples) == 2 else [""]
            for label, example in zip(labels, row.examples, strict=True):
                trained, pieces = int(example.trained.sum()), self._pieces(example)
                samples.append(
                    Sample(
                        where=where, label=label, tokens=len(example), trained_tokens=trained, pieces=pieces
                    )
                )
        return samples

    def _pieces(self, example: Example) -> list[tuple[str, bool]]:
        pieces, end, shown = [], 0, 0
        for trained, run in groupby(example.trained.tolist()):
            end += len(list(run))
            # Decoded from the start, since a piece on its own would lose its leading space.
            text = self._tokenizer.decode(example.tokens[:end].tolist(), clean_up_tokenization_spaces=False)
            pieces.append((text[shown:], trained))
            shown = len(text)
        return pieces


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
) -> Corpus:
    source = each_source(sources)[0]
    longest_row = 0
    parse_mapping(settings.columns)  # a mistake in the flag is named before anything is downloaded
    limit = _token_limit(tokenizer, settings, max_length)
    tally, splitter = Tally(), Splitter(tokenizer, min(text_length or max_length, max_length))
    drafter = Drafter(tokenizer, settings, tally)

    def recognise(names: Collection[str]) -> int:
        return len(find_layout(names, settings).required)

    records = chain.from_iterable(
        unwrapped(read_source(each, settings, folder, recognise, progress), recognise)
        for each in each_source(sources)
    )
    reported_at = time.monotonic()
    with Store(folder) as store:
        for draft, examples in _encoded(drafter.drafts(records), tokenizer, limit):
            if draft.kind in ("text", "end of text"):
                for piece in splitter.feed(examples[0], last=draft.kind == "end of text"):
                    store.add(draft.where, [piece], {})
            else:
                longest_row = max(longest_row, max(map(len, examples)) + max_length - limit)
                if fate := _fate(draft, examples, limit):
                    tally.note(fate, draft.where)
                if fate in (None, "cut"):
                    store.add(
                        draft.where,
                        [Example(e.tokens[:limit], e.trained[:limit]) for e in examples],
                        draft.fields,
                    )
            if time.monotonic() - reported_at >= 1:
                reported_at = time.monotonic()
                progress(f"tokenising {Path(source).name}: {len(store):,} examples")

    notices = tally.sentences(limit)
    if not (len(store) and drafter.layout):
        cause = f"{Path(source).name} has no row to train on"
        raise refusal(cause, ". ".join(notices) or "it is empty: check that it is the right file")
    ends = drafter.format.ends if drafter.format else [tokenizer.eos_token]
    end_tokens = tuple(tokenizer.convert_tokens_to_ids(list(ends)))
    report = _report(drafter.layout, drafter, store, tally)
    too_long = tally.counts["cut"] + tally.counts["answer cut off"] + tally.counts["long prompt"]
    notices = [*_doubts(drafter.layout), *notices]
    return Corpus(store.lengths, report, notices, end_tokens, too_long, longest_row, store, tokenizer)


def _token_limit(tokenizer: Tokenizer, settings: Settings, max_length: int) -> int:
    if tokenizer.eos_token is None:
        hint = "set `eos_token` in the model's `tokenizer_config.json`"
        raise refusal("the tokenizer has no end token, so the model could not learn to stop", hint)
    limit = max_length - (settings.max_new_tokens if settings.method == "grpo" else 0)
    if limit < 1:
        cause = f"answers of {settings.max_new_tokens} tokens leave no room for a prompt in {max_length}"
        raise refusal(cause, "lower `--max-new-tokens` or raise `--max-length`")
    return limit


def _enough(limit: int) -> int:
    """Characters that fill an example. The rest of a huge row is not tokenised."""
    return max(_BATCH, 32 * limit)


def _encoded(
    drafts: Iterable[Draft], tokenizer: Tokenizer, limit: int
) -> Iterator[tuple[Draft, list[Example]]]:
    enough = _enough(limit)
    for batch in _batches(drafts):
        examples = encode(
            tokenizer, [Marked(text[:enough], spans) for draft in batch for text, spans in draft.texts]
        )
        for draft in batch:
            yield draft, [next(examples) for _ in draft.texts]


def _batches(drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
    batch, size = [], 0
    for draft in drafts:
        batch.append(draft)
        size += sum(len(marked.text) for marked in draft.texts)
        if size >= _BATCH or len(batch) >= 512:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _fate(draft: Draft, examples: list[Example], limit: int) -> Fate | None:
    """None for a row that goes in whole."""
    huge = any(len(marked.text) > _enough(limit) for marked in draft.texts)
    if draft.kind == "prompt":
        return "long prompt" if huge or len(examples[0]) > limit else None
    if not all(marked.spans for marked in draft.texts):
        return "no answer"
    if len(examples) == 2 and np.array_equal(examples[0].tokens[:limit], examples[1].tokens[:limit]):
        return "same answers" if draft.texts[0] == draft.texts[1] else "answer cut off"
    if not all(example.trained[:limit].any() for example in examples):
        return "answer cut off"
    return "cut" if huge or any(example.trained[limit:].any() for example in examples) else None


def _doubts(layout: Layout) -> Iterator[str]:
    if layout.passed_over:
        used = ", ".join(f"`{column}` as the {role}" for role, column in layout.required.items())
        unused = ", ".join(f"`{column}`" for column in layout.passed_over)
        yield f"the rows were read with {used}, and without {unused}; `--columns` chooses otherwise"


def _report(layout: Layout, drafter: Drafter, store: Store, tally: Tally) -> DataReport:
    left_out: list[Fate] = ["answer cut off", "long prompt", "no answer", "same answers"]
    return DataReport(
        shape=layout.shape,
        template=drafter.template,
        rows=drafter.rows,
        examples=len(store),
        tokens=int(store.lengths.sum()),
        trained_tokens=store.trained_tokens,
        longest=store.longest,
        truncated=tally.counts["cut"],
        nothing_to_learn=sum(tally.counts[fate] for fate in left_out),
        bad_rows=tally.counts["bad"],
        fingerprint=store.digest.hexdigest()[:16],
    )
