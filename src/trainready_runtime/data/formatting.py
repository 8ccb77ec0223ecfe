"""Turns records into the text that is tokenized."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import SFT_METHODS, Settings
from trainready_runtime.data import shapes
from trainready_runtime.data.cells import assign_roles, assign_roles_legacy
from trainready_runtime.data.chat import ChatFormat
from trainready_runtime.data.columns import Layout
from trainready_runtime.data.content import as_text
from trainready_runtime.data.files import split_at_spaces
from trainready_runtime.data.formatted import formatted_images_error
from trainready_runtime.data.image_columns import RowImages
from trainready_runtime.data.image_places import MARKER, count_error
from trainready_runtime.data.image_rows import ImageFormatter, require_text_answers
from trainready_runtime.data.messages import Chat
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow, Document, Record, check_limits, input_error
from trainready_runtime.data.row_layouts import LayoutFinder
from trainready_runtime.data.skipped_rows import IssueCounts
from trainready_runtime.data.structures import is_json_answer
from trainready_runtime.data.templates import ensure_template
from trainready_runtime.data.tokens import MarkedText, Tokenizer
from trainready_runtime.data.tool_text import with_tool_text_read
from trainready_runtime.data.unused import UnusedColumns

RowKind = Literal["answers", "pair", "prompt", "text", "end of text"]


class FormattedRow(NamedTuple):
    """One row's texts: a conversation's examples, a chosen and a rejected one, a prompt, or raw text."""

    where: str
    kind: RowKind
    texts: list[MarkedText]
    fields: dict[str, Any]


class RowFormatter:
    """Formats records. In each file, the first row that is understood decides the layout for the rest."""

    def __init__(
        self, tokenizer: Tokenizer, layouts: LayoutFinder, images: ImageFormatter, limit: int
    ) -> None:
        self._tokenizer, self._layouts, self._images, self._limit = tokenizer, layouts, images, limit
        self._settings: Settings = layouts.settings
        self._legacy = layouts.legacy
        self._part: Part | None = None
        self._layout: Layout | None = None
        self._has_template = False
        self.rows = 0
        self.issues = IssueCounts()
        self.unused = UnusedColumns(self._settings, takes_images=images.is_supported)
        self.shapes: dict[str, None] = {}  # in the order in which they were met
        self.format: ChatFormat | None = None
        self.template = "none"

    def formatted_rows(self, records: Iterable[tuple[Part, Record]]) -> Iterator[FormattedRow]:
        for part, (where, content) in self._images.checked_ahead(records):
            if part is not self._part:
                self._part, self._layout = part, None
            self.rows += 1
            try:
                if isinstance(content, BadRow):
                    raise content
                if isinstance(content, Document):
                    yield from self._document(where, content)
                else:
                    yield from self._row(part, where, content)
            except BadRow as bad:
                if not self._settings.skip_bad_rows:
                    skip = ", or leave such rows out with `--skip-bad-rows`" if self._layout else ""
                    raise input_error(f"{where}: {bad.problem}", bad.hint + skip) from bad
                self.issues.note("bad", f"{where}: {bad.problem}")

    def _document(self, where: str, document: Document) -> Iterator[FormattedRow]:
        if self._settings.method not in SFT_METHODS or self._settings.shape not in (None, "text"):
            raise input_error(
                f"{where} is raw text, with no prompts", "give a file with columns, such as JSONL or CSV"
            )
        self.shapes["text"] = None
        # Editors differ in the blank lines that they leave at the end.
        pieces = ((text.rstrip() if last else text, last) for text, last in split_at_spaces(document.blocks))
        for piece in self._raw_text(where, pieces):
            try:
                self._images.require_no_media_token(piece.texts[0].text)
            except BadRow as bad:  # too late to skip the file, whose earlier pieces are stored
                raise input_error(f"{where}: {bad.problem}", "reword the text") from bad
            yield piece

    def _raw_text(self, where: str, pieces: Iterable[tuple[str, bool]]) -> Iterator[FormattedRow]:
        for number, (text, last) in enumerate(pieces):
            if last and not number and not text.strip():
                self.issues.note("no answer", where)
            else:
                yield FormattedRow(where, "end of text" if last else "text", [MarkedText(text, [])], {})

    def _row(self, part: Part, where: str, row: dict[str, Any]) -> Iterator[FormattedRow]:
        check_limits(row)
        self.unused.see(row)
        found = RowImages([], [], row) if self._legacy else self._images.find(row, part)
        layout = self._layout_for(part, where, found)
        try:
            roles = assign_roles_legacy(layout, row) if self._legacy else assign_roles(layout, found.rest)
        except Failure as failure:  # a fault of the whole file: `--skip-bad-rows` must not hide it
            raise _located(where, failure) from failure
        self.unused.check(part, where, layout, found, roles)
        cells = roles.cells
        if roles.is_undesirable:
            self.issues.note("undesirable", where)
            return
        if layout.shape == "text":
            yield from self._text(where, as_text(cells["text"]))
            return
        assert self.format
        if found.listed and shapes.lacks_prompt(cells):
            cells["prompt"] = MARKER * len(found.listed)  # the images are the whole prompt
        if layout.shape == "captions" and self.format.formatted(as_text(cells["completion"])):
            raise formatted_images_error()

        chats, fields = shapes.conversations(layout, cells, found.rest if found.listed else row)
        chat, *rejected = self._completed(chats, found, part, where)
        kind, texts = self._rendered(where, layout, chat, rejected)
        yield FormattedRow(where, kind, self._images.expand(texts, chat), fields)
        if roles.is_lettered:
            self.issues.note("lettered", where)
        if self.format.spells_out_tools(chat):
            self.issues.note("tools as text", where)
        if layout.shape != "prompts" and is_json_answer(cells.get("completion", cells.get("chosen"))):
            self.issues.note("answer as json", where)

    def _rendered(
        self, where: str, layout: Layout, chat: Chat, rejected: list[Chat]
    ) -> tuple[RowKind, list[MarkedText]]:
        assert self.format
        if layout.shape == "prompts":
            return "prompt", [self.format.prompt(chat)]
        if layout.shape == "pairs":
            return "pair", self.format.pair(chat, *rejected)
        if layout.needs_label:
            return "answers", [self.format.last_answer(chat)]
        if not self._legacy:
            shapes.require_closed_reasoning(chat)
        texts = self.format.pieces(chat, self._limit)
        if shapes.has_inner_end(texts, self.format.ends):
            self.issues.note("inner end", where)
        return "answers", texts

    def _completed(self, chats: list[Chat], found: RowImages, part: Part, where: str) -> list[Chat]:
        """Reads the tools that a row's conversations spell out, and attaches its images."""
        for chat in chats:
            require_text_answers(chat)
        if self._legacy:
            if any(chat.has_images for chat in chats):
                raise BadRow("a message has an image, and this run began on text alone")
            return chats
        try:
            chats = [self._images.attach(chat, found, part) for chat in with_tool_text_read(*chats)]
        except Failure as failure:
            raise _located(where, failure) from failure
        markers = sum(turn["content"].count(MARKER) for turn in chats[0].messages if turn["role"] == "user")
        if markers and not chats[0].has_images and (found.has_empty_column or self._images.processor):
            raise count_error(markers, 0)
        for chat in chats:
            self._images.require_no_media_token([chat.messages, chat.tools])
        if markers:
            self.issues.note("marker as text", where)
        return chats

    def _text(self, where: str, text: str) -> Iterator[FormattedRow]:
        self._images.require_no_media_token(text)
        if self.format and (formatted := self.format.formatted(text)):
            if not self._has_template:
                self.template = "the model's"
            yield FormattedRow(where, "answers", [formatted], {})
        else:
            yield from self._raw_text(where, split_at_spaces([text]))

    def _layout_for(self, part: Part, where: str, found: RowImages) -> Layout:
        """Returns the file's layout. Text is no longer raw once it has an image beside it."""
        layout = self._layout
        if layout is None or (found.listed and layout.shape == "text"):
            try:
                layout = self._layouts.of_row(found.rest, has_images=bool(found.listed))
            except BadRow:
                self.unused.refuse_media(part, where, found.rest, found.columns)
                raise
            if found.listed and layout.shape == "text":
                hint = "name the question and the answer with `--columns prompt=NAME,completion=NAME`"
                raise input_error(f"{where}: the row has an image, but only raw text beside it", hint)
            self._adopt_layout(layout)
        if layout.shape == "captions" and not found.listed:
            raise BadRow(f"the row has no image for its `{layout.required['completion']}`")
        return layout

    def _adopt_layout(self, layout: Layout) -> None:
        """Uses this layout for the rest of the file, and sets up the chat template if it needs one."""
        if not self._has_template and (layout.shape != "text" or self._settings.chat_template):
            self._has_template = True
            self.template = ensure_template(self._tokenizer, self._settings.chat_template)
            self.format = self.format or ChatFormat(self._tokenizer, self._settings.template_option)
        elif not self.format and self._tokenizer.chat_template:
            with suppress(Failure):  # raw text needs it only to recognize text that is already formatted
                self.format = ChatFormat(self._tokenizer, self._settings.template_option)
        self.shapes[layout.shape] = None
        self._layout = layout


def _located(where: str, failure: Failure) -> Failure:
    return Failure(f"{where}: {failure.cause}", blame=failure.blame, hint=failure.hint or "")
