"""Turns records into the text that is tokenized."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.settings import SFT_METHODS, Settings
from trainready_runtime.data import shapes
from trainready_runtime.data.cells import assign_roles, assign_roles_legacy
from trainready_runtime.data.chat import ChatFormat
from trainready_runtime.data.columns import KNOWN_COLUMNS, Layout, normalize_name
from trainready_runtime.data.content import as_text
from trainready_runtime.data.files import split_at_spaces
from trainready_runtime.data.messages import Chat, is_messages
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow, Document, Record, check_limits, input_error
from trainready_runtime.data.skipped_rows import IssueCounts
from trainready_runtime.data.structures import is_json_answer, is_python_messages
from trainready_runtime.data.templates import ensure_template
from trainready_runtime.data.tokens import MarkedText, Tokenizer
from trainready_runtime.data.tool_text import with_tool_text_read
from trainready_runtime.data.unused import UnusedColumns


class FormattedRow(NamedTuple):
    """One row's texts: a conversation's examples, a chosen and a rejected one, a prompt, or raw text."""

    where: str
    kind: Literal["answers", "pair", "prompt", "text", "end of text"]
    texts: list[MarkedText]
    fields: dict[str, Any]


class RowFormatter:
    """Formats records. In each file, the first row that is understood decides the layout for the rest."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Settings,
        find_layout: Callable[[Collection[str]], Layout],
        limit: int,
        *,
        legacy: bool,
    ) -> None:
        self._tokenizer, self._settings, self._find_layout = tokenizer, settings, find_layout
        self._limit, self._legacy = limit, legacy
        self._part: Part | None = None
        self._layout: Layout | None = None
        self._has_template = False
        self.rows = 0
        self.issues = IssueCounts()
        self.unused = UnusedColumns(settings)
        self.shapes: dict[str, None] = {}  # in the order in which they were met
        self.format: ChatFormat | None = None
        self.template = "none"

    def formatted_rows(self, records: Iterable[tuple[Part, Record]]) -> Iterator[FormattedRow]:
        for part, (where, content) in records:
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
        yield from self._raw_text(where, pieces)

    def _raw_text(self, where: str, pieces: Iterable[tuple[str, bool]]) -> Iterator[FormattedRow]:
        for number, (text, last) in enumerate(pieces):
            if last and not number and not text.strip():
                self.issues.note("no answer", where)
            else:
                yield FormattedRow(where, "end of text" if last else "text", [MarkedText(text, [])], {})

    def _row(self, part: Part, where: str, row: dict[str, Any]) -> Iterator[FormattedRow]:
        check_limits(row)
        self.unused.see(row)
        layout = self._layout or self._adopt_layout(self._layout_of(where, row))
        try:
            roles = assign_roles_legacy(layout, row) if self._legacy else assign_roles(layout, row)
        except Failure as failure:  # a fault of the whole file: `--skip-bad-rows` must not hide it
            raise input_error(f"{where}: {failure.cause}", failure.hint or "") from failure
        self.unused.check(part.name, where, layout, row, roles)
        cells = roles.cells
        if roles.is_undesirable:
            self.issues.note("undesirable", where)
            return
        if layout.shape == "text":
            yield from self._text(where, as_text(cells["text"]))
            return
        assert self.format
        if layout.shape == "prompts":
            chat, fields = shapes.prompt(cells, row)
            [chat] = self._with_tools(chat)
            yield FormattedRow(where, "prompt", [self.format.prompt(chat)], fields)
        elif layout.shape == "pairs":
            chat, rejected = self._with_tools(*shapes.pair(cells))
            yield FormattedRow(where, "pair", self.format.pair(chat, rejected), {})
        elif layout.needs_label:
            [chat] = self._with_tools(shapes.conversation(cells))
            yield FormattedRow(where, "answers", [self.format.last_answer(chat)], {"label": cells["label"]})
        else:
            [chat] = self._with_tools(shapes.conversation(cells))
            if not self._legacy:
                shapes.require_closed_reasoning(chat)
            examples = self.format.pieces(chat, self._limit)
            if shapes.has_inner_end(examples, self.format.ends):
                self.issues.note("inner end", where)
            yield FormattedRow(where, "answers", examples, {})
        if roles.is_lettered:
            self.issues.note("lettered", where)
        if self.format.spells_out_tools(chat):
            self.issues.note("tools as text", where)
        if layout.shape != "prompts" and is_json_answer(cells.get("completion", cells.get("chosen"))):
            self.issues.note("answer as json", where)

    def _with_tools(self, *chats: Chat) -> list[Chat]:
        return list(chats) if self._legacy else with_tool_text_read(*chats)

    def _text(self, where: str, text: str) -> Iterator[FormattedRow]:
        if self.format and (formatted := self.format.formatted(text)):
            if not self._has_template:
                self.template = "the model's"
            yield FormattedRow(where, "answers", [formatted], {})
        else:
            yield from self._raw_text(where, split_at_spaces([text]))

    def _layout_of(self, where: str, row: dict[str, Any]) -> Layout:
        """Chooses the layout by the columns' names. A list of messages is a conversation under any name."""
        try:
            layout = self._find_layout(row)
        except BadRow:
            if conversation := self._conversation_in(row, list(row)):
                return conversation
            self.unused.refuse_media(where, row)
            raise
        if layout.shape == "text" and not self._legacy and self._settings.shape != "text":
            texts = [column for column in row if normalize_name(column) == layout.required["text"]]
            return self._conversation_in(row, texts) or layout
        return layout

    def _conversation_in(self, row: dict[str, Any], columns: list[str]) -> Layout | None:
        """Returns a `messages` layout if exactly one column holds messages, and it is among `columns`."""
        found = [column for column, value in row.items() if is_messages(value) or is_python_messages(value)]
        found = [column for column in found if normalize_name(column) not in KNOWN_COLUMNS["system"]]
        if len(found) != 1 or found[0] not in columns:
            return None
        try:
            layout = self._find_layout(["messages" if column in found else column for column in row])
        except BadRow:
            return None
        if "messages" not in layout.required:
            return None
        name = normalize_name(found[0])
        optional = {role: tuple(n for n in names if n != name) for role, names in layout.optional.items()}
        return replace(layout, required=layout.required | {"messages": name}, optional=optional)

    def _adopt_layout(self, layout: Layout) -> Layout:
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
        return layout
