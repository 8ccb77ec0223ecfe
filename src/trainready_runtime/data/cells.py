"""A row's values by role, and the values that no role takes."""

from __future__ import annotations

from typing import Any, NamedTuple

from trainready_runtime.data.api_logs import is_reasoning_setting, reply_in, request_in
from trainready_runtime.data.columns import Layout, plain
from trainready_runtime.data.messages import as_text, is_messages, turns, unread_fields
from trainready_runtime.data.records import BadRow, is_blank
from trainready_runtime.data.structures import (
    as_answer,
    as_input,
    as_plain_text,
    as_reasoning,
    as_system_text,
    is_python_messages,
    is_within,
    letter_of_position,
    python_to_json,
)
from trainready_runtime.data.transcripts import read_transcript, system_and_tools

_TRUTHS = {"true": True, "false": False}
_NAMED_TRUTHS = _TRUTHS | {"1": True, "0": False, "1.0": True, "0.0": False, "yes": True, "no": False}
# Some datasets use `reasoning` to say whether, or how hard, the model thought.
_REASONING_MODES = {"on", "off", "true", "false", "none", "low", "medium", "high"}
_LEGACY_SYSTEM = ("system", "system_prompt", "system_message")


class Picked(NamedTuple):
    cells: dict[str, Any]  # by role
    unused: dict[str, Any]  # by the column's name in the file
    is_undesirable: bool = False
    is_lettered: bool = False  # the answer was a choice's position
    unread_fields: tuple[str, ...] = ()  # of its messages


def is_empty(value: object) -> bool:
    return is_blank(value) or value in ([], {})


def is_reasoning_mode(value: object) -> bool:
    is_word = isinstance(value, bool | str) and str(value).strip().lower() in _REASONING_MODES
    return is_word or is_reasoning_setting(value)


def truth_of(value: object, *, named: bool) -> bool | None:
    """What a label says of its row. 0 and 1 may be classes, unless `--columns` names the label."""
    return (_NAMED_TRUTHS if named else _TRUTHS).get(str(value).strip().lower())


def pick_legacy(layout: Layout, row: dict[str, Any]) -> Picked:
    """As the first release did: one column for each role that it knew, and any structure as JSON."""
    values = {plain(column): value for column, value in row.items()}
    cells = _required(layout, values)
    for role in ("input", "system", "history", "tools"):
        names = layout.optional[role]
        if role == "system" and role not in layout.mapped:
            names = tuple(name for name in names if name in _LEGACY_SYSTEM)
        cells[role] = next((values[name] for name in names if name in values), None)
    return Picked(cells, {})


def pick(layout: Layout, row: dict[str, Any]) -> Picked:
    values: dict[str, Any] = {}
    columns: dict[str, str] = {}
    for column, value in row.items():
        if not is_empty(values.get(plain(column))) and not is_empty(value):
            raise BadRow(f"there are two columns named `{plain(column)}`", "rename one")
        if is_empty(values.get(plain(column))):
            values[plain(column)], columns[plain(column)] = value, column
    for name in (
        *layout.required.values(),
        *layout.optional["history"],
        *layout.optional.get("completion", ()),
    ):
        if is_python_messages(values.get(name)):
            values[name] = python_to_json(values[name], name)
    picker = _Picker(layout, values)
    is_undesirable = is_lettered = False
    if layout.shape == "text":
        if is_messages(picker.cells["text"]):
            hint = "give conversations a file of their own, without `--shape text`"
            raise BadRow("the row holds messages in place of raw text", hint)
        picker.cells["text"] = as_plain_text(picker.cells["text"], layout.required["text"])
    else:
        picker.take_prompt()
        picker.take_answers()
        if layout.shape == "prompts":
            picker.cells["answer_letter"] = picker.answer_letter(values)
        elif layout.shape != "pairs":
            is_lettered = picker.letter_answer(values)
            picker.take_reasoning()
            is_undesirable = picker.take_label() is False
    unused = {columns[name]: value for name, value in picker.left.items()}
    fields = _unread_fields(picker.cells)
    return Picked(picker.cells, unused, is_undesirable, is_lettered, fields)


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


class _Picker:
    """Moves a row's values from `left` to `cells`, where the row has a place for them."""

    def __init__(self, layout: Layout, values: dict[str, Any]) -> None:
        self._layout = layout
        self.cells = dict.fromkeys(("input", "system", "history", "tools")) | _required(layout, values)
        optional = {name for names in layout.optional.values() for name in names}
        settled = {*layout.required.values(), *layout.optional["ignore"]}
        self.left = {
            name: value
            for name, value in values.items()
            if name not in settled and not (name in optional and is_empty(value))
        }
        self._conversation: list[dict[str, Any]] = []  # where the row holds its prompt as messages

    def take_prompt(self) -> None:
        cells, layout = self.cells, self._layout
        is_transcript = self._read_transcripts()
        if request := request_in(cells.get("prompt"), layout.required.get("prompt", "")):
            del cells["prompt"]
            cells["messages"] = request["messages"]
            cells["tools"] = request.get("tools") or request.get("functions") or None
            cells["system"] = as_system_text(request.get("system"), "system")
        elif "prompt" in cells and not is_messages(cells["prompt"]):
            cells["prompt"] = as_plain_text(cells["prompt"], layout.required["prompt"])
        for role in ("messages", "prompt", "chosen"):
            if is_messages(cells.get(role)):
                messages = turns(cells[role], "user")
                if role != "chosen" or messages[0]["role"] != "assistant":
                    self._conversation = messages

        # Messages are complete as a rule, so an input or a history joins them only where `--columns` says so.
        if "input" in layout.mapped or not self._conversation:
            named = "input" in layout.mapped
            texts = [as_input(self.left.pop(name), name, named=named) for name in self._present("input")]
            text = "\n\n".join(dict.fromkeys(texts))
            cells["added_input" if self._conversation else "input"] = text
        if "history" in layout.mapped or not self._conversation:
            cells["added_history" if self._conversation else "history"] = self._take("history")
        has_system = bool(self._conversation) and self._conversation[0]["role"] == "system"
        if not has_system and is_blank(cells["system"]) and (names := self._present("system")):
            cells["system"] = as_system_text(self.left.pop(names[0]), names[0])
        cells["tools"] = cells["tools"] or self._take("tools")
        if is_transcript and not cells["tools"] and isinstance(cells["system"], str):
            cells["system"], cells["tools"] = system_and_tools(cells["system"])

    def _read_transcripts(self) -> bool:
        """Only where a whole conversation is expected: any other cell may quote one."""
        has_prompt = self._layout.required.keys() & {"prompt", "messages"}
        found = False
        for role in ("messages",) if has_prompt else ("chosen", "rejected"):
            if messages := read_transcript(self.cells.get(role)):
                self.cells[role], found = messages, True
        return found

    def take_answers(self) -> None:
        layout = self._layout
        columns = dict(layout.required)
        is_answered = bool(self._conversation) and self._conversation[-1]["role"] == "assistant"
        names = self._present("completion")
        is_open = layout.shape == "messages" and not is_answered
        if not names and is_open and reply_in(self.left.get("choices"), "choices"):
            names = ["choices"]
        if names and ("completion" in layout.mapped or not is_answered):
            columns["completion"] = names[0]
            self.cells["completion"] = self.left.pop(names[0])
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

    def letter_answer(self, values: dict[str, Any]) -> bool:
        """Where the prompt letters the choices, an answer that is a position becomes its letter."""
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
        for name in self._present("reasoning"):
            value, answer = self.left[name], self._answer()
            if is_reasoning_mode(value) or answer.get("reasoning_content") or "</think>" in answer["content"]:
                continue
            text = as_reasoning(value, name)
            if not is_within(text, [answer["content"]]):
                self.cells["reasoning"] = text
                del self.left[name]
                return

    def take_label(self) -> bool | None:
        """Whether the answer is one to imitate, as KTO's data says it. None where the row does not say."""
        for name in self._present("label"):
            truth = truth_of(self.left[name], named="label" in self._layout.mapped)
            if truth is None and "label" in self._layout.mapped:
                raise BadRow(f"`{name}` is `{as_text(self.left[name])[:40]}`, and neither true nor false")
            if truth is not None:
                del self.left[name]
                restates_answer = truth_of(self._answer()["content"], named=False) is truth
                return None if restates_answer and "label" not in self._layout.mapped else truth
        return None

    def _answer(self) -> dict[str, Any]:
        if "completion" in self.cells:
            return turns(self.cells["completion"], "assistant")[-1]
        answers = [message for message in self._conversation if message["role"] == "assistant"]
        return answers[-1] if answers else {"content": ""}

    def _present(self, role: str) -> list[str]:
        return [name for name in self._layout.optional.get(role, ()) if name in self.left]

    def _take(self, role: str) -> Any:
        names = self._present(role)
        return self.left.pop(names[0]) if names else None
