"""Chooses a file's layout from a row: by the columns' names, and where those do not tell, by its values."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from trainready_runtime.core.settings import SFT_METHODS, Settings
from trainready_runtime.data.columns import (
    KNOWN_COLUMNS,
    Layout,
    caption_layout,
    find_layout,
    normalize_name,
    parse_mapping,
)
from trainready_runtime.data.image_columns import may_name_images
from trainready_runtime.data.messages import is_messages
from trainready_runtime.data.records import BadRow
from trainready_runtime.data.structures import is_python_messages

_IMAGE_COLUMNS_HINT = (
    "name them with `--columns prompt=NAME,completion=NAME` or `--columns messages=NAME`, "
    "or if the image alone is the prompt, with `--columns completion=NAME`"
)


@dataclass(frozen=True)
class LayoutFinder:
    settings: Settings
    one_of_many: bool = False  # entries of `--columns` that name columns which the file lacks are ignored
    legacy: bool = False

    def count_columns(self, columns: list[str]) -> int:
        """Counts the columns of a header that would be used. Raises `BadRow` if they are not enough."""
        mapping = parse_mapping(self.settings.columns)
        others = [column for column in columns if not may_name_images(column, mapping)]
        if len(others) < len(columns) and not self.legacy and self._as_captions(others):
            return 2
        return len(self._by_names(columns).required)

    def of_row(self, row: dict[str, Any], *, has_images: bool = False) -> Layout:
        """Returns the layout of a row without its image columns. Messages count under any name."""
        captions = self._as_captions(row) if has_images else None
        try:
            layout = self._by_names(row)
        except BadRow as bad:
            if found := self._conversation_in(row, list(row)) or captions:
                return found
            if has_images and self.settings.method in SFT_METHODS and not self.settings.columns:
                bad.hint = _IMAGE_COLUMNS_HINT
            raise
        if layout.shape != "text" or self.legacy:
            return layout
        texts = [column for column in row if normalize_name(column) == layout.required["text"]]
        conversation = self._conversation_in(row, texts) if self.settings.shape != "text" else None
        return conversation or captions or layout

    def _as_captions(self, columns: Collection[str]) -> Layout | None:
        return caption_layout(columns, self.settings, one_of_many=self.one_of_many)

    def _by_names(self, columns: Collection[str]) -> Layout:
        return find_layout(columns, self.settings, one_of_many=self.one_of_many)

    def _conversation_in(self, row: dict[str, Any], columns: list[str]) -> Layout | None:
        """Returns a `messages` layout if exactly one column holds messages, and it is among `columns`."""
        found = [column for column, value in row.items() if is_messages(value) or is_python_messages(value)]
        found = [column for column in found if normalize_name(column) not in KNOWN_COLUMNS["system"]]
        if len(found) != 1 or found[0] not in columns:
            return None
        try:
            layout = self._by_names(["messages" if column in found else column for column in row])
        except BadRow:
            return None
        if "messages" not in layout.required:
            return None
        name = normalize_name(found[0])
        optional = {role: tuple(n for n in names if n != name) for role, names in layout.optional.items()}
        return replace(layout, required=layout.required | {"messages": name}, optional=optional)
