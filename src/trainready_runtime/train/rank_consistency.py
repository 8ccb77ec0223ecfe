"""Checks that all machines of a run have the same options. Otherwise they would drift apart, or crash."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import RunPlan
from trainready_runtime.core.settings import Settings

Options = Mapping[str, Any]
"""Values by their options' names."""


def requested(settings: Settings, *, dry_run: bool) -> Options:
    """Returns the options that the user must give alike on every machine."""
    shared = (each.name for each in fields(Settings) if not each.metadata["option"].local)
    options = {name: getattr(settings, name) for name in shared}
    return options | {"reward": tuple(PurePath(each).name for each in settings.reward), "dry_run": dry_run}


def resolved(plan: RunPlan, validation_fingerprint: str) -> Options:
    """Returns what this machine found behind its own paths, or chose by default."""
    held_out = plan["validation_examples"]
    return {
        "model": f"a {plan['model_type']} of {plan['parameters']:,} parameters",
        "validation_data": f"{held_out} examples ({validation_fingerprint})" if held_out else None,
        "precision": plan["precision"],
        "parallel": plan["parallel"],
    }


def require_same(machines: Sequence[tuple[int, Options]]) -> None:
    """Raises unless all ranks agree. Each item is a rank's `--node-rank` and its options."""
    (first, ours), *others = machines
    for number, theirs in others:
        differences = [
            f"`--{name.replace('_', '-')}` is {_format_value(value)} on machine {first} "
            f"and {_format_value(theirs.get(name))} on machine {number}"
            for name, value in ours.items()
            if theirs.get(name) != value
        ]
        if differences:
            hint = "give every machine the same options, as with one `--config` file"
            raise Failure(f"the machines differ: {'; '.join(differences)}", blame="input", hint=hint)


def _format_value(value: object) -> str:
    if value is None or value == ():
        return "not set"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
