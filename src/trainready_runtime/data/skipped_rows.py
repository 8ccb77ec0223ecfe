"""Counts the rows that were truncated, skipped or changed, and writes the warnings about them."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Literal

RowIssue = Literal[
    "cut", "answer cut off", "long prompt", "no answer", "same answers", "undesirable", "bad",
    "tools as text", "answer as json", "lettered", "inner end", "marker as text",
]  # fmt: skip
TOO_LONG: tuple[RowIssue, ...] = ("cut", "answer cut off", "long prompt")
LEFT_OUT: tuple[RowIssue, ...] = ("answer cut off", "long prompt", "no answer", "same answers", "undesirable")

_MAX_PLACES = 3
_NOTICES: dict[RowIssue, str] = {
    "cut": "{rows} truncated at {limit} tokens ({places}); {raise_limit}",
    "answer cut off": "{rows} left out, with no answer in the first {limit} tokens ({places}); {raise_limit}",
    "long prompt": "{rows} left out, with a prompt of more than {limit} tokens ({places}); "
    "raise `--max-length` or lower `--max-new-tokens`",
    "no answer": "{rows} left out, with no answer ({places}); "
    "check the data, or choose another column with `--columns`",
    "same answers": "{rows} left out, with the same answer chosen and rejected ({places})",
    "undesirable": "{rows} left out, with a label that marks the answer as undesirable ({places}); "
    "`--method kto` learns from them too, and `--columns ignore=NAME` leaves the label's column out",
    "answer as json": "{rows} trained to answer in JSON, as the answer is an object or a list ({places})",
    "lettered": "{rows} given the choice's letter as the answer, for a number that was read as a position: "
    "0 is A ({places})",
    "inner end": "{rows} trained with an end token inside an answer, where the model learns to stop "
    "({places}); remove it from the text",
    "marker as text": "{rows} trained with `<image>` as plain text, where there is no image ({places}); "
    "if images were meant, name their column with `--columns image=NAME`",
    "bad": "{rows} skipped as unreadable ({places}); without `--skip-bad-rows` the first one stops the run",
    "tools as text": "{rows} given tools and calls as text in <tools> and <tool_call> tags, because the chat "
    "template would drop them ({places}); `--chat-template` gives one that knows tools",
}


class IssueCounts:
    """Counts the rows with each issue, and remembers where the first few are."""

    def __init__(self) -> None:
        self.counts: Counter[RowIssue] = Counter()
        self._places: defaultdict[RowIssue, list[str]] = defaultdict(list)

    def note(self, issue: RowIssue, where: str) -> None:
        self.counts[issue] += 1
        if self.counts[issue] <= _MAX_PLACES:
            self._places[issue].append(where)

    def total(self, issues: tuple[RowIssue, ...]) -> int:
        return sum(self.counts[issue] for issue in issues)

    def notices(self, limit: int, *, has_images: bool) -> list[str]:
        raise_limit = "`--max-length` raises the limit"
        if has_images:
            raise_limit += ", and a lower `--image-size` shortens the images"
        notices = []
        for issue, template in _NOTICES.items():
            count = self.counts[issue]
            if not count:
                continue
            rows = "1 row was" if count == 1 else f"{count:,} rows were"
            places = "; ".join(self._places[issue])
            if count > _MAX_PLACES:
                places += "; ..."
            notices.append(
                template.format(rows=rows, limit=f"{limit:,}", places=places, raise_limit=raise_limit)
            )
        return notices
