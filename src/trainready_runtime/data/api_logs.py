"""Reads requests and responses in the form that providers' APIs log them."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from trainready_runtime.data.json_rows import parse_json
from trainready_runtime.data.records import BadRow, is_message
from trainready_runtime.data.structures import texts_in

_REASONING_SETTING_KEYS = {
    "type",
    "budget_tokens",
    "display",
    "effort",
    "summary",
    "enabled",
    "exclude",
    "max_tokens",
}
_CUT_OFF = ("length", "max_tokens", "incomplete")


def request_in(value: Any, column: str) -> dict[str, Any] | None:
    """Returns the request body in a cell, or None.

    A string is parsed only in a column named `request`, since a prompt may quote a request.
    """
    body = _parse_if_json(value) if column == "request" else value
    return body if isinstance(body, dict) and "messages" in body else None


def reply_in(value: Any, column: str) -> dict[str, Any] | None:
    """Returns the assistant's message from a response body or its `choices`, or None for any other value."""
    body = _parse_if_json(value) if column == "response" else value
    if isinstance(body, dict) and body.get("type") == "message" and is_message(body):
        _require_finished(body.get("stop_reason"))
        return {"role": body.get("role"), "content": body.get("content")}
    if isinstance(body, dict) and body.get("object") == "response":
        _require_finished(body.get("status"))
        body = body.get("output")
    if isinstance(body, list) and any(map(_is_output_item, body)):
        return _joined_output(body)
    choices = body.get("choices") if isinstance(body, dict) else body
    if not isinstance(choices, list) or not choices or not all(map(_is_choice, choices)):
        return None
    if len(choices) > 1:
        raise BadRow(f"the response has {len(choices)} `choices`", "keep the one that is to be trained")
    _require_finished(choices[0].get("finish_reason"))
    return dict(choices[0]["message"])


def is_reasoning_setting(value: Any) -> bool:
    """Returns whether a value only configures reasoning, as `{"effort": "high"}` does."""
    return isinstance(value, dict) and value.keys() <= _REASONING_SETTING_KEYS


def _parse_if_json(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(BadRow):
            return parse_json(value, "the cell")
    return value


def _is_choice(value: Any) -> bool:
    return isinstance(value, dict) and is_message(value.get("message"))


def _is_output_item(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    if value.get("type") == "message":
        return value.get("role") == "assistant"
    return value.get("type") == "function_call" and "call_id" in value


def _joined_output(items: list[Any]) -> dict[str, Any]:
    """Joins the output items of OpenAI's Responses API into one message."""
    parts: list[Any] = []
    for item in items:
        kind = item.get("type") if isinstance(item, dict) else None
        if kind == "message":
            content = item.get("content")
            parts += content if isinstance(content, list) else [{"text": content}]
        elif kind == "function_call":
            parts.append(item | {"type": "tool_call", "id": item.get("call_id")})
        elif kind == "reasoning":
            steps = texts_in(item.get("content") or item.get("summary"))
            parts.append({"type": "reasoning", "text": "\n\n".join(steps)})
        else:
            raise BadRow(f"the response has an item of type `{str(kind)[:40]}` that cannot be read as text")
    return {"role": "assistant", "content": parts}


def _require_finished(reason: Any) -> None:
    if reason in _CUT_OFF:
        problem = f"the response was cut off (`{reason}`), so it would teach the model to stop too early"
        raise BadRow(problem, "complete the answer")
