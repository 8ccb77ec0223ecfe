"""Parses and validates the values of `train`'s options. Flags and config files both arrive here as text."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from msgspec import Struct

from trainready.core.errors import BadInput, Hint
from trainready.train import external_names
from trainready_runtime.core.settings import Option, Settings, Sources, option

Raw = str | list[str] | dict[str, str]
Values = dict[str, Any]
"""The validated values of the options that were given, by name."""

HELP = "`trainready train --help` lists the options"
ALIASES = {"lr": "learning_rate"}
EMPTY_LISTS = {"targets": "all-linear", "report_to": "none"}  # as PEFT and transformers spell the default
SOURCES = ("data", "validation_data")
UNSPLIT = (*SOURCES, "reward", "template_option")  # a path, a pattern or a value may hold commas
BOOLEANS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
UNITS = {
    "": 1, "b": 1,
    "k": 2**10, "ki": 2**10, "kib": 2**10, "kb": 10**3,
    "m": 2**20, "mi": 2**20, "mib": 2**20, "mb": 10**6,
    "g": 2**30, "gi": 2**30, "gib": 2**30, "gb": 10**9,
    "t": 2**40, "ti": 2**40, "tib": 2**40, "tb": 10**12,
}  # fmt: skip


@dataclass(frozen=True)
class Mode:
    """The options that concern one command, and are not stored with the run."""

    dry_run: bool = option(False, "Preview and resume", "Show sample rows and the memory plan; do not train.")
    resume: bool = option(False, "Preview and resume", "Resume the run in the output folder.")
    overwrite: bool = option(False, "Preview and resume", "Replace the run in the output folder.")


class Spec(Struct, frozen=True):
    """One option's type, default and limits, as read from its dataclass field."""

    name: str
    kind: type  # of one value: str, int, float or bool
    choices: tuple[str, ...]
    many: bool
    default: Any
    option: Option


def _specs(table: type[Settings | Mode]) -> Iterator[Spec]:
    hints = get_type_hints(table)
    for field in fields(table):
        hint = hints[field.name]
        many = get_origin(hint) is tuple or field.name in SOURCES
        if many or type(None) in get_args(hint):
            hint = get_args(hint)[0]
        choices = get_args(hint) if get_origin(hint) is Literal else ()
        yield Spec(
            field.name, str if choices else hint, choices, many, field.default, field.metadata["option"]
        )


SPECS = {spec.name: spec for table in (Settings, Mode) for spec in _specs(table)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_argv(values: Values) -> list[str]:
    """Returns the flags that give these values."""
    argv = []
    for name, value in values.items():
        if isinstance(value, bool):
            argv.append(flag(name if value else f"no_{name}"))
            continue
        for each in value if isinstance(value, tuple) else [value]:
            argv += [flag(name), str(each)]
    return argv


def shown(value: object) -> str:
    """Returns a value for an error message, shortened if it is long."""
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _normalized(key: str) -> str:
    name = re.sub(r"[-\s]", "_", key.strip().lower()).lstrip("_")
    return ALIASES.get(name, name)


def nearest_option(key: str, others: Sequence[str] = ()) -> str | None:
    """Returns the option that an unknown key misspells or is another name for. `others` are valid too."""
    name = _normalized(key)
    if name in external_names.RENAMED:
        return external_names.RENAMED[name]
    # A looser match would offer `seed` for `deepspeed`.
    close = difflib.get_close_matches(name[:100], [*SPECS, *others], n=1, cutoff=0.75)
    return next(iter(close), None)


def external_advice(key: str) -> str | None:
    """Returns what to do instead of passing another trainer's option, if ours works differently."""
    return external_names.ADVICE.get(_normalized(key))


def spec_of(key: str, where: str, hint: str = f"the keys are the flags, with no sections: {HELP}") -> Spec:
    """Returns the option for a config file's key, or raises an error that starts with `where`."""
    if spec := SPECS.get(_normalized(key)):
        return spec
    if advice := external_advice(key):
        hint = advice
    elif nearest := nearest_option(key):
        hint = f"did you mean `{nearest}`?"
    raise BadInput(f"{where}: there is no option `{shown(key)}`", hint=hint)


def checked(spec: Spec, raw: Raw, label: str, hint: Hint = HELP) -> object:
    """Returns the parsed and validated value. Errors start with `label`: a flag, or a file's line and key."""
    try:
        if spec.many:
            items = _items(spec, raw)
            if spec.name in SOURCES:
                return _sources(spec, items)
            if [item.strip().lower().replace("_", "-") for item in items] == [EMPTY_LISTS.get(spec.name)]:
                return ()
            values = tuple(_parse_value(spec, item) for item in items)
            return values if spec.kind is float else tuple(dict.fromkeys(values))  # weights may repeat
        if not isinstance(raw, str):
            raise ValueError("takes a single value")
        return _parse_value(spec, raw)
    except ValueError as error:
        raise BadInput(f"{label} {error}", hint=hint) from None


def _sources(spec: Spec, items: list[str]) -> Sources:
    if not items:
        raise ValueError("is empty")
    sources = tuple(_parse_value(spec, item) for item in items)
    return str(sources[0]) if len(sources) == 1 else tuple(map(str, sources))


def _items(spec: Spec, raw: Raw) -> list[str]:
    if isinstance(raw, dict):
        if "=" not in (spec.option.metavar or ""):
            raise ValueError("takes a list")
        return [f"{role}={name}" for role, name in raw.items() if name]
    texts = [raw] if isinstance(raw, str) else raw
    if spec.name in UNSPLIT:
        return texts
    return [item for text in texts for item in text.split(",") if item.strip()]


def _parse_value(spec: Spec, text: str) -> object:
    text = text.strip()
    if not text:
        raise ValueError("is empty")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("is not valid text")
    if spec.kind in (int, float):
        return _number(spec, text)
    if spec.kind is bool or spec.choices:
        known = {choice: choice for choice in spec.choices} or BOOLEANS
        word = text.lower().replace("_", "-")
        if word not in known:
            raise ValueError(f"takes {' or '.join(spec.choices or ('true', 'false'))}, not `{shown(text)}`")
        return known[word]
    if "=" in (spec.option.metavar or ""):
        role, _, name = map(str.strip, text.partition("="))
        if not role or not name:
            raise ValueError(f"takes {spec.option.metavar}, not `{shown(text)}`")
        return f"{role.lower() if spec.name == 'columns' else role}={name}"
    return text


def _number(spec: Spec, text: str) -> float:
    """Returns the number that the text spells, if it is within the option's limits."""
    least = -math.inf if spec.option.least is None else spec.option.least
    most = math.inf if spec.option.most is None else spec.option.most
    parse: Callable[[str], float] = float
    if spec.option.metavar == "SIZE":
        parse, expected = _bytes, "a size such as 6GiB or 500MiB"
    elif spec.option.metavar == "FRACTION" and text.endswith("%"):
        parse, expected = _percentage, "a percentage from 0 to below 100"
    else:
        kind = "a whole number" if spec.kind is int else "a number"
        expected = f"{kind} from {least:.12g} to {most:.12g}"
    if re.match(r"[1-9]\d*,\d", text):  # `0,1` can only be a decimal comma
        raise ValueError(
            f"takes {expected}, and the comma in `{shown(text)}` is ambiguous: "
            "write a decimal point, and no thousands separator"
        )
    try:
        number = parse(text.replace("0,", "0.", 1) if text.startswith("0,") else text)
    except (ValueError, OverflowError):
        number = math.nan
    if not (math.isfinite(number) and least <= number <= most and spec.kind(number) == number):
        raise ValueError(f"takes {expected}, not `{shown(text)}`")
    return int(number) if spec.kind is int else number


def _percentage(text: str) -> float:
    fraction = float(f"{text[:-1].strip()}e-2")  # dividing 7 by 100 would not give exactly 0.07
    return fraction if fraction < 1 else math.nan  # from 1 up, it would be taken for a count


def _bytes(text: str) -> float:
    digits = text.lower().rstrip("kmgtib")
    return round(float(digits) * UNITS.get(text.lower()[len(digits) :], math.nan))
