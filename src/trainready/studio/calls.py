"""Parses tool calls as small models write them. A malformed call is repaired only if it is unambiguous."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from trainready.studio import loose_json

Schemas = Mapping[str, Mapping[str, Any]]
"""Each tool's JSON Schema, by the tool's name."""

TAGGED = re.compile(r"<(tool_call|function_call|tool)>(.*?)(?:</\1>|(?=<\1>)|\Z)", re.DOTALL | re.IGNORECASE)
FENCE = re.compile(r"```\w*\s*(.*?)(?:```)?", re.DOTALL)
NAME_KEYS = ("name", "tool", "function", "tool_name")
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
KINDS = {
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "array": list,
    "object": dict,
    "string": str,
}
MAX_REPAIR_LENGTH = 20_000  # characters


class ParsedCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    repaired: bool


def in_text(text: str, schemas: Schemas) -> tuple[str, list[ParsedCall]]:
    """Returns the text without its tool calls, and the calls. An untagged call within prose is an example."""
    calls = []

    def take(found: re.Match[str]) -> str:
        if call := _parse_call(found[2], schemas):
            is_usual = found[0].startswith("<tool_call>") and found[0].endswith("</tool_call>")
            calls.append(call._replace(repaired=call.repaired or not is_usual))
        return "" if call else found[0]

    rest = TAGGED.sub(take, text)
    if not calls and (call := _parse_call(text, schemas)):
        return "", [call._replace(repaired=True)]
    return rest.strip() if calls else text, calls


def match_tool(name: object, arguments: object, schemas: Schemas) -> ParsedCall | None:
    """Matches a name and arguments to a tool's schema. Returns None if they fit no single tool."""
    matching = [known for known in schemas if known == name] or [
        known for known in schemas if _normalized(known) == _normalized(str(name).removeprefix("functions."))
    ]
    given, was_repaired = _parse_json(arguments or "{}") if isinstance(arguments, str) else (arguments, False)
    if len(matching) != 1 or not isinstance(given, dict):
        return None
    schema = schemas[matching[0]]
    if not all(key in given for key in schema.get("required", ())):
        return None
    typed = {key: _typed(value, schema.get("properties", {}).get(key)) for key, value in given.items()}
    return ParsedCall(matching[0], typed, was_repaired or matching[0] != name or typed != given)


def _normalized(name: str) -> str:
    return re.sub(r"[-_.\s]", "", name.lower())


def _parse_call(text: str, schemas: Schemas) -> ParsedCall | None:
    """Parses one call, written as JSON or as a Python call, with or without a code fence."""
    fenced = FENCE.fullmatch(text.strip())
    text = (fenced[1] if fenced else text).strip()
    value, was_repaired = _parse_json(text) if text.startswith(("{", "[")) else (_python_call(text), True)
    usual = isinstance(value, dict) and value.keys() == {"name", "arguments"}
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict):
        return None
    name_key = next((key for key in NAME_KEYS if key in value), None)
    if name_key is None:
        return None
    rest = {key: each for key, each in value.items() if key != name_key}
    arguments_key = next((key for key in ARGUMENT_KEYS if key in rest), None)
    if "description" in rest or (arguments_key and rest.keys() - {arguments_key, "id", "type"}):
        return None  # the tool's own definition, or arguments in two places
    call = match_tool(value[name_key], rest[arguments_key] if arguments_key else rest, schemas)
    return call and call._replace(repaired=call.repaired or was_repaired or not usual)


def _parse_json(text: str) -> tuple[object, bool]:
    """Returns the parsed value, or None, and whether the JSON had to be repaired."""
    with suppress(ValueError, RecursionError):
        return _require_encodable(json.loads(text)), False
    if len(text) < MAX_REPAIR_LENGTH:
        with suppress(ValueError, RecursionError):
            return _require_encodable(loose_json.parse(text)), True
    return None, False


def _require_encodable(value: object) -> object:
    """Returns the value. Raises ValueError if it has a NaN or a lone surrogate."""
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def _python_call(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        call = ast.parse(text, mode="eval").body if len(text) < MAX_REPAIR_LENGTH else None
        if isinstance(call, ast.Call) and not call.args and all(each.arg for each in call.keywords):
            arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
            return {"name": ast.unparse(call.func), "arguments": _require_encodable(arguments)}
    return None


def _typed(value: object, schema: object) -> object:
    """Converts a string to the type that the schema asks for, such as `"2"` to 2."""
    kind = KINDS.get(str(schema.get("type"))) if isinstance(schema, dict) else None
    if isinstance(value, str) and kind and kind is not str:
        with suppress(ValueError, RecursionError):
            read = _require_encodable(json.loads(value.lower() if kind is bool else value))
            if isinstance(read, kind) and isinstance(read, bool) == (kind is bool):  # type: ignore[arg-type]
                return read
    return value
