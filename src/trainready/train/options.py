"""What each option of `train` takes. Flags and config files both come through here, as text."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from msgspec import Struct

from trainready.core.errors import BadInput
from trainready_runtime.core.settings import Option, Settings, Sources, option

Raw = str | list[str] | dict[str, str]
Values = dict[str, Any]
"""Checked values by their options' names; only those that were given."""

HELP = "`trainready train --help` lists what it takes"
ALIASES = {"lr": "learning_rate"}
# Only ever suggested, since other trainers' options do not always mean quite the same.
NAMES_ELSEWHERE = {
    "r": "rank", "lora_r": "rank", "target_modules": "targets", "dataset": "data", "dataset_name": "data",
    "train_file": "data", "lr_scheduler_type": "schedule", "load_in_4bit": "four_bit", "bf16": "precision",
    "fp16": "precision", "gradient_checkpointing": "recompute", "save_steps": "save_every",
    "eval_steps": "validate_every", "gradient_accumulation_steps": "batch_size",
}  # fmt: skip
EMPTY_LISTS = {"targets": "all-linear", "report_to": "none"}  # as PEFT and transformers spell the default
SOURCES = ("data", "validation_data")
UNSPLIT = (*SOURCES, "reward", "template_option")  # a path, a pattern or a value may hold commas
TRUTHS = {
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
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
} | {"": 1, "b": 1}


@dataclass(frozen=True)
class Mode:
    """The options that concern one command, and are not stored with the run."""

    dry_run: bool = option(False, "this command", "show the examples and the expected memory; do not train")
    resume: bool = option(False, "this command", "go on with the run in the output folder")
    overwrite: bool = option(False, "this command", "replace the run in the output folder")


class Spec(Struct, frozen=True):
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


def shown(value: object) -> str:
    text = ",".join(value) if isinstance(value, tuple) else str(value)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _plain(key: str) -> str:
    name = re.sub(r"[-\s]", "_", key.strip().lower()).lstrip("_")
    return ALIASES.get(name, name)


def nearest_option(key: str, others: Sequence[str] = ()) -> str | None:
    name = _plain(key)
    contained = [known for known in SPECS if f"_{known}_" in f"_{name}_"]  # as in `lora_rank`
    close = difflib.get_close_matches(name[:100], [*SPECS, *others], 1)
    return NAMES_ELSEWHERE.get(name) or max(contained, key=len, default=None) or next(iter(close), None)


def spec_of(key: str, where: str) -> Spec:
    if spec := SPECS.get(_plain(key)):
        return spec
    nearest = nearest_option(key)
    hint = f"did you mean `{nearest}`?" if nearest else f"the keys are the flags, with no sections: {HELP}"
    raise BadInput(f"{where}: there is no option `{shown(key)}`", hint=hint)


def checked(spec: Spec, raw: Raw, label: str) -> object:
    """`label` names the value's place in an error: a flag, or a file's line and key."""
    try:
        if spec.many:
            items = _items(spec, raw)
            if spec.name in SOURCES:
                return _sources(spec, items)
            if [item.strip().lower().replace("_", "-") for item in items] == [EMPTY_LISTS.get(spec.name)]:
                return ()
            return tuple(dict.fromkeys(_one(spec, item) for item in items))
        if not isinstance(raw, str):
            raise ValueError("takes a single value")
        return _one(spec, raw)
    except ValueError as error:
        raise BadInput(f"{label} {error}", hint=HELP) from None


def _sources(spec: Spec, items: list[str]) -> Sources:
    if not items:
        raise ValueError("is empty")
    sources = tuple(_one(spec, item) for item in items)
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


def _one(spec: Spec, text: str) -> object:
    text = text.strip()
    if not text:
        raise ValueError("is empty")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("is not valid text")
    if spec.kind in (int, float):
        return _number(spec, text)
    if spec.kind is bool or spec.choices:
        known = {choice: choice for choice in spec.choices} or TRUTHS
        if (word := text.lower().replace("_", "-")) not in known:
            raise ValueError(f"takes {' or '.join(spec.choices or ('true', 'false'))}, not `{shown(text)}`")
        return known[word]
    if "=" in (spec.option.metavar or ""):
        role, _, name = map(str.strip, text.partition("="))
        if not role or not name:
            raise ValueError(f"takes {spec.option.metavar}, not `{shown(text)}`")
        return f"{role.lower() if spec.name == 'columns' else role}={name}"
    return text


def _number(spec: Spec, text: str) -> float:
    least = -math.inf if spec.option.least is None else spec.option.least
    most = math.inf if spec.option.most is None else spec.option.most
    is_size = spec.option.metavar == "SIZE"
    is_percentage = spec.option.metavar == "SHARE" and text.endswith("%")
    # A decimal comma, where it cannot be one between thousands.
    plain = text.replace(",", ".") if re.match(r"0,|\d+,\d{1,2}(?!\d)", text) else text
    try:
        number = _bytes(plain) if is_size else _share(plain) if is_percentage else float(plain)
    except (ValueError, OverflowError):
        number = math.nan
    if math.isfinite(number) and least <= number <= most and spec.kind(number) == number:
        return int(number) if spec.kind is int else number
    kind = "a whole number" if spec.kind is int else "a number"
    wanted = "a size such as 6GiB or 500MiB" if is_size else f"{kind} from {least:.12g} to {most:.12g}"
    wanted = "a percentage from 0 to below 100" if is_percentage else wanted
    raise ValueError(f"takes {wanted}, not `{shown(text)}`")


def _share(percentage: str) -> float:
    share = float(f"{percentage[:-1].strip()}e-2")  # exactly the number that `0.07` is
    return share if share < 1 else math.nan  # from 1 up it would be a count


def _bytes(text: str) -> float:
    digits = text.lower().rstrip("kmgtib")
    return round(float(digits) * UNITS.get(text.lower()[len(digits) :], math.nan))
