"""Validates keyword arguments as `train` validates its flags, and names them as keywords in messages."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from trainready.core.errors import BadInput
from trainready.train.options import SPECS, Raw, Values, checked, spec_of

REFERENCE = "docs/reference/python-api.md describes the options"
_OF_EVALUATE = ("against", "base", "samples")  # arguments that are not settings
_QUOTED_FLAGS = re.compile(r"`(--[^`]+)`")


def checked_options(options: Mapping[str, object]) -> Values:
    """Returns the validated values by the settings' names. None counts as not given."""
    values: Values = {}
    for key, value in options.items():
        spec = spec_of(key, "trainready", hint=REFERENCE)
        if spec.name == "add_tokens" and isinstance(value, list | tuple | set):
            _require_whole_tokens(value)
        if value is not None:
            values[spec.name] = checked(spec, _as_text(key, value), f"`{key}`", hint=REFERENCE)
    return values


def _require_whole_tokens(tokens: Iterable[object]) -> None:
    """Refuses a token that the option's parser would split or trim."""
    for token in map(str, tokens):
        if "," in token or token != token.strip():
            hint = "a token cannot contain a comma, or start or end with white space"
            raise BadInput(f"`add_tokens` cannot add {token!r}", hint=hint)


def _as_text(key: str, value: object) -> Raw:
    """Spells a value as a config file would."""
    if isinstance(value, Mapping):
        return {str(name): _scalar_text(key, each) for name, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_scalar_text(key, each) for each in value]
    return _scalar_text(key, value)


def _scalar_text(key: str, value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if value is None or isinstance(value, bool | list | dict):
        return json.dumps(value, default=str)
    if hasattr(value, "__float__"):  # numpy's numbers too
        return str(value)
    raise BadInput(f"`{key}` cannot be a `{type(value).__name__}`", hint=REFERENCE)


def with_keywords(message: str) -> str:
    """Respells the flags that a message quotes: `--method qlora --no-fp8` is `method="qlora", fp8=False`.

    The messages are shared with the command line. A quoted command, which does not start with a flag, stays.
    """
    return _QUOTED_FLAGS.sub(lambda quoted: f"`{keywords(quoted[1].split()) or quoted[1]}`", message)


def keywords(argv: Sequence[str]) -> str | None:
    """Returns the keyword arguments that mean the same as these flags, or None if one is not an option."""
    groups: list[list[str]] = []
    for word in argv:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    spelled = [_keyword(flag, " ".join(words)) for flag, *words in groups]
    return ", ".join(filter(None, spelled)) if all(spelled) else None


def _keyword(flag: str, value: str) -> str | None:
    name = flag.removeprefix("--").replace("-", "_")
    if name in _OF_EVALUATE and not value:
        return name
    if name not in SPECS:
        negated = name.removeprefix("no_")
        return f"{negated}=False" if negated in SPECS else None
    if SPECS[name].kind is bool:
        return f"{name}=True"
    if not value:
        return name
    value = value.strip("'")
    is_number = SPECS[name].kind is not str and re.fullmatch(r"[\d.e+-]+|[A-Z]+", value)
    return f"{name}={value if is_number else json.dumps(value, ensure_ascii=False)}"
