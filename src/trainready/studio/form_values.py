"""Parses the training form's fields as `train` parses its flags, and refuses what has two readings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict

from msgspec.structs import replace

from trainready.core.errors import BadInput
from trainready.train.options import SPECS, UNITS, Mode, Spec, Values, checked, flag, shown, spec_of

CORRECT_IT = "correct it, or clear it for the default"
# In much of the world, `1.000` is a thousand.
GROUPED_DIGITS = re.compile(r"\+?([1-9]\d{0,2})\.(\d{3})(?![\de])(.*)", re.IGNORECASE)

Problems = dict[str, BadInput]
"""What is wrong with each field, by its option's name."""


def lines(text: str) -> list[str]:
    """Splits the field of a repeatable option, which has one value a line."""
    return [line.strip() for line in text.split("\n") if line.strip()]


def as_text(name: str, value: object) -> str:
    """Returns an option's value as the form takes it. A repeatable option has one value a line."""
    if isinstance(value, tuple):
        return "\n".join(as_text(name, each) for each in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    if isinstance(value, int) and value and SPECS[name].option.metavar == "SIZE":
        for unit in ("GiB", "GB", "MiB", "MB"):
            if value % UNITS[unit.lower()] == 0:
                return f"{value // UNITS[unit.lower()]}{unit}"
    return "" if value is None else str(value)


def parse_fields(typed: Mapping[str, str]) -> tuple[Values, Problems]:
    """Returns the values of the valid fields, and the problems of the others. Blank fields are in neither."""
    values: Values = {}
    problems: Problems = {}
    for key, text in typed.items():
        if not text.strip():
            continue
        spec = spec_of(key, "the form")
        if spec.name in asdict(Mode()):  # the page overwrites no run
            continue
        try:
            values[spec.name] = _parse(spec, text)
        except BadInput as error:
            problems[spec.name] = error
    if "epochs" in values and "max_steps" in values:
        message = "`--epochs` and `--max-steps` both set the length of the run"
        problems["max_steps"] = BadInput(message, hint="clear one of them")
    if 0 < len(values.get("data_weights", ())) < len(lines(typed.get("data", ""))):
        problems["data_weights"] = BadInput("a source has no weight", hint="give each one, or clear them all")
    return values, problems


def _parse(spec: Spec, text: str) -> object:
    if spec.kind not in (int, float):
        return checked(spec, lines(text) if spec.many else text, f"`{flag(spec.name)}`", CORRECT_IT)
    if spec.many:  # each line is a field of its own, so its comma separates nothing
        return tuple(_number(replace(spec, many=False), line) for line in lines(text))
    return _number(spec, text.strip())


def _number(spec: Spec, text: str) -> object:
    label = f"`{flag(spec.name)}`"
    if found := GROUPED_DIGITS.fullmatch(text):
        whole, digits, unit = found.groups()
        as_thousands = f"{whole}{digits}{unit}"
        as_decimal = f"{whole}.{digits}".rstrip("0").rstrip(".") + unit
        if _is_valid(spec, as_thousands):
            readings = [as_thousands]
            if _is_valid(spec, as_decimal):
                # A fourth digit makes the point a decimal one.
                readings.append(as_decimal if as_decimal != text else f"{whole}.{digits}0{unit}")
            hint = "write " + " or ".join(f"`{reading}`" for reading in readings)
            raise BadInput(
                f"{label} is ambiguous: the point in `{shown(text)}` may separate thousands", hint=hint
            )
    return checked(spec, text, label, CORRECT_IT)


def _is_valid(spec: Spec, text: str) -> bool:
    try:
        checked(spec, text, "")
    except BadInput:
        return False
    return True
