"""Describes a run's settings: for reading, for the Train form, and as a command."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainready.core.text import command_line
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.form_values import as_text
from trainready.studio.train_form import PATHS, argv_of
from trainready.train.conflicts import METHODS_OF
from trainready.train.folder import RunRecord
from trainready.train.options import SPECS, Values
from trainready_runtime.core.settings import Settings

PLAN_KEYS = {"max_steps": "steps"}  # the plan has most of its choices under the option's own name


def describe(record: RunRecord, path: Path, places: AllowedFolders) -> dict[str, Any]:
    """Returns each option that the run's method uses, and the command that trains such a run."""
    values = _values(record.settings, path, places)
    given = {name: value for name, value in values.items() if value != SPECS[name].default}
    options = [
        {
            "name": name,
            "group": SPECS[name].option.group,
            "text": as_text(name, value),
            "is_default": name not in given,
            "chosen": record.plan.get(PLAN_KEYS.get(name, name)) if value is None else None,
        }
        for name, value in values.items()
    ]
    return {"options": options, "command": command_line(argv_of(given))}


def _values(settings: Settings, path: Path, places: AllowedFolders) -> Values:
    values = asdict(settings) | {"output": str(path)}  # the folder may have been moved
    if settings.max_steps:  # a terminal takes both, and then ignores the epochs
        values["epochs"] = None
    return {
        name: _shortened(value, places) if name in PATHS else value
        for name, value in values.items()
        if name not in METHODS_OF or settings.method in METHODS_OF[name]
    }


def _shortened(value: Any, places: AllowedFolders) -> Any:
    if isinstance(value, tuple):
        return tuple(_shortened(each, places) for each in value)
    return places.short(Path(value)) if value and Path(value).is_absolute() else value
