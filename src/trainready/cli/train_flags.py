"""The flags of `train`, one for each of its options."""

from __future__ import annotations

import argparse
from typing import Any

from trainready.train.options import ALIASES, SPECS, Spec, Values, checked, flag, nearest_option


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model NAME --data FILE --output DIR [options]"
    parser.add_argument("--config", metavar="FILE", help="YAML or TOML with these options as keys; flags win")
    titles = dict.fromkeys(SPECS[name].option.group for name in ("model", "dry_run", *SPECS))
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, spec in SPECS.items():
        flags = [flag(name), *(flag(alias) for alias, meant in ALIASES.items() if meant == name)]
        groups[spec.option.group].add_argument(*flags, help=_help(spec), **_how(spec))


def nearest_flag(unknown: str) -> str | None:
    name = nearest_option(unknown, ("config", "json", "help"))
    return flag(name) if name else None


def _help(spec: Spec) -> str:
    default = f"{spec.default:g}" if isinstance(spec.default, float) else spec.default
    notes = ["repeatable"] if spec.many else []
    if spec.kind is not bool and default not in (None, "", ()):
        notes.append(f"default: {default}")
    return spec.option.help.replace("%", "%%") + "".join(f" ({note})" for note in notes)


def _how(spec: Spec) -> dict[str, Any]:
    if spec.kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    metavar = spec.option.metavar or "{" + ",".join(spec.choices) + "}"
    return {"action": "append" if spec.many else "store", "metavar": metavar}


def given_flags(arguments: argparse.Namespace) -> Values:
    return {
        name: raw if isinstance(raw, bool) else checked(spec, raw, f"`{flag(name)}`")
        for name, spec in SPECS.items()
        if (raw := getattr(arguments, name)) is not None
    }
