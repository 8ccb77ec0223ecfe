"""Fallbacks for a chat template that lacks a role, tools or reasoning.

Each fallback is Jinja that rewrites `messages` before the model's template reads them, and leaves a
conversation that does not need it as it is. It is saved with the run, so servers render what was trained.
It must keep to the part of Jinja that llama.cpp implements.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection
from typing import Literal

from trainready_runtime.data.messages import Chat, Message

Fallback = Literal[
    "think tags",
    "calls as text",
    "arguments as text",
    "tools as text",
    "system as user",
    "later system as user",
    "joined user turns",
    "content as parts",
]

# At inference, content may also be null or a list of parts.
_HELPERS = """\
{%- macro trainready_text(content) %}
  {%- if content is string %}{{- content }}
  {%- elif content %}{%- for part in content %}{{- part.text or '' }}{%- endfor %}
  {%- endif %}
{%- endmacro %}
{%- macro trainready_json(value) %}{{- value if value is string else value | tojson }}{%- endmacro %}
"""

# Only the last turn gets its reasoning: clients do not send that of earlier turns back.
_THINK_TAGS = r"""
  {%- if loop.last and turn.role == 'assistant' and turn.reasoning_content and not add_generation_prompt %}
    {%- set text = '<think>\n' + turn.reasoning_content | trim + '\n</think>\n\n' %}
    {%- set text = text + trainready_text(turn.content) %}
    {%- if turn.tool_calls %}
      {%- set new.turn = {'role': 'assistant', 'content': text, 'tool_calls': turn.tool_calls} %}
    {%- else %}
      {%- set new.turn = {'role': 'assistant', 'content': text} %}
    {%- endif %}
  {%- endif %}
"""

_CALLS_AS_TEXT = r"""
  {%- if turn.tool_calls %}
    {%- set new.text = trainready_text(turn.content) %}
    {%- for call in turn.tool_calls %}
      {%- set new.text = new.text + ('\n' if new.text else '') + '<tool_call>\n{"name": ' %}
      {%- set new.text = new.text + call.function.name | tojson + ', "arguments": ' %}
      {%- set new.text = new.text + trainready_json(call.function.arguments) + '}\n</tool_call>' %}
    {%- endfor %}
    {%- if turn.reasoning_content %}
      {%- set new.turn = {'role': 'assistant', 'content': new.text,
                          'reasoning_content': turn.reasoning_content, 'thinking': turn.reasoning_content} %}
    {%- else %}
      {%- set new.turn = {'role': 'assistant', 'content': new.text} %}
    {%- endif %}
  {%- elif turn.role == 'tool' %}
    {%- set text = trainready_text(turn.content) %}
    {%- set text = '<tool_response>\n' + text + ('\n' if text else '') + '</tool_response>' %}
    {%- set new.turn = {'role': 'user', 'content': text} %}
  {%- endif %}
  {%- if new.turn.role == 'user' and not loop.first and messages[loop.index0 - 1].role == 'tool' %}
    {%- set text = new.turns[-1].content + '\n\n' + trainready_text(new.turn.content) %}
    {%- set new.turn = {'role': 'user', 'content': text} %}
    {%- set new.turns = new.turns[:-1] %}
  {%- endif %}
"""

_ARGUMENTS_AS_TEXT = r"""
  {%- if turn.tool_calls %}
    {%- set new.calls = [] %}
    {%- for call in turn.tool_calls %}
      {%- set called = {'name': call.function.name, 'arguments': trainready_json(call.function.arguments)} %}
      {%- set new.calls = new.calls + [{'id': call.id or '', 'type': 'function', 'function': called}] %}
    {%- endfor %}
    {%- set new.turn = {'role': 'assistant', 'content': trainready_text(turn.content),
                        'reasoning_content': turn.reasoning_content or '', 'tool_calls': new.calls} %}
  {%- endif %}
"""

_TOOLS_AS_TEXT = r"""{%- if tools %}
  {%- set listing = namespace(text='<tools>\n') %}
  {%- for tool in tools %}{%- set listing.text = listing.text + tool | tojson + '\n' %}{%- endfor %}
  {%- if messages[0].role == 'system' %}
    {%- set listing.text = trainready_text(messages[0].content) + '\n\n' + listing.text %}
    {%- set messages = messages[1:] %}
  {%- endif %}
  {%- set messages = [{'role': 'system', 'content': listing.text + '</tools>'}] + messages %}
  {%- set tools = none %}
{%- endif %}
"""

_SYSTEM_AS_USER = """
  {%- if turn.role == 'system' and loop.index0 >= FIRST %}
    {%- set new.turn = {'role': 'user', 'content': turn.content} %}
  {%- endif %}
  {%- if new.turn.role == 'user' and not loop.first and new.turns[-1].role == 'user'
         and 'system' in [turn.role, messages[loop.index0 - 1].role] %}
JOIN
  {%- endif %}
"""

_JOINED_USER_TURNS = """
  {%- if turn.role == 'user' and not loop.first and new.turns[-1].role == 'user' %}
JOIN
  {%- endif %}
"""

_JOIN = r"""    {%- set before = new.turns[-1].content %}
    {%- if turn.content is string %}
      {%- set new.turn = {'role': 'user', 'content': trainready_text(before) + '\n\n' + turn.content} %}
    {%- else %}
      {%- set part = {'type': 'text', 'text': trainready_text(before) + '\n\n'} %}
      {%- set new.turn = {'role': 'user', 'content': [part] + turn.content} %}
    {%- endif %}
    {%- set new.turns = new.turns[:-1] %}"""

_CONTENT_AS_PARTS = """
  {%- if turn.content is string and not turn.tool_calls %}
    {%- set new.turn = {'role': turn.role, 'content': [{'type': 'text', 'text': turn.content}]} %}
  {%- endif %}
"""

_IMAGES_AS_TEXT = """
  {%- if turn.content and turn.content is not string %}
    {%- set new.text = '' %}
    {%- for part in turn.content %}
      {%- set new.text = new.text + (part.text if part.type == 'text' else MARKER) %}
    {%- endfor %}
    {%- set new.turn = {'role': turn.role, 'content': new.text} %}
  {%- endif %}
"""


def _for_each_turn(body: str) -> str:
    """Returns a Jinja loop that replaces each `turn` by what `body` leaves in `new.turn`."""
    return (
        "{%- set new = namespace(turns=[], turn=none, text='', calls=[]) %}\n"
        "{%- for turn in messages %}\n"
        "  {%- set new.turn = turn %}"
        + body.replace("JOIN", _JOIN)
        + "  {%- set new.turns = new.turns + [new.turn] %}\n"
        "{%- endfor %}\n"
        "{%- set messages = new.turns %}\n"
    )


# In the order in which they run.
_JINJA: dict[Fallback, str] = {
    "think tags": _for_each_turn(_THINK_TAGS),
    "calls as text": _for_each_turn(_CALLS_AS_TEXT),
    "arguments as text": _for_each_turn(_ARGUMENTS_AS_TEXT),
    "tools as text": _TOOLS_AS_TEXT,
    "system as user": _for_each_turn(_SYSTEM_AS_USER.replace("FIRST", "0")),
    "later system as user": _for_each_turn(_SYSTEM_AS_USER.replace("FIRST", "1")),
    "joined user turns": _for_each_turn(_JOINED_USER_TURNS),
    "content as parts": _for_each_turn(_CONTENT_AS_PARTS),
}


def preamble(fallbacks: Collection[Fallback]) -> str:
    """Returns the Jinja that goes before the model's template."""
    steps = [f"{{#- trainready: {name} #}}\n{jinja}" for name, jinja in _JINJA.items() if name in fallbacks]
    return _HELPERS + "".join(steps) if steps else ""


def images_as_text(marker: str) -> str:
    """Returns the Jinja that lets a template for text show each image part as `marker`."""
    return _for_each_turn(_IMAGES_AS_TEXT.replace("MARKER", json.dumps(marker, ensure_ascii=False)))


def with_short_ids(chat: Chat) -> Chat:
    """Gives each call and each result an ID of nine characters, as Mistral's templates require."""
    messages, unanswered = [], []
    for index, message in enumerate(chat.messages):
        changes: Message = {}
        if calls := message.get("tool_calls"):
            unanswered = [_short_id(call.get("id") or f"{index}.{n}") for n, call in enumerate(calls)]
            changes["tool_calls"] = [call | {"id": id_} for call, id_ in zip(calls, unanswered, strict=True)]
        elif message["role"] == "tool":
            in_order = unanswered.pop(0) if unanswered else index
            changes["tool_call_id"] = _short_id(str(message.get("tool_call_id", in_order)))
        messages.append(message | changes)
    return Chat(messages, chat.tools)


def _short_id(name: str) -> str:
    return name if len(name) == 9 and name.isalnum() else hashlib.sha256(name.encode()).hexdigest()[:9]
