"""Finds the model to export: a run, a checkpoint, any adapter or model folder, or a Hub model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from msgspec import Struct

from trainready.core.errors import BadInput, Command
from trainready.export import base_model
from trainready.train.folder import Folder, RunRecord
from trainready.train.paths import HUB_NAME
from trainready_runtime.core.protocol import ExportSource

SOURCE_HINT = "give the `--output` folder of a run, or a folder with a model or a PEFT adapter"


class SourceModel(Struct, frozen=True):
    """A model to export, and what is known about its training."""

    name: str  # the stem of the exported files
    folder: Path | None  # None on the Hub
    parts: ExportSource
    run: RunRecord | None = None
    is_checkpoint: bool = False
    base_fingerprint: str | None = None  # of a local base model, as it was in training
    warning: str | None = None
    is_base: bool = False  # whether it is the model that the run in `folder` started from

    @property
    def title(self) -> str:
        """What progress messages call it."""
        return f"the base model, {self.name}" if self.is_base else str(self.folder or self.name)

    @property
    def base(self) -> str | None:
        """The model that training started from."""
        return self.parts["model"] if self.parts["adapter"] else self.parts["origin"]

    def untrained(self) -> SourceModel:
        """Returns the base model, with this model's tokenizer and chat template."""
        if not self.base:
            message = (
                f"{self.folder or self.parts['model']} is not a run or an adapter, so it has no base model"
            )
            raise BadInput(message, hint=SOURCE_HINT)
        if self.folder and not self.parts["adapter"]:  # an adapter's base was checked as it was found
            base_model.require_unchanged(self.base, self.base_fingerprint, self.folder, is_adapter=False)
        parts: ExportSource = {**self.parts, "model": self.base, "adapter": None, "origin": None}
        return SourceModel(Path(self.base).name, self.folder, parts, is_base=True)


def find_source(text: str, base: str | None = None, *, trust_remote_code: bool = False) -> SourceModel:
    """Works out what a path or Hub name holds. `base` overrides an adapter's base model."""
    folder = expanded(text)
    parts = ExportSource(
        model=text,
        revision=None,
        adapter=None,
        origin=None,
        tokenizer=None,
        chat=False,
        template=None,
        trust_remote_code=trust_remote_code,
    )
    is_adapter = (folder / "adapter_config.json").is_file()
    if base is not None and not is_adapter and folder.exists():
        raise BadInput(f"`--base` is for an adapter, and {folder} holds none", hint="leave `--base` out")
    if not folder.exists() and base is None and "/" in text and HUB_NAME.fullmatch(text):
        return SourceModel(folder.name, None, parts)
    if not folder.is_dir():
        raise BadInput(f"{folder} {'is a file' if folder.exists() else 'does not exist'}", hint=SOURCE_HINT)

    is_checkpoint = (folder / "checkpoint.json").is_file() and folder.parent.name == "checkpoints"
    run_folder = folder.parents[1] if is_checkpoint else folder
    run = _record(run_folder)
    fingerprint = _read(folder / "checkpoint.json").get("model_fingerprint")
    fingerprint = fingerprint or base_model.recorded_fingerprint(folder, run)
    warning = None
    if is_adapter:
        parts["adapter"] = str(folder)
        parts["model"], parts["revision"] = _base_of(folder, base)
        warning = _check_base(parts["model"], folder, run, fingerprint, chosen=base is not None)
        if base is not None and warning:
            fingerprint = None  # an exported adapter then names the chosen base
    elif (folder / "config.json").is_file():
        parts["model"] = str(folder)
        if run:
            parts["origin"], parts["revision"] = run.settings.model, run.plan.get("model_revision")
    else:
        raise _no_model(folder)

    with_tokenizer = [each for each in (folder, run_folder) if (each / "tokenizer_config.json").is_file()]
    if with_tokenizer:
        parts["tokenizer"] = str(with_tokenizer[0])
    elif run:
        parts["chat"] = run.plan.get("data", {}).get("template", "none") != "none"
        parts["template"] = run.settings.chat_template
    name = f"{run_folder.name}-{folder.name}" if is_checkpoint else folder.name
    return SourceModel(name, folder, parts, run, is_checkpoint, fingerprint, warning)


def _check_base(
    base: str, adapter: Path, run: RunRecord | None, fingerprint: str | None, *, chosen: bool
) -> str | None:
    """Refuses a base model whose weights have changed, unless the user chose it. May return a warning."""
    if chosen:
        if run or fingerprint:
            return base_model.chosen_base_warning(base, run.settings.model if run else None, fingerprint)
    elif fingerprint:
        base_model.require_unchanged(base, fingerprint, adapter, is_adapter=True)
    elif run:
        return base_model.unrecorded_base_warning(base, adapter)
    return None


def _no_model(folder: Path) -> BadInput:
    newest = max(folder.glob("checkpoints/step-*/checkpoint.json"), default=None)
    if not newest:
        return BadInput(f"{folder} holds no model and no adapter", hint=SOURCE_HINT)
    hint = (
        "finish it with ",
        Command("train", "--resume"),
        f", or give its newest checkpoint, {newest.parent}",
    )
    return BadInput(f"the run in {folder} has not finished", hint=hint)


def expanded(text: str) -> Path:
    """Returns an absolute path, with `~` expanded and links resolved."""
    try:
        return Path(text).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"cannot use {text[:200]!r}: {error}", hint="check the path") from None


def _record(folder: Path) -> RunRecord | None:
    """Returns the folder's run record. Other trainers write a `run.json` too, which is ignored."""
    return Folder(folder).record() if "attempt" in _read(folder / "run.json") else None


def _base_of(adapter: Path, given: str | None) -> tuple[str, str | None]:
    """Returns the name or path of an adapter's base model, and its Hub revision."""
    config = _read(adapter / "adapter_config.json")
    if "peft_type" not in config:
        raise BadInput(f"{adapter / 'adapter_config.json'} is damaged", hint="restore it from a checkpoint")
    if not any(adapter.glob("adapter_model.*")):
        raise BadInput(f"{adapter} lacks `adapter_model.safetensors`", hint="copy the whole folder")
    name = config.get("base_model_name_or_path") if given is None else given
    hint = (
        "name the model that it was trained on: ",
        Command("export", str(adapter), "--base", "NAME"),
        ". `chat` and `serve` take the exported file",
    )
    if not name or not isinstance(name, str):
        raise BadInput(f"the adapter in {adapter} names no base model", hint=hint)
    if expanded(name).is_dir():
        return str(expanded(name)), None
    if not HUB_NAME.fullmatch(name):
        raise BadInput(f"the adapter's base model, {name}, is not there", hint=hint)
    return name, config.get("revision") if name == config.get("base_model_name_or_path") else None


def _read(path: Path) -> dict[str, Any]:
    """Returns a file's JSON object, or an empty one if the file is missing or invalid."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, RecursionError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}
