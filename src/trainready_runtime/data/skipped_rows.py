"""Counting the rows that did not go in as they were, and saying so."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Literal

Fate = Literal[
    "cut", "answer cut off", "long prompt", "no answer", "same answers", "undesirable", "bad",
    "tools as text", "answer as json", "lettered", "inner end",
]  # fmt: skip
TOO_LONG: tuple[Fate, ...] = ("cut", "answer cut off", "long prompt")
LEFT_OUT: tuple[Fate, ...] = ("answer cut off", "long prompt", "no answer", "same answers", "undesirable")

_SHOWN = 3
_SENTENCES: dict[Fate, str] = {
    "cut": "{rows} cut at {limit} tokens ({places}); `--max-length` raises the limit",
    "answer cut off": "{rows} left out, with nothing to learn in the first {limit} tokens ({places}); "
    "`--max-length` raises the limit",
    "long prompt": "{rows} left out, with a prompt of more than {limit} tokens ({places}); "
    "raise `--max-length` or lower `--max-new-tokens`",
    "no answer": "{rows} left out, with nothing to learn ({places}); `--columns` names another column",
    "same answers": "{rows} left out, with the same answer chosen and rejected ({places})",
    "undesirable": "{rows} left out, with a label that marks the answer as undesirable ({places}); "
    "`--columns ignore=NAME` leaves the label's column out",
    "answer as json": "{rows} trained to answer in JSON, as the answer is an object or a list ({places})",
    "lettered": "{rows} given the choice's letter as the answer, for a number that was read as a position: "
    "0 is A ({places})",
    "inner end": "{rows} trained with an end token inside an answer, where the model learns to stop "
    "({places}); remove it from the text",
    "bad": "{rows} skipped as unreadable ({places}); without `--skip-bad-rows` the first one stops the run",
    "tools as text": "{rows} given tools and calls as text in <tools> and <tool_call> tags, because the chat "
    "template would drop them ({places}); `--chat-template` gives one that knows tools",
}


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[Fate] = Counter()
        self._places: defaultdict[Fate, list[str]] = defaultdict(list)

    def note(self, fate: Fate, where: str) -> None:
        self.counts[fate] += 1
        if self.counts[fate] <= _SHOWN:
            self._places[fate].append(where)

    def total(self, fates: tuple[Fate, ...]) -> int:
        return sum(self.counts[fate] for fate in fates)

    def sentences(self, limit: int) -> list[str]:
        return [
            sentence.format(
                rows="1 row was" if count == 1 else f"{count:,} rows were",
                limit=f"{limit:,}",
                places="; ".join(self._places[fate] + ["..."] * (count > _SHOWN)),
            )
            for fate, sentence in _SENTENCES.items()
            if (count := self.counts[fate])
        ]
