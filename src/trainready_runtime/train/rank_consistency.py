"""What the machines of one run must have in common. With anything else they would drift apart, or crash."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import RunPlan
from trainready_runtime.core.settings import Settings

Terms = Mapping[str, Any]
"""Values by their options' names."""


def asked(settings: Settings, *, dry_run: bool) -> Terms:
    shared = (each.name for each in fields(Settings) if not each.metadata["option"].local)
    terms = {name: getattr(settings, name) for name in shared}
    return terms | {"reward": tuple(PurePath(each).name for each in settings.reward), "dry_run": dry_run}


def found(plan: RunPlan, validation_fingerprint: str) -> Terms:
    """What each machine has behind its own paths, or has chosen for itself."""
    held = plan["validation_examples"]
    return {
        "model": f"a {plan['model_type']} of {plan['parameters']:,} parameters",
        "validation_data": f"{held} examples ({validation_fingerprint})" if held else None,
        "precision": plan["precision"],
        "parallel": plan["parallel"],
    }


def require_same(machines: Sequence[tuple[int, Terms]]) -> None:
    """Each process gives its machine's number and its terms."""
    (first, ours), *others = machines
    for number, theirs in others:
        differences = [
            f"`--{name.replace('_', '-')}` is {_shown(value)} on machine {first} "
            f"and {_shown(theirs.get(name))} on machine {number}"
            for name, value in ours.items()
            if theirs.get(name) != value
        ]
        if differences:
            hint = "give every machine the same options, as with one `--config` file"
            raise Failure(f"the machines differ: {'; '.join(differences)}", blame="input", hint=hint)


def _shown(value: object) -> str:
    if value is None or value == ():
        return "not set"
    return ",".join(value) if isinstance(value, tuple) else str(value)
