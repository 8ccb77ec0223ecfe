"""Chooses, renders and saves a chat template, with its options and fallbacks."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2.meta
from transformers.utils.chat_template_utils import _compile_jinja_template

from trainready_runtime.core.errors import describe
from trainready_runtime.data.image_places import PLACE, as_parts
from trainready_runtime.data.messages import Message
from trainready_runtime.data.records import BadRow, input_error
from trainready_runtime.data.template_compat import Fallback, images_as_text, preamble
from trainready_runtime.data.tokens import Tokenizer, added_bos

TEMPLATE_HINT = "give a Jinja chat template that works with `--chat-template`"
_BUILT_IN = (
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content | trim }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
# Some templates write today's date, and a run that is resumed tomorrow needs the same tokens.
_FIXED_DATE = date(2025, 1, 1)
_NOT_OPTIONS = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
# llama.cpp sets `enable_thinking` in every request, so a mere default would not hold there.
_THINKING_OFF = "{%- set enable_thinking = false %}{#- trainready: trained without thinking #}\n"


def ensure_template(tokenizer: Tokenizer, template_file: str | None) -> str:
    """Sets the tokenizer's template, and returns its origin: a file's name, `built-in` or `the model's`."""
    if template_file:
        path = Path(template_file).expanduser()
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise input_error(f"{path.name} cannot be read: {describe(error)}", TEMPLATE_HINT) from error
        before = str(tokenizer.chat_template)
        already_adapted = source and before.endswith(source) and "{#- trainready: " in before
        if not already_adapted:
            tokenizer.chat_template = source
        return path.name
    if not tokenizer.chat_template:
        tokenizer.chat_template = ("{{ bos_token }}" if added_bos(tokenizer) else "") + _BUILT_IN
    return "built-in" if str(tokenizer.chat_template).endswith(_BUILT_IN) else "the model's"


def built_in_with_images(tokenizer: Tokenizer, marker: str) -> str | None:
    """Returns the built-in template with `marker` for each image, or None if the tokenizer has another."""
    if not str(tokenizer.chat_template).endswith(_BUILT_IN):
        return None
    return ("{{ bos_token }}" if added_bos(tokenizer) else "") + images_as_text(marker) + _BUILT_IN


def shows_images(template: Template, placeholder: str) -> bool:
    try:
        return placeholder in template.render([{"role": "user", "content": f"{PLACE}probe"}], prompt=True)
    except BadRow:
        return False


@dataclass(frozen=True)
class Template:
    sources: dict[str, str]  # by name; some models have `tool_use` beside `default`
    special_tokens: dict[str, Any]
    options: dict[str, Any]
    fallbacks: frozenset[Fallback] = frozenset()

    @classmethod
    def of(cls, tokenizer: Tokenizer, options: Sequence[str] = ()) -> Template:
        """Returns the tokenizer's template, with options as `--template-option` takes them."""
        stored = tokenizer.chat_template or ""
        sources = stored if isinstance(stored, dict) else {"default": stored}
        if "default" not in sources:
            raise input_error("none of the model's chat templates is its default", TEMPLATE_HINT)
        inherited = {"enable_thinking": False} if _THINKING_OFF in sources["default"] else {}
        sources = {name: source.replace(_THINKING_OFF, "") for name, source in sources.items()}
        template = cls(sources, dict(tokenizer.special_tokens_map), inherited)
        given = dict(map(_parse_option, options))
        for name in given:
            if name not in template.variables:
                known = ", ".join(sorted(template.variables - template.special_tokens.keys()))
                hint = f"it reads: {known}" if known else "it has no options: leave `--template-option` out"
                raise input_error(f"the chat template never reads `{name}`", hint)
        return template.with_options(given)

    def with_options(self, options: dict[str, Any]) -> Template:
        return replace(self, options=self.options | options)

    def with_fallbacks(self, fallbacks: Iterable[Fallback]) -> Template:
        return replace(self, fallbacks=self.fallbacks.union(fallbacks))

    @cached_property
    def variables(self) -> set[str]:
        """The names that an option can set."""
        names: set[str] = set()
        for source in self.sources.values():
            try:
                tree = _compile_jinja_template(source).environment.parse(source)
            except jinja2.TemplateError as error:
                raise input_error(
                    f"the chat template is not valid: {describe(error)}", TEMPLATE_HINT
                ) from error
            names |= jinja2.meta.find_undeclared_variables(tree)
        return names - _NOT_OPTIONS

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """Renders like `apply_chat_template`, but with a fixed date, which that method cannot be given."""
        source = self._with_preamble["tool_use" if tools and "tool_use" in self.sources else "default"]
        variables = {"documents": None, **self.special_tokens, **self.options}
        try:
            text = _compile_jinja_template(source).render(
                variables,
                messages=[_with_aliases(_with_image_parts(message)) for message in messages],
                tools=tools,
                add_generation_prompt=prompt,
                strftime_now=_FIXED_DATE.strftime,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template fails on the row: {describe(error)}") from error
        return str(text)

    def to_save(self) -> str | dict[str, str]:
        """Returns a value for `tokenizer.chat_template` that has the options built in as defaults."""
        defaults = [_default_line(name, value) for name, value in self.options.items()]
        saved = {
            name: "".join(line for line in defaults if not _sets_already(source, line)) + source
            for name, source in self._with_preamble.items()
        }
        return saved if len(saved) > 1 else saved["default"]

    @cached_property
    def _with_preamble(self) -> dict[str, str]:
        return {name: preamble(self.fallbacks) + source for name, source in self.sources.items()}


def _with_image_parts(message: Message) -> Message:
    """Gives a message with images its content as typed parts, as a client would send it."""
    if PLACE not in message["content"]:
        return message
    fields = {key: value for key, value in message.items() if key != "images"}
    return fields | {"content": as_parts(message["content"])}


def _with_aliases(message: Message) -> Message:
    """Copies a message's reasoning to the other names under which templates look for it."""
    reasoning = message.get("reasoning_content")
    return message | {"thinking": reasoning, "reasoning": reasoning} if reasoning else message


def _parse_option(option: str) -> tuple[str, Any]:
    """Parses `NAME=VALUE`. The value is JSON, or else text."""
    name, equals, text = (part.strip() for part in option.partition("="))
    if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        cause = f"`--template-option {option}` is not NAME=VALUE"
        raise input_error(cause, "write it like `--template-option enable_thinking=false`")
    constants = {"true": True, "false": False, "none": None}
    if text.lower() in constants:
        return name, constants[text.lower()]
    try:
        return name, json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return name, text


def _default_line(name: str, value: Any) -> str:
    """Returns the line of Jinja that sets an option's default."""
    if name == "enable_thinking" and value is False:
        return _THINKING_OFF
    setting = f"{{%- set {name} = {_jinja_literal(value)} %}}"
    return f"{{%- if {name} is not defined %}}{setting}{{%- endif %}}{{#- trainready: option #}}\n"


def _sets_already(source: str, line: str) -> bool:
    """Returns whether this line is the first in the source to set its option."""
    return line in source and source.find(line) == source.find(line.partition(" = ")[0])


def _jinja_literal(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_jinja_literal, value)) + "]"
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items())
            + " }"
        )
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
