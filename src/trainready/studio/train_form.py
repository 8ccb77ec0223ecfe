"""Turns the training form into `train`'s arguments, and checks that every path is in an allowed folder."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput
from trainready.studio import stamps
from trainready.studio.allowed_folders import AllowedFolders
from trainready.studio.form_values import Problems, as_text, parse_fields
from trainready.train import paths as run_places
from trainready.train.conflicts import METHODS_OF
from trainready.train.folder import Folder
from trainready.train.options import SPECS, Mode, Values, flag
from trainready.train.request import TrainRequest, make_request, require_free, require_ours
from trainready_runtime.core.settings import Settings, each_source

PATHS = ("model", "from_adapter", "data", "output", "validation_data", "chat_template", "reward")
ADAPTER_SHAPE = ("rank", "alpha", "targets", "rslora")


def form() -> list[dict[str, Any]]:
    """Returns a description of each training option, from which the page builds the form."""
    return [
        {
            "name": name,
            "group": spec.option.group,
            "help": spec.option.help,
            "default": spec.default,
            "choices": ("yes", "no") if spec.kind is bool else spec.choices,
            "many": spec.many,
            "methods": METHODS_OF.get(name),
        }
        for name, spec in SPECS.items()
        if name not in asdict(Mode())
    ]


def unused(folder: Path, stem: str, ending: str = "") -> Path:
    """Returns a path in `folder` that does not exist yet, adding `-2`, `-3` and so on to the stem."""
    path, count = folder / f"{stem}{ending}", 1
    while os.path.lexists(path):
        count += 1
        path = folder / f"{stem}-{count}{ending}"
    return path


def argv_of(values: Values) -> list[str]:
    """Returns the arguments of the `train` command that has these options."""
    argv = ["train"]
    for name in filter(values.__contains__, SPECS):
        value = values[name]
        if isinstance(value, bool):
            argv.append(flag(name if value else f"no_{name}"))
            continue
        for each in _as_tuple(value):
            text = as_text(name, each)
            argv += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return argv


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def inherited(settings: Settings) -> dict[str, Any]:
    """Returns the settings that an earlier stage's adapter decides, in place of their defaults."""
    if not settings.from_adapter or settings.method == "full":
        return {}
    return {name: getattr(settings, name) for name in ADAPTER_SHAPE}


def _require_new(request: TrainRequest, folder: Folder) -> None:
    """Refuses an output folder that is taken. `train`'s own advice is about flags that the page lacks."""
    try:
        require_ours(request, folder)
        require_free(request, folder)
    except BadInput as error:
        hint = "give `--output` another folder, or clear it for a new one"
        raise BadInput(error.message, hint=hint) from None


class TrainForm:
    def __init__(self, places: AllowedFolders) -> None:
        self.places = places

    def check(self, typed: Mapping[str, str]) -> tuple[Values, Problems]:
        """Returns the values of the form's non-blank fields, and what is wrong with each field by itself."""
        values, problems = parse_fields(typed)
        for name in filter(values.__contains__, PATHS):
            try:
                self._require_inside(values[name])
            except BadInput as error:
                problems[name] = error
        return values, problems

    def values(self, typed: Mapping[str, str]) -> Values:
        """Returns the values of the form's non-blank fields, or raises the first problem."""
        values, problems = parse_fields(typed)
        if problems:
            raise next(iter(problems.values()))
        return values

    def _require_inside(self, value: str | tuple[str, ...]) -> None:
        for text in _as_tuple(value):
            self.places.inside(text)

    def source(self, text: str) -> str:
        """Returns a data source's full path, or its name if it is on the Hub."""
        self._require_inside(self.values({"data": text})["data"])
        (source,) = each_source(run_places.located(Settings(data=text)).data)
        if Path(source).is_absolute():
            self.places.tree_inside(source)
        return source

    def request(self, values: Values) -> TrainRequest:
        """Validates the values and their paths, and returns `train`'s request."""
        for name in filter(values.__contains__, PATHS):  # before anything says whether such a file exists
            self._require_inside(values[name])
        request = make_request(values)
        outputs = [Path(request.settings.output)] if request.settings.output else []
        for path in run_places.local_inputs(request.settings) + outputs:
            self.places.tree_inside(path)
        return request

    def preview(self, typed: Mapping[str, str]) -> list[str]:
        """Returns the arguments of a dry run."""
        values = self._dry_run_values(typed)
        self.request(values)
        return argv_of(values)

    def stamp(self, settings: Settings) -> stamps.DataStamp:
        """Returns a stamp of what a dry run depends on: the settings, their files and the environment."""
        return stamps.data_stamp(
            run_places.local_inputs(settings), settings, stamps.environment_stamp(self.places.home)
        )

    def _dry_run_values(self, typed: Mapping[str, str]) -> Values:
        return self.values({**typed, "output": ""}) | {"dry_run": True}

    def dry_run_settings(self, typed: Mapping[str, str]) -> Settings:
        return self.request(self._dry_run_values(typed)).settings

    def training(self, typed: Mapping[str, str]) -> tuple[list[str], Path]:
        """Returns the arguments and the output folder of a run, choosing a folder if the form names none."""
        values = self.values(typed)
        if "output" not in values and {"model", "data"} <= values.keys():
            data = each_source(values["data"])[0]
            stem = f"{Path(values['model']).name}-{Path(data).name.partition('.')[0]}"
            folder = unused(
                self.places.folders[0] / "runs", re.sub(r"[^\w.-]+", "-", stem.lower())[:80].strip("-.")
            )
            values["output"] = self.places.short(folder)
        request = self.request(values)
        if folder_of_run := request.folder:
            _require_new(request, folder_of_run)
        return argv_of(values), Path(request.settings.output)
