"""Reads `--config`: a YAML or TOML file whose keys are the names of the flags."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli
import yaml

from trainready.core.errors import BadInput
from trainready.train.options import Raw, Values, checked, shown, spec_of

MAX_BYTES = 2**16  # a file with every option, and a comment for each, takes under 8 KiB
TOO_LARGE = f"it is larger than {MAX_BYTES // 1024} KiB"
TOO_DEEP = "it is nested too deeply"
YAML_NULLS = ("", "~", "null", "Null", "NULL")
YAML_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}

Entry = tuple[int, str, object]
"""A top-level key's line number, the key, and its value."""


class Malformed(Exception):
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def read_config(name: str) -> Values:
    try:
        with Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise BadInput(f"cannot read {name}: {reason}", hint="`--config` takes a YAML or TOML file") from None
    return parse_config(content, name)


def parse_config(content: bytes, name: str) -> Values:
    """Returns the checked values of the options in a config file. `name` decides its format."""
    is_toml = name.lower().endswith(".toml")
    try:
        if len(content) > MAX_BYTES:
            raise Malformed(TOO_LARGE)
        parsed = _parse_toml(content) if is_toml else _parse_yaml(content)
        entries = [(line, key, _as_raw(value, line)) for line, key, value in parsed]
    except Malformed as error:
        where = f"{name}, line {error.line}" if error.line else name
        example = 'model = "NAME"' if is_toml else "model: NAME"
        hint = (
            f"a config is UTF-8 text with one option a line, such as `{example}`; TOML's name ends in .toml"
        )
        raise BadInput(f"cannot read {where}: {error}", hint=hint) from None
    values: Values = {}
    lines: dict[str, int] = {}
    for line, key, raw in entries:
        where = f"{name}, line {line}"
        spec = spec_of(key, where)
        if spec.name in lines:
            message = f"{where}: `{spec.name}` is already set on line {lines[spec.name]}"
            raise BadInput(message, hint="remove one of the two")
        lines[spec.name] = line
        if raw is not None and raw != "":  # TOML has no null
            values[spec.name] = checked(spec, raw, f"{where}: `{key}`")
    return values


class _Key(str):
    """A YAML key that remembers its line."""

    line: int


class _Loader(yaml.BaseLoader):
    """Loads scalars as text, so that `2e-4` and `no` reach their option as typed."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag not in YAML_TAGS:  # BaseLoader would ignore the tag of `!env NAME`
            raise Malformed("a plain word or number was expected", node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value in YAML_NULLS:
            return None
        return super().construct_object(node, deep)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses duplicate keys, of which PyYAML would keep the last."""
        mapping = {}
        for key_node, value_node in node.value:
            key = _Key(self.construct_scalar(key_node))
            key.line = key_node.start_mark.line + 1
            if key in mapping:
                raise Malformed(f"`{shown(key)}` is set twice", key.line)
            mapping[key] = self.construct_object(value_node, deep)
        return mapping


def _parse_yaml(content: bytes) -> list[Entry]:
    try:
        document = yaml.load(content, _Loader)
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except yaml.MarkedYAMLError as error:
        context = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise Malformed(f"{error.problem}{context}", line) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Malformed(str(error).partition("\n")[0]) from None
    if document is None:
        return []
    if not isinstance(document, dict):
        raise Malformed("`key: value` was expected")
    return [(key.line, str(key), value) for key, value in document.items()]


def _parse_toml(content: bytes) -> list[Entry]:
    try:
        text = content.decode("utf-8-sig")
        table = tomli.loads(text)
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except tomli.TOMLDecodeError as error:
        raise Malformed(error.msg, error.lineno) from None
    except ValueError as error:
        raise Malformed(str(error)) from None
    return [(_toml_line(text, key), key, value) for key, value in table.items()]


def _toml_line(text: str, key: str) -> int:
    """Returns the line on which a top-level key is set, which tomli does not report."""
    match = re.search(rf"""^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text, re.MULTILINE)
    return text.count("\n", 0, match.start()) + 1 if match else 1


def _as_raw(value: object, line: int) -> Raw | None:
    """Converts a value to text, a list of texts or a mapping of texts, as a flag would give it."""
    if value is None:
        return None
    if isinstance(value, dict):
        return dict(zip(map(str, value), _as_texts(value.values(), line), strict=True))
    if isinstance(value, list):
        return _as_texts((item for item in value if item is not None), line)
    return _as_text(value, line)


def _as_texts(values: Iterable[object], line: int) -> list[str]:
    texts = [_as_text(value, line) for value in values]
    if sum(map(len, texts)) > MAX_BYTES:  # YAML's aliases can repeat a long text many times
        raise Malformed(f"{TOO_LARGE} once its aliases are expanded", line)
    return texts


def _as_text(value: object, line: int) -> str:
    if isinstance(value, dict | list):
        raise Malformed(TOO_DEEP, line)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and value.bit_length() > 64:
        raise Malformed("the number is too large", line)
    return "" if value is None else str(value)
