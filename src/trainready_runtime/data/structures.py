"""Converts lists and objects to text where their meaning is known, and rejects them otherwise."""

from __future__ import annotations

import ast
import json
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from trainready_runtime.data.content import as_text, is_parts
from trainready_runtime.data.json_rows import parse_json
from trainready_runtime.data.messages import is_messages, turns
from trainready_runtime.data.records import BadRow, input_error

_CHOICES = re.compile(r"(\w+_)?(choices|options|endings|candidates)")
ONE_CHOICE = re.compile(r"(?:(?:option|choice|op|answer)_?)?([a-e])|(?:option|choice)_?([0-9])")
_PYTHON_MESSAGES = re.compile(r"\s*\[\s*\{\s*'(role|from|content|value)'\s*:")
_REWRITE_HINT = "store it as a string, or as messages with a `role` and a `content` each"


def is_python_messages(value: Any) -> bool:
    """Returns whether a string is messages in Python's notation, as pandas writes them to CSV."""
    return isinstance(value, str) and bool(_PYTHON_MESSAGES.match(value))


def python_to_json(text: str, column: str) -> str:
    try:
        return json.dumps(ast.literal_eval(text.strip()))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        problem = f"the column `{column}` holds messages that are neither JSON nor a Python literal"
        raise BadRow(problem, "write them with `json.dumps`, or save the table as JSONL") from error


def as_system_text(value: Any, column: str) -> Any:
    """Reads a system prompt, which may be Gemini's object with `parts`, or Bedrock's list of parts."""
    parts = value.get("parts") if isinstance(value, dict) else value
    if isinstance(parts, list) and all(isinstance(part, dict) and part.keys() == {"text"} for part in parts):
        return "\n\n".join(as_text(part["text"]) for part in parts)
    return as_plain_text(value, column)


def letter_of_position(answer: Any, choices: Any, column: str) -> str | None:
    """Returns the letter of the choice that an integer answer indexes from 0, or else None."""
    if not (_CHOICES.fullmatch(column) and isinstance(choices, list) and _letter_choices(choices)):
        return None
    # `"2"` among `["1", "2"]` is the choice itself, and so is `2` among `[1, 2]`.
    if answer in choices or not isinstance(answer, int | str) or not re.fullmatch("[0-9]{1,9}", str(answer)):
        return None
    if int(answer) >= len(choices):
        # This fails the whole file, since the rows that seem to fit would be misread too.
        cause = f"the answer {answer} is not a position among the {len(choices)} `{column}`, counted from 0"
        raise input_error(
            cause, "give every answer as its choice's letter, or exactly as the choice is stored"
        )
    return ascii_uppercase[int(answer)]


def as_plain_text(value: Any, column: str) -> Any:
    """Reads a prompt, a system prompt or a document, which must be text or content parts."""
    if not isinstance(value, dict | list):
        return value
    text = _joined_parts(value)
    if text is None:
        raise BadRow(f"the column `{column}` holds {_describe(value)}, not text", _REWRITE_HINT)
    return text


def as_prompt(value: Any, column: str) -> Any:
    """Reads a prompt as text, but keeps content parts that have an image."""
    if is_parts(value) and "images" in turns(value, "user")[0]:
        return value
    return as_plain_text(value, column)


def is_json_answer(value: Any) -> bool:
    return isinstance(value, dict | list) and not is_messages(value) and not is_parts(value)


def as_answer(value: Any, role: str, column: str, *, named: bool) -> Any:
    """Reads an answer: text, messages, or a structure to train as JSON.

    `named` means that `--columns` names it.
    """
    if not is_json_answer(value):
        return value
    if value == []:  # a list is JSON only where `--columns` says so
        return value if named else ""
    first = value[0] if isinstance(value, list) else value
    keys = {str(key).lower() for key in first} if isinstance(first, dict) else set()
    is_chat = "messages" in keys or bool(keys & {"role", "speaker"} and keys & {"content", "text", "parts"})
    if is_chat or "answer_start" in keys:
        raise BadRow(f"the column `{column}` holds {_describe(value)}, not an answer", _REWRITE_HINT)
    if not isinstance(first, dict) and not named:  # it may as well list the answers that are accepted
        raise _unnamed_json_error(value, role, column)
    return value


def as_input(value: Any, column: str, *, named: bool) -> str:
    """Reads the input that follows the prompt. Choices get letters, and a list of passages is joined."""
    if not isinstance(value, dict | list):
        choice = ONE_CHOICE.fullmatch(column)
        if choice:
            return f"{(choice[1] or choice[2]).upper()}. {as_text(value)}"
        return as_text(value)
    if _CHOICES.fullmatch(column) and (choices := _letter_choices(value)):
        return "\n".join(f"{letter}. {as_text(choice)}" for letter, choice in choices)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if (text := _joined_parts(value)) is not None:
        return text
    if not named:
        raise _unnamed_json_error(value, "input", column)
    return as_text(value)


def as_reasoning(value: Any, column: str) -> str:
    """Reads reasoning, which is text or a list of steps."""
    if isinstance(value, list) and all(isinstance(step, str) for step in value):
        return "\n\n".join(value)
    text = _joined_parts(value) if isinstance(value, dict | list) else as_text(value)
    if text is None:
        hint = f"store it as a string, or leave it out with `--columns {shlex.quote(f'ignore={column}')}`"
        raise BadRow(f"the column `{column}` holds {_describe(value)}, not text", hint)
    return text


def texts_in(value: Any) -> Iterator[str]:
    """Yields all the text in a cell, without messages' roles and parts' types."""
    if is_messages(value):
        with suppress(BadRow):  # text may merely begin like messages
            value = parse_json(value, "the conversation")
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("role", "from", "type"):
                yield from texts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif not isinstance(value, bytes) and (text := as_text(value).strip()):
        yield text


def is_within(value: Any, others: Iterable[Any]) -> bool:
    """Returns whether the other values already contain all the text of this one."""
    known = list(texts_in(list(others)))
    exact, joined = set(known), "\n".join(known)
    return all(text in exact or _is_passage_of(text, joined) for text in texts_in(value))


def _is_passage_of(text: str, whole: str) -> bool:
    """Returns whether `whole` contains `text`, unless that is one short word, which may match by chance."""
    return (len(text) > 20 or " " in text) and text in whole


def _letter_choices(value: Any) -> list[tuple[Any, Any]]:
    """Returns (letter, choice) pairs, or none if the value is not a simple set of choices."""
    if isinstance(value, list):
        pairs = list(zip(ascii_uppercase, value, strict=False)) if len(value) <= 26 else []
    elif all(isinstance(value.get(key), list) for key in ("label", "text")):  # as in ARC
        fits = len(value["label"]) == len(value["text"])
        pairs = list(zip(value["label"], value["text"], strict=True)) if fits else []
    else:
        pairs = list(value.items())
    return [] if any(isinstance(choice, dict | list) for _, choice in pairs) else pairs


def _joined_parts(value: Any) -> str | None:
    """Returns the text of a list of content parts, or None for any other structure."""
    if value == []:
        return ""
    if not is_parts(value):
        return None
    message = turns(value, "user")[0]
    if "images" in message:
        raise BadRow("a cell that must be text has an image", "move the image to the prompt")
    return str(message["content"])


def _unnamed_json_error(value: Any, role: str, column: str) -> BadRow:
    flag = shlex.quote(f"{role}={column}")
    hint = f"store it as a string, or train it as JSON with `--columns {flag}`"
    return BadRow(f"the column `{column}` holds {_describe(value)}, not text", hint)


def _describe(value: Any) -> str:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return "a list"
    keys = ", ".join(f"`{str(key)[:40]}`" for key in list(first)[:5]) or "nothing"
    return f"{'a list of objects' if isinstance(value, list) else 'an object'} with {keys}"
