"""Lists and searches the saved conversations. A file is read again only when it has changed."""

from __future__ import annotations

import os
import threading
import time
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from trainready.core.errors import TrainreadyError
from trainready.studio.allowed_folders import Missing
from trainready.studio.chat.conversations import Chat, Conversations, Turn
from trainready.studio.chat.versions import in_all_versions

TITLE_LENGTH = 80
EXCERPT_BEFORE, EXCERPT_AFTER = 20, 80  # characters around a match


class Passage(Struct, frozen=True):
    """The searchable text of one turn, in all its versions."""

    text: str
    folded: str


class Summary(Struct, frozen=True):
    id: str
    title: str
    updated: str
    model: str = ""
    passages: tuple[Passage, ...] = ()
    attachments: frozenset[str] | None = None  # None if the conversation cannot be read


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def title_of(chat: Chat) -> str:
    return " ".join(next(filter(str.strip, _texts(chat.turns[:1])), "").split())[:TITLE_LENGTH] or "Untitled"


def _texts(turns: list[Turn]) -> Iterator[str]:
    for turn in turns:
        yield turn.question
        yield from (attachment.name for attachment in turn.attachments)
        yield from (step.text for steps in turn.answers.values() for step in steps)


def summary_of(chat: Chat) -> Summary:
    groups = [list(in_all_versions(turn)) for turn in chat.turns]
    texts = ["\n".join(_texts(group)) for group in groups]
    files = frozenset(each.file for group in groups for turn in group for each in turn.attachments)
    passages = tuple(Passage(text, fold(text)) for text in texts)
    return Summary(chat.id, title_of(chat), chat.updated, chat.setup.model, passages, files)


def _has_all(summary: Summary, words: list[str]) -> bool:
    return all(any(word in passage.folded for passage in summary.passages) for word in words)


def _best_match(summary: Summary, words: list[str]) -> dict[str, Any]:
    """Returns the turn that has most of the words, and the text before, at and after the first of them."""
    counts = [sum(word in passage.folded for word in words) for passage in summary.passages]
    turn = counts.index(max(counts))
    text, folded = summary.passages[turn].text, summary.passages[turn].folded
    word = next(word for word in words if word in folded)
    # Folding changes lengths, as from ß to ss, so the match's place in the original has to be found.
    start, end = (
        bisect_left(range(len(text)), offset, key=lambda length: len(fold(text[:length])))
        for offset in (folded.index(word), folded.index(word) + len(word))
    )
    before = "…" + text[start - EXCERPT_BEFORE : start] if start > EXCERPT_BEFORE else text[:start]
    return {"turn": turn, "excerpt": [before, text[start:end], text[end : end + EXCERPT_AFTER]]}


class ChatIndex:
    def __init__(self, saved: Conversations) -> None:
        self.saved = saved
        self._lock = threading.Lock()
        self._known: dict[tuple[str, int, int, int], Summary] = {}  # by name, time, size and inode

    def summaries(self) -> list[Summary]:
        """Returns all conversations, the latest first."""
        with self._lock:
            present = {}
            for file in self.saved.folder.glob("*.json"):
                with suppress(Missing, FileNotFoundError):  # not a conversation, or deleted just now
                    status = file.stat()
                    key = file.stem, status.st_mtime_ns, status.st_size, status.st_ino
                    present[key] = self._known.get(key) or self._summary(file.stem, status)
            self._known = present
        # `updated` has whole seconds, so the file's time breaks ties.
        return [present[key] for key in sorted(present, key=lambda key: (present[key].updated, key[1]))][::-1]

    def _summary(self, name: str, status: os.stat_result) -> Summary:
        try:
            return summary_of(self.saved.read(name))
        except Missing:
            raise
        except TrainreadyError:  # opening it shows the cause
            updated = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(status.st_mtime))
            return Summary(name, "Unreadable conversation", updated)

    def search(self, query: str, limit: int) -> dict[str, Any]:
        """Returns the latest `limit` conversations with all the query's words, and their total."""
        words = fold(query).split()
        found = [summary for summary in self.summaries() if _has_all(summary, words)]
        chats = [
            {"id": each.id, "title": each.title, "updated": each.updated}
            | (_best_match(each, words) if words else {})
            for each in found[:limit]
        ]
        return {"chats": chats, "total": len(found)}
