"""Reports the columns that have no role. One that looks like part of the task stops the run."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from functools import lru_cache
from typing import Any, Literal

from trainready_runtime.core.settings import Settings
from trainready_runtime.data.cells import RowRoles, is_empty, is_reasoning_mode, parse_label
from trainready_runtime.data.columns import (
    KNOWN_COLUMNS,
    ONE_MESSAGE_PER_ROW,
    Layout,
    normalize_name,
    parse_mapping,
)
from trainready_runtime.data.image_columns import (
    AUDIO_OR_VIDEO_FILE,
    IMAGE_FILE,
    RowImages,
    is_embedded_image,
)
from trainready_runtime.data.image_paths import is_local_file
from trainready_runtime.data.messages import is_messages
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import SPEAKERS, input_error, is_blank, quoted
from trainready_runtime.data.structures import ONE_CHOICE, is_python_messages, is_within, texts_in

Side = Literal["prompt", "reasoning", "answer"]


def _any_of(*roles: str, also: str) -> re.Pattern[str]:
    """Returns a pattern for the roles' usual column names, and for the regex `also`."""
    names = "|".join(name for role in roles for name in KNOWN_COLUMNS[role])
    return re.compile(rf"({names}|{also})(s|_text)?")


_SIDE_PATTERNS: dict[Side, re.Pattern[str]] = {
    "prompt": _any_of(
        "messages", "prompt", "text", "input", "system", "history", "tools",
        also=r"(\w+_)?(choices|options|context|passage)|endings|candidates|paragraph|article"
        rf"|background|evidence|premise|hypothesis|(\w+_)?schema|(create_)?table|{ONE_CHOICE.pattern}",
    ),
    "reasoning": _any_of(
        "reasoning",
        also=r"(\w+_)?(reasoning|thinking|cot)|(reasoning|thinking)_(trace|trajectory|trajectories|step|process|chain)"
        r"|think|thought|chain_of_thought|rationale|explanation",
    ),
    "answer": _any_of(
        "completion", "label",
        also=r"(final|correct|gold|expected)_(answer|output|label)|reply|summary|translation",
    ),
}  # fmt: skip
# Beside raw text, these are the classes of a classification task. A corpus may also be tagged by topic.
_CLASS = re.compile(r"sentiment|intent|emotion|class|\w+_label|label_name")
_TOPIC = re.compile(r"category|topic")
_ROW_NUMBER = re.compile(r"id|idx|index|column_1|unnamed:_0")
_ROW_MASKS = ("weight", "loss_weight", "sample_weight", "loss", "train")
_SUPERVISED_CHATS = ("messages", "alpaca", "completion", "captions")
_MEDIA_COLUMN = re.compile(
    r"(\w+_)?(?P<kind>image|img|picture|photo|screenshot|audio|video)s?"
    r"(_?(\d+|path|url|file|file_name|bytes|base64)s?)?"
)
_FILE_COLUMN = re.compile(r"(file_?)?(name|path)s?|files?")


class UnusedColumns:
    def __init__(self, settings: Settings, *, takes_images: bool = False) -> None:
        self._settings, self._takes_images = settings, takes_images
        mapping = parse_mapping(settings.columns)
        self._ignored = mapping.get("ignore", ())
        self._unseen = {name for names in mapping.values() for name in names}
        self._by_part: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._fields: dict[str, None] = {}

    def see(self, row: dict[str, Any]) -> None:
        """Notes which of the columns named by `--columns` this row has."""
        if self._unseen:
            self._unseen.difference_update(map(normalize_name, row))

    def require_mapped_columns(self) -> None:
        """Raises if no row had a column that `--columns` names. Call it after the last row."""
        if self._unseen:
            raise input_error(f"no row has the column {quoted(sorted(self._unseen))}", "correct `--columns`")

    def refuse_media(self, part: Part, where: str, values: dict[str, Any], image_columns: list[str]) -> None:
        """Raises if a column has audio or video, or an image that the model could be shown and would not."""
        values = {name: value for name, value in values.items() if normalize_name(name) not in self._ignored}
        kinds = {name: _media_kind(name, value) for name, value in values.items()}
        if refused := [name for name, kind in kinds.items() if kind == "audio or video"]:
            cause = f"{where}: audio and video cannot be trained on, and the row has {quoted(refused)}"
            raise input_error(
                cause, f"to train on the rest, add {columns_flag(self._settings, 'ignore', refused)}"
            )
        if not self._takes_images:
            return
        images = [name for name, kind in kinds.items() if kind == "image"]
        if not images and not image_columns:  # a row with no image probably means the file that it names
            images = [name for name, value in values.items() if _names_image_file(value, part)]
        if images:
            use = columns_flag(self._settings, "image", image_columns + images)
            ignore = columns_flag(self._settings, "ignore", images)
            hint = f"use them with {use}, or leave them out with {ignore}"
            raise input_error(f"{where}: the images in {quoted(images)} would not be trained on", hint)

    def check(self, part: Part, where: str, layout: Layout, row: RowImages, roles: RowRoles) -> None:
        """Notes a row's unused columns, and raises if one looks like part of the task."""
        self._fields.update(dict.fromkeys(roles.unread_fields))
        if not roles.unused and not row.spare:
            return
        self._by_part[part.name].update(dict.fromkeys([*roles.unused, *row.spare]))
        self.refuse_media(part, where, roles.unused, row.columns)
        if layout.mapped >= layout.required.keys() or self._settings.shape == "text":
            return  # the user has said what a row is made of
        if layout.shape == "text" and any(_is_speaker(*cell) for cell in roles.unused.items()):
            raise input_error(f"{where}: {ONE_MESSAGE_PER_ROW[0]}", ONE_MESSAGE_PER_ROW[1])
        suspects = [name for name, value in roles.unused.items() if _looks_needed(name, value, layout, roles)]
        if not suspects:
            return
        # The hint also covers the columns that only this row leaves empty.
        suspects += [
            name for name, value in roles.unused.items() if is_empty(value) and _side(normalize_name(name))
        ]
        looks, them = ("looks", "it") if len(suspects) == 1 else ("look", "them")
        used = ", ".join(f"`{column}` as the {role}" for role, column in layout.required.items())
        cause = (
            f"{where}: {quoted(suspects)} {looks} like part of the task, but would not be used beside {used}"
        )
        hint = f"leave {them} out with {columns_flag(self._settings, 'ignore', suspects)}"
        if entries := _entries_to_use(suspects, layout, row.rest, roles):
            hint = f"use {them} with {_flag(self._settings, entries)}, or {hint}"
        raise input_error(cause, hint)

    def notices(self) -> list[str]:
        parts_by_columns: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for part, columns in self._by_part.items():
            parts_by_columns[tuple(columns)].append(part)
        what = "columns that only the rewards get" if self._settings.method == "grpo" else "unused columns"
        notices = []
        for names, parts in parts_by_columns.items():
            others = f" and {len(parts) - 1:,} more" if len(parts) > 1 else ""
            notices.append(
                f"{what} in {parts[0]}{others}: {quoted(names, 100)}; `--columns` gives one a role"
            )
        if self._fields:
            notices.append(f"unused fields of messages: {quoted(list(self._fields), 100)}")
        return notices


def columns_flag(settings: Settings, role: str, columns: list[str]) -> str:
    """Formats the `--columns` that gives these columns a role, for a hint."""
    return _flag(settings, _entries(role, columns))


def _flag(settings: Settings, entries: list[str]) -> str:
    """Formats `--columns` with these entries after the user's own, since it replaces a config file's."""
    return f"`--columns {shlex.quote(','.join(dict.fromkeys([*settings.columns, *entries])))}`"


@lru_cache(maxsize=1024)
def _side(name: str) -> Side | None:
    """Returns the part of an example that a column's name suggests, if any."""
    return next((side for side, pattern in _SIDE_PATTERNS.items() if pattern.fullmatch(name)), None)


def _is_empty_cell(value: Any) -> bool:
    return is_empty(value) or value in ("[]", "{}")  # as a CSV cell spells them


def _is_speaker(column: str, value: Any) -> bool:
    return (
        normalize_name(column) in ("role", "from", "speaker", "author")
        and str(value).strip().lower() in SPEAKERS
    )


def _names_image_file(value: Any, part: Part) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, str) and bool(IMAGE_FILE.search(first[-16:])) and is_local_file(first, part)


def _media_kind(column: str, value: Any) -> Literal["image", "audio or video"] | None:
    if _is_empty_cell(value) or isinstance(value, int | float):
        return None
    name, first = normalize_name(column), value[0] if isinstance(value, list) else value
    path = str(first) if _FILE_COLUMN.fullmatch(name) else ""
    if isinstance(first, dict):
        path = str(first.get("path"))
    named = _MEDIA_COLUMN.fullmatch(name) if parse_label(value, named=True) is None else None
    if AUDIO_OR_VIDEO_FILE.search(path) or (named and named["kind"] in ("audio", "video")):
        return "audio or video"
    if named or IMAGE_FILE.search(path) or is_embedded_image(first):
        return "image"
    has_samples = isinstance(first, dict) and (
        isinstance(first.get("bytes"), bytes) or "sampling_rate" in first
    )
    return "audio or video" if has_samples else None


def _is_class(name: str, roles: RowRoles) -> bool:
    """Returns whether a column beside raw text looks like a classification label."""
    if not _TOPIC.fullmatch(name):
        return bool(_CLASS.fullmatch(name))
    return all(other == name or _ROW_NUMBER.fullmatch(other) for other in map(normalize_name, roles.unused))


def _looks_needed(column: str, value: Any, layout: Layout, roles: RowRoles) -> bool:
    """Returns whether an unused column seems to hold something that the task needs."""
    name = normalize_name(column)
    if name in _ROW_MASKS and layout.shape in _SUPERVISED_CHATS:
        return parse_label(value, named=True) is False
    if layout.shape == "text" and _is_class(name, roles):
        return not _is_empty_cell(value)
    side = _side(name)
    if side is None or _is_empty_cell(value) or any(name in KNOWN_COLUMNS[role] for role in layout.mapped):
        return False
    if side == "reasoning" and is_reasoning_mode(value):
        return False
    if side != "prompt" and layout.shape == "prompts":  # the rewards get it
        return False
    if side == "answer" and "completion" in layout.mapped:
        return False
    if name == "text" and "completion" in roles.cells:  # Alpaca's copy of the whole row, in its own format
        return not all(text in str(value) for text in texts_in(roles.cells["completion"]))
    return not is_within(value, roles.cells.values())


def _entries_to_use(suspects: list[str], layout: Layout, row: dict[str, Any], roles: RowRoles) -> list[str]:
    """Suggests `--columns` entries that give these columns roles. Returns none if the method cannot."""
    inputs = [name for name in suspects if _side(normalize_name(name)) == "prompt"]
    reasonings = [name for name in suspects if _side(normalize_name(name)) == "reasoning"]
    answers = [name for name in suspects if _side(normalize_name(name)) == "answer"]
    entries = _entries("label", [name for name in suspects if normalize_name(name) in _ROW_MASKS][:1])
    conversation = layout.required.get("messages")
    conversation_cell = next(
        (value for name, value in row.items() if normalize_name(name) == conversation), None
    )
    is_prose = isinstance(conversation_cell, str) and not (
        is_messages(conversation_cell) or is_python_messages(conversation_cell)
    )
    if layout.shape == "text":
        text = layout.required["text"]
        answers += [name for name in suspects if _is_class(normalize_name(name), roles)]
        if answers:
            entries.append(f"prompt={text}")
        elif inputs:
            entries += [f"prompt={normalize_name(inputs.pop(0))}", f"completion={text}"]
        else:
            return []
    elif layout.shape == "pairs":
        if not inputs:
            return []
        entries += _entries("ignore", reasonings + answers)
        reasonings, answers = [], []
    elif answers and layout.shape == "captions":  # what was taken for the caption is the question
        entries.append(f"prompt={layout.required['completion']}")
    elif answers and is_prose:  # such as a dialogue that is to be summarised
        entries.append(f"prompt={conversation}")
    for name in answers:
        is_boolean_label = (
            normalize_name(name) in KNOWN_COLUMNS["label"] and parse_label(row[name], named=True) is not None
        )
        if is_boolean_label and layout.shape != "text":
            entries.append(f"label={normalize_name(name)}")
        elif not any(entry.startswith("completion=") for entry in entries):
            entries.append(f"completion={normalize_name(name)}")
    required = {entry.partition("=")[2] for entry in entries if entry.startswith(("prompt=", "completion="))}
    if layout.shape != "messages" and not required <= layout.first_columns:  # earlier rows would lack it
        return []
    entries += _entries("reasoning", reasonings[:1]) + _entries("ignore", reasonings[1:])
    return entries + _prompt_entries(inputs, layout, row, roles)


def _prompt_entries(inputs: list[str], layout: Layout, row: dict[str, Any], roles: RowRoles) -> list[str]:
    """Suggests roles for the columns that belong to the prompt: system, history, tools, or else input."""
    entries = []
    if is_blank(roles.cells.get("system")) and layout.shape != "text":
        systems = [name for name in inputs if normalize_name(name) == "instructions"]  # OpenAI's name for it
        entries += _entries("system", systems)
        inputs = [name for name in inputs if name not in systems]
    for role in ("history", "tools"):
        entries += _entries(role, [name for name in inputs if normalize_name(name) in KNOWN_COLUMNS[role]])
        inputs = [name for name in inputs if normalize_name(name) not in KNOWN_COLUMNS[role]]
    if inputs and "prompt" in layout.required:  # naming one input displaces the usual ones
        inputs = [name for name in row if normalize_name(name) in layout.optional["input"]] + inputs
    return entries + _entries("input", inputs)


def _entries(role: str, columns: list[str]) -> list[str]:
    return [f"{role}={normalize_name(column)}" for column in columns]
