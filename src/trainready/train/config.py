"""`--config`: a YAML or TOML file whose keys are the flags."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import tomli
import yaml

from trainready.core.errors import BadInput
from trainready.train.options import Raw, Values, checked, shown, spec_of

MAX_BYTES = 2**16  # every option, with a comment each, takes under 8 KiB
MAX_DEPTH, MAX_ALIASES = 2, 64
YAML_TAG = "tag:yaml.org,2002:"
PLAIN_TAGS = {YAML_TAG + name for name in ("str", "int", "float", "bool", "timestamp")}
TOO_DEEP = "it is nested too deeply"

Entry = tuple[int, str, Raw | None]
"""A line's number, its key and its value."""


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
    is_toml = name.lower().endswith(".toml")
    try:
        if len(content) > MAX_BYTES:
            raise Malformed(f"it is larger than {MAX_BYTES // 1024} KiB")
        entries = list(_toml(content) if is_toml else _yaml(content))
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


def _yaml(content: bytes) -> Iterator[Entry]:
    """From the nodes: nothing is constructed, and `2e-4` or `no` reach the option as they were typed."""
    try:
        _bound(content)
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        began = f" ({error.context} on line {_line(error.context_mark)})" if error.context_mark else ""
        raise Malformed(f"{error.problem}{began}", _line(error.problem_mark)) from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise Malformed(str(error).partition("\n")[0]) from None
    if root is None or root.tag == YAML_TAG + "null":
        return
    for key, node in _pairs(root):
        yield _line(key.start_mark), _scalar(key), _yaml_value(node)


def _line(mark: object) -> int:
    return int(getattr(mark, "line", -1)) + 1


def _bound(content: bytes) -> None:
    depth = aliases = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > MAX_DEPTH or aliases > MAX_ALIASES:
            problem = TOO_DEEP if depth > MAX_DEPTH else "it has too many aliases"
            raise Malformed(problem, _line(event.start_mark))


def _pairs(node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    if node.tag != YAML_TAG + "map" or not isinstance(node, yaml.MappingNode):
        raise Malformed("`key: value` was expected", _line(node.start_mark))
    return list(node.value)


def _yaml_value(node: yaml.Node) -> Raw | None:
    if node.tag == YAML_TAG + "null":
        return None
    if node.tag == YAML_TAG + "seq" and isinstance(node, yaml.SequenceNode):
        return [_scalar(item) for item in node.value if item.tag != YAML_TAG + "null"]
    if node.tag != YAML_TAG + "map":
        return _scalar(node)
    mapping: dict[str, str] = {}
    for key, value in _pairs(node):
        if (role := _scalar(key)) in mapping:
            raise Malformed(f"`{shown(role)}` is set twice", _line(key.start_mark))
        mapping[role] = "" if value.tag == YAML_TAG + "null" else _scalar(value)
    return mapping


def _scalar(node: yaml.Node) -> str:
    if node.tag not in PLAIN_TAGS or not isinstance(node, yaml.ScalarNode):
        raise Malformed("a plain word or number was expected", _line(node.start_mark))
    return str(node.value)


def _toml(content: bytes) -> Iterator[Entry]:
    try:
        text = content.decode("utf-8-sig")
        table = tomli.loads(text)
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except tomli.TOMLDecodeError as error:
        raise Malformed(error.msg, error.lineno) from None
    except ValueError as error:
        raise Malformed(str(error)) from None
    for key, value in table.items():
        found = re.search(rf"""^[ \t\[]*["']?{re.escape(key)}["']?[ \t]*[=.\]]""", text, re.MULTILINE)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        if isinstance(value, dict):
            yield line, key, {role: _toml_scalar(name, line) for role, name in value.items()}
        elif isinstance(value, list):
            yield line, key, [_toml_scalar(item, line) for item in value]
        else:
            yield line, key, _toml_scalar(value, line)


def _toml_scalar(value: object, line: int) -> str:
    if isinstance(value, dict | list):
        raise Malformed(TOO_DEEP, line)
    if isinstance(value, int) and value.bit_length() > 64:
        raise Malformed("the number is too large", line)
    return str(value).lower() if isinstance(value, bool) else str(value)
