"""What is to be exported: a run, a checkpoint, anyone's adapter or model folder, or a Hub model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.core.text import command_line
from trainready.export import base_model
from trainready.train.folder import Folder, RunRecord
from trainready.train.paths import HUB_NAME
from trainready_runtime.core.protocol import ExportSource

SOURCE_HINT = "give the `--output` folder of a run, or a folder with a model or a PEFT adapter"


class SourceModel(Struct, frozen=True):
    name: str  # for the files that are made of it
    folder: Path | None  # None on the Hub
    parts: ExportSource
    run: RunRecord | None = None
    is_checkpoint: bool = False
    base_fingerprint: str | None = None  # of a local base model, as it was in training
    warning: str | None = None

    @property
    def base(self) -> str | None:
        """The model that its training started from."""
        return self.parts["model"] if self.parts["adapter"] else self.parts["origin"]

    def untrained(self) -> SourceModel:
        """That model, with this one's tokenizer and chat template."""
        if not self.base:
            message = f"{self.folder or self.parts['model']} is no run or adapter, so it has no base model"
            raise BadInput(message, hint=SOURCE_HINT)
        if self.folder and not self.parts["adapter"]:  # an adapter's base was checked as it was found
            base_model.require_unchanged(self.base, self.base_fingerprint, self.folder, is_adapter=False)
        parts: ExportSource = {**self.parts, "model": self.base, "adapter": None, "origin": None}
        return SourceModel(Path(self.base).name, self.folder, parts)


def find_source(text: str, base: str | None = None, *, trust_remote_code: bool = False) -> SourceModel:
    folder = expanded(text)
    parts = ExportSource(
        model=text, revision=None, adapter=None, origin=None, tokenizer=None, chat=False, template=None,
        trust_remote_code=trust_remote_code,
    )  # fmt: skip
    is_adapter = (folder / "adapter_config.json").is_file()
    if base is not None and not is_adapter and folder.exists():
        raise BadInput(f"`--base` is for an adapter, and {folder} holds none", hint="leave `--base` out")
    if not folder.exists() and base is None and "/" in text and HUB_NAME.fullmatch(text):
        return SourceModel(folder.name, None, parts)
    if not folder.is_dir():
        raise BadInput(f"{folder} {'is a file' if folder.exists() else 'does not exist'}", hint=SOURCE_HINT)
    is_checkpoint = (folder / "checkpoint.json").is_file() and folder.parent.name == "checkpoints"
    home = folder.parents[1] if is_checkpoint else folder
    run = _record(home)
    fingerprint = _read(folder / "checkpoint.json").get("model_fingerprint")
    fingerprint = fingerprint or base_model.recorded_fingerprint(folder, run)
    warning = None
    if is_adapter:
        parts["adapter"] = str(folder)
        parts["model"], parts["revision"] = _base_of(folder, base)
        if base is None and fingerprint:
            base_model.require_unchanged(parts["model"], fingerprint, folder, is_adapter=True)
        elif base is None and run:
            warning = base_model.doubt_about_unrecorded(parts["model"], folder)
        elif run or fingerprint:
            warning = base_model.doubt_about_chosen(
                parts["model"], run.settings.model if run else None, fingerprint
            )
        if base is not None and warning:
            fingerprint = None  # an exported adapter then names the chosen base
    elif (folder / "config.json").is_file():
        parts["model"] = str(folder)
        if run:
            parts["origin"], parts["revision"] = run.settings.model, run.plan.get("model_revision")
    elif newest := max(folder.glob("checkpoints/step-*/checkpoint.json"), default=None):
        hint = f"finish it with `trainready train --resume`, or give its newest checkpoint, {newest.parent}"
        raise BadInput(f"the run in {folder} has not finished", hint=hint)
    else:
        raise BadInput(f"{folder} holds no model and no adapter", hint=SOURCE_HINT)

    if beside := next((each for each in (folder, home) if (each / "tokenizer_config.json").is_file()), None):
        parts["tokenizer"] = str(beside)
    elif run:
        parts["chat"] = run.plan.get("data", {}).get("template", "none") != "none"
        parts["template"] = run.settings.chat_template
    name = f"{home.name}-{folder.name}" if is_checkpoint else folder.name
    return SourceModel(name, folder, parts, run, is_checkpoint, fingerprint, warning)


def expanded(text: str) -> Path:
    try:
        return Path(text).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"cannot use {text[:200]!r}: {error}", hint="check the path") from None


def _record(folder: Path) -> RunRecord | None:
    """Other trainers write a `run.json` too."""
    return Folder(folder).record() if "attempt" in _read(folder / "run.json") else None


def _base_of(adapter: Path, given: str | None) -> tuple[str, str | None]:
    config = _read(adapter / "adapter_config.json")
    if "peft_type" not in config:
        raise BadInput(f"{adapter / 'adapter_config.json'} is damaged", hint="restore it from a checkpoint")
    if not any(adapter.glob("adapter_model.*")):
        raise BadInput(f"{adapter} lacks `adapter_model.safetensors`", hint="copy the whole folder")
    name = config.get("base_model_name_or_path") if given is None else given
    command = command_line(["export", str(adapter), "--base", "NAME"])
    hint = f"name the model that it was trained on: `{command}`. `chat` and `serve` take the exported file"
    if not name or not isinstance(name, str):
        raise BadInput(f"the adapter in {adapter} names no base model", hint=hint)
    if expanded(name).is_dir():
        return str(expanded(name)), None
    if not HUB_NAME.fullmatch(name):
        raise BadInput(f"the adapter's base model, {name}, is not there", hint=hint)
    return name, config.get("revision") if name == config.get("base_model_name_or_path") else None


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, RecursionError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}
