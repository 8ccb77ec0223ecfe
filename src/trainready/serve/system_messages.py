"""Lets a chat template that takes only one, leading system message serve clients that send several.

Codex opens every conversation with two, and Qwen 3.5's template raises an error at the second.
"""

from __future__ import annotations

import re

REFUSES_SYSTEM_MESSAGES = re.compile(r"raise_exception\([^)]{0,200}system", re.IGNORECASE)

# Leading system messages are merged. A later one becomes a user message, which keeps the prompt cache valid.
PREAMBLE = """\
{%- set regrouped = namespace(messages=[], is_opening=true) -%}
{%- for message in messages -%}
    {%- if message.role != 'system' -%}
        {%- set regrouped.is_opening = false -%}
        {%- set regrouped.messages = regrouped.messages + [message] -%}
    {%- elif loop.first -%}
        {%- set regrouped.messages = [message] -%}
    {%- elif regrouped.is_opening -%}
        {%- set joined = namespace(texts=[]) -%}
        {%- for content in [regrouped.messages[0].content, message.content] -%}
            {%- set text = content if content is string else content | map(attribute='text') | join('\\n') -%}
            {%- set joined.texts = joined.texts + [text] -%}
        {%- endfor -%}
        {%- set regrouped.messages = [{'role': 'system', 'content': joined.texts | join('\\n\\n')}] -%}
    {%- else -%}
        {%- set regrouped.messages = regrouped.messages + [{'role': 'user', 'content': message.content}] -%}
    {%- endif -%}
{%- endfor -%}
{%- set messages = regrouped.messages %}"""


def tolerant(template: str) -> str | None:
    """Returns a template that accepts several system messages, or None if this one already does.

    A conversation with at most one leading system message is rendered as before.
    """
    return PREAMBLE + template if REFUSES_SYSTEM_MESSAGES.search(template) else None
