"""Assigns a row's values to roles such as prompt and completion, and collects the unused values."""

from __future__ import annotations

from typing import Any, NamedTuple

from trainready_runtime.data.api_logs import is_reasoning_setting, reply_in, request_in
from trainready_runtime.data.columns import Layout, normalize_name
from trainready_runtime.data.content import as_text
from trainready_runtime.data.labels import missing_label, parse_any_label, read_label
from trainready_runtime.data.messages import is_messages, turns, unread_fields
from trainready_runtime.data.records import BadRow, is_blank
from trainready_runtime.data.structures import (
    as_answer,
    as_input,
    as_plain_text,
    as_prompt,
    as_reasoning,
    as_system_text,
    is_python_messages,
    is_within,
    letter_of_position,
    python_to_json,
)
from trainready_runtime.data.transcripts import read_transcript, system_and_tools

_BOOLEANS = {"true": True, "false": False}
_LOOSE_BOOLEANS = _BOOLEANS | {"1": True, "0": False, "1.0": True, "0.0": False, "yes": True, "no": False}
# Some datasets use `reasoning` to say whether, or how hard, the model thought.
_REASONING_MODES = {"on", "off", "true", "false", "none", "low", "medium", "high"}
_LEGACY_SYSTEM = ("system", "system_prompt", "system_message")


class RowRoles(NamedTuple):
    cells: dict[str, Any]  # by role
    unused: dict[str, Any]  # by the column's name in the file
    is_undesirable: bool = False  # by a label, as in KTO's data
    is_lettered: bool = False  # the answer was a choice's index, and is now its letter
    unread_fields: tuple[str, ...] = ()  # of its messages


def is_empty(value: object) -> bool:
    return is_blank(value) or value in ([], {})


def is_reasoning_mode(value: object) -> bool:
    """Returns whether a value is a setting such as `high`, and not reasoning text."""
    is_word = isinstance(value, bool | str) and str(value).strip().lower() in _REASONING_MODES
    return is_word or is_reasoning_setting(value)


def parse_label(value: object, *, named: bool) -> bool | None:
    """Parses a label as a boolean, or returns None.

    0 and 1 may be classes, so they count only where `--columns` has `named` the label.
    """
    return (_LOOSE_BOOLEANS if named else _BOOLEANS).get(str(value).strip().lower())


def assign_roles_legacy(layout: Layout, row: dict[str, Any]) -> RowRoles:
    """Assigns roles as the first release did, to resume its runs."""
    values = {normalize_name(column): value for column, value in row.items()}
    cells = _required(layout, values)
    for role in ("input", "system", "history", "tools"):
        names = layout.optional[role]
        if role == "system" and role not in layout.mapped:
            names = tuple(name for name in names if name in _LEGACY_SYSTEM)
        cells[role] = next((values[name] for name in names if name in values), None)
    return RowRoles(cells, {})


def assign_roles(layout: Layout, row: dict[str, Any]) -> RowRoles:
    """Assigns the row's values to roles. Raises `BadRow` if a required one is missing or unreadable."""
    values, columns = _by_normalized_name(row)
    may_hold_messages = (
        *layout.required.values(),
        *layout.optional["history"],
        *layout.optional.get("completion", ()),
    )
    for name in may_hold_messages:
        if is_python_messages(values.get(name)):
            values[name] = python_to_json(values[name], name)
    assigner = _RoleAssigner(layout, values)
    is_undesirable = is_lettered = False
    if layout.shape == "text":
        if is_messages(assigner.cells["text"]):
            hint = "give conversations a file of their own, without `--shape text`"
            raise BadRow("the row holds messages in place of raw text", hint)
        assigner.cells["text"] = as_plain_text(assigner.cells["text"], layout.required["text"])
    else:
        assigner.take_prompt()
        assigner.take_answers()
        if layout.shape == "prompts":
            assigner.cells["answer_letter"] = assigner.answer_letter(values)
            if "label" in layout.mapped:  # otherwise it may be the truth that a reward checks
                is_undesirable = assigner.take_label() is False
        elif layout.shape != "pairs":
            is_lettered = assigner.replace_position_by_letter(values)
            assigner.take_reasoning()
            if layout.needs_label:
                assigner.require_label()
            else:
                is_undesirable = assigner.take_label() is False
    unused = {columns[name]: value for name, value in assigner.unassigned.items()}
    fields = _unread_fields(assigner.cells)
    return RowRoles(assigner.cells, unused, is_undesirable, is_lettered, fields)


def _by_normalized_name(row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values and the original column names, both keyed by normalized name."""
    values: dict[str, Any] = {}
    columns: dict[str, str] = {}
    for column, value in row.items():
        name = normalize_name(column)
        if is_empty(values.get(name)):
            values[name], columns[name] = value, column
        elif not is_empty(value):
            raise BadRow(f"there are two columns named `{name}`", "rename one")
    return values, columns


def _unread_fields(cells: dict[str, Any]) -> tuple[str, ...]:
    values = map(cells.get, ("messages", "prompt", "history", "completion", "chosen", "rejected"))
    names = [name for value in values if is_messages(value) for name in unread_fields(value)]
    if "mask" in names:
        problem = "a message has `mask`, which marks a trained turn in some data and the opposite in others"
        raise BadRow(problem, "replace it with `weight`, which is 1 for a trained turn and else 0")
    return tuple(names)


def _required(layout: Layout, values: dict[str, Any]) -> dict[str, Any]:
    for role, column in layout.required.items():
        if column not in values and not (role == "completion" and layout.shape == "prompts"):
            raise BadRow(f"the row has no `{column}`")
    return {role: values.get(column) for role, column in layout.required.items()}


class _RoleAssigner:
    """Moves a row's values from `unassigned` to `cells`, wherever a role can take them."""

    def __init__(self, layout: Layout, values: dict[str, Any]) -> None:
        self._layout = layout
        self.cells = dict.fromkeys(("input", "system", "history", "tools")) | _required(layout, values)
        optional = {name for names in layout.optional.values() for name in names}
        excluded = {*layout.required.values(), *layout.optional["ignore"]}
        self.unassigned = {
            name: value
            for name, value in values.items()
            if name not in excluded and not (name in optional and is_empty(value))
        }
        self._conversation: list[dict[str, Any]] = []  # where the row holds its prompt as messages

    def take_prompt(self) -> None:
        """Assigns everything that comes before the answer."""
        is_transcript = self._read_transcripts()
        self._read_prompt()
        self._take_input_and_history()
        self._take_system_and_tools(is_transcript=is_transcript)

    def _read_prompt(self) -> None:
        cells, layout = self.cells, self._layout
        if request := request_in(cells.get("prompt"), layout.required.get("prompt", "")):
            del cells["prompt"]
            cells["messages"] = request["messages"]
            cells["tools"] = request.get("tools") or request.get("functions") or None
            cells["system"] = as_system_text(request.get("system"), "system")
        elif "prompt" in cells and not is_messages(cells["prompt"]):
            cells["prompt"] = as_prompt(cells["prompt"], layout.required["prompt"])
        for role in ("messages", "prompt", "chosen"):
            if is_messages(cells.get(role)):
                messages = turns(cells[role], "user")
                if role != "chosen" or messages[0]["role"] != "assistant":
                    self._conversation = messages

    def _take_input_and_history(self) -> None:
        """Messages are usually complete, so these are added to them only where `--columns` says so."""
        cells, layout = self.cells, self._layout
        if "input" in layout.mapped or not self._conversation:
            named = "input" in layout.mapped
            texts = [
                as_input(self.unassigned.pop(name), name, named=named)
                for name in self._available_columns("input")
            ]
            text = "\n\n".join(dict.fromkeys(texts))
            cells["added_input" if self._conversation else "input"] = text
        if "history" in layout.mapped or not self._conversation:
            cells["added_history" if self._conversation else "history"] = self._take("history")

    def _take_system_and_tools(self, *, is_transcript: bool) -> None:
        cells = self.cells
        has_system = bool(self._conversation) and self._conversation[0]["role"] == "system"
        names = self._available_columns("system")
        if names and not has_system and is_blank(cells["system"]):
            cells["system"] = as_system_text(self.unassigned.pop(names[0]), names[0])
        cells["tools"] = cells["tools"] or self._take("tools")
        if is_transcript and not cells["tools"] and isinstance(cells["system"], str):
            cells["system"], cells["tools"] = system_and_tools(cells["system"])

    def _read_transcripts(self) -> bool:
        """Parses transcripts into messages, and returns whether there were any.

        It looks only where a whole conversation is expected, since any other cell may quote one.
        """
        has_prompt = self._layout.required.keys() & {"prompt", "messages"}
        found = False
        roles = ("messages",) if has_prompt else ("chosen", "rejected")
        for role in roles:
            if messages := read_transcript(self.cells.get(role)):
                self.cells[role], found = messages, True
        return found

    def take_answers(self) -> None:
        """Assigns the completion, or the chosen and the rejected answer."""
        layout = self._layout
        columns = dict(layout.required)
        is_answered = bool(self._conversation) and self._conversation[-1]["role"] == "assistant"
        names = self._available_columns("completion")
        needs_answer = layout.shape == "messages" and not is_answered
        if not names and needs_answer and reply_in(self.unassigned.get("choices"), "choices"):
            names = ["choices"]
        if names and ("completion" in layout.mapped or not is_answered):
            columns["completion"] = names[0]
            self.cells["completion"] = self.unassigned.pop(names[0])
            if is_answered:
                self.cells["replaced_answer"] = self._conversation[-1]
        if "completion" in columns:
            answer = self.cells["completion"]
            self.cells["completion"] = reply_in(answer, columns["completion"]) or answer
        for role in ("completion", "chosen", "rejected"):
            if role in columns and layout.shape != "prompts":  # a reward function takes any structure
                self.cells[role] = as_answer(
                    self.cells[role], role, columns[role], named=role in layout.mapped
                )

    def replace_position_by_letter(self, values: dict[str, Any]) -> bool:
        """Replaces an answer that is a choice's index by its letter. Returns whether it did."""
        letter = self.answer_letter(values)
        if letter:
            self.cells["completion"] = letter
        return letter is not None

    def answer_letter(self, values: dict[str, Any]) -> str | None:
        for name in self._layout.optional["input"]:
            if letter := letter_of_position(self.cells.get("completion"), values.get(name), name):
                return letter
        return None

    def take_reasoning(self) -> None:
        """Assigns the first reasoning column that the answer does not already contain."""
        for name in self._available_columns("reasoning"):
            value, answer = self.unassigned[name], self._answer()
            if is_reasoning_mode(value) or answer.get("reasoning_content") or "</think>" in answer["content"]:
                continue
            text = as_reasoning(value, name)
            if not is_within(text, [answer["content"]]):
                self.cells["reasoning"] = text
                del self.unassigned[name]
                return

    def take_label(self) -> bool | None:
        """Returns whether the row's label marks the answer as desirable, or None if it has no label."""
        is_named = "label" in self._layout.mapped
        for name in self._available_columns("label"):
            value = self.unassigned[name]
            label = parse_any_label(value) if is_named else parse_label(value, named=False)
            if label is None and is_named and not is_blank(value):
                raise BadRow(f"`{name}` is `{as_text(value)[:40]}`, and neither true nor false")
            if label is not None:
                del self.unassigned[name]
                restates_answer = (
                    not is_named and parse_label(self._answer()["content"], named=False) is label
                )
                return None if restates_answer else label
        return None

    def require_label(self) -> None:
        """Assigns KTO's label."""
        names = self._available_columns("label")
        if not names:
            raise missing_label()
        self.cells["label"] = read_label(self.unassigned.pop(names[0]), names[0])

    def _answer(self) -> dict[str, Any]:
        if "completion" in self.cells:
            return turns(self.cells["completion"], "assistant")[-1]
        answers = [message for message in self._conversation if message["role"] == "assistant"]
        return answers[-1] if answers else {"content": ""}

    def _available_columns(self, role: str) -> list[str]:
        return [name for name in self._layout.optional.get(role, ()) if name in self.unassigned]

    def _take(self, role: str) -> Any:
        names = self._available_columns(role)
        return self.unassigned.pop(names[0]) if names else None
