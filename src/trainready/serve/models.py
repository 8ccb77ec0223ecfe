"""Turns what the user names (a run, a file, a folder or a Hub name) into a local GGUF file."""

from __future__ import annotations

import os
import re
from pathlib import Path

from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.text import some
from trainready.env.store import state
from trainready.llamacpp.gguf_metadata import MAGIC, read_metadata
from trainready.llamacpp.projector import Projector, is_projector
from trainready.serve.gguf_files import SHARD, models_among, shards_of
from trainready.serve.projectors import projector_beside

HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:hf|huggingface)\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})/?(?::(.{1,500}))?",
    re.ASCII | re.IGNORECASE,
)
CONVERTIBLE = ("run.json", "adapter_config.json", "config.json")
THINKING_IS_OFF = "trainready.thinking_is_off"
WHAT_TO_NAME = "name a run's folder, a GGUF file, or a model on the Hub such as owner/repo:Q4_K_M"


class ChatSettings(Struct, frozen=True):
    template: str  # empty if the model has none
    thinking_is_off: bool  # set by our export when the template disables thinking by default


class Model(Struct, frozen=True):
    name: str  # as clients see it; safe in any command line or settings file
    file: Path
    projector: Projector | None = None  # without one, the model cannot see pictures

    def chat_settings(self) -> ChatSettings:
        metadata = read_metadata(self.file)
        template = str(metadata.get("tokenizer.chat_template") or "")
        # Our own GGUF writer sets a key. llama.cpp's converter cannot, so export marks the template.
        is_off = bool(metadata.get(THINKING_IS_OFF)) or f"{{# {THINKING_IS_OFF} #}}" in template
        return ChatSettings(template, thinking_is_off=is_off)


def find_model(source: str, home: Home, reporter: Reporter) -> Model:
    """Returns the model as a GGUF file, converting or downloading it on first use."""
    path = _local(source)
    if os.path.isfile(path):  # noqa: PTH113 - pathlib raises for a name that is too long
        return _gguf(path)
    if source and os.path.isdir(path):  # noqa: PTH112
        if any((path / name).is_file() for name in CONVERTIBLE):
            return _converted(str(path), path.name, home, reporter)
        models = models_among(each.name for each in path.iterdir())
        models = [name for name in models if not is_projector(path / name)]
        if len(models) == 1:
            return _gguf(path / models[0])
        if models:
            raise BadInput(f"{source} holds several models: {some(models)}", hint="name one of these files")
        raise BadInput(f"{source} holds no run and no model", hint=WHAT_TO_NAME)
    named = HUB_NAME.fullmatch(source.strip())
    if not named or (named[1].lower().endswith(".gguf") and not named[2]):
        raise BadInput(f"`{source[:200]}` is not a file, a folder or a Hub name", hint=WHAT_TO_NAME)
    state.active_generation(home)  # fail before the download if nothing is installed
    from trainready.serve.hub import fetch_gguf

    if fetched := fetch_gguf(named[1], named[2], home.models, reporter):
        return _gguf(fetched.model, fetched.projector)
    return _converted(named[1], named[1].partition("/")[2], home, reporter)


def find_base(source: str, home: Home, reporter: Reporter) -> Model:
    """Returns the base model of a training run, as a GGUF file."""
    if not any(os.path.isfile(_local(source) / name) for name in CONVERTIBLE[:2]):  # noqa: PTH113
        message = f"`{source[:200]}` is not a run, so it has no base model to compare with"
        raise BadInput(message, hint="name the folder that `train --output` wrote, or leave out `--compare`")
    return _converted(str(_local(source)), "base", home, reporter, base=True)


def _local(source: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 - these never raise


def _converted(source: str, name: str, home: Home, reporter: Reporter, *, base: bool = False) -> Model:
    from trainready.export.cache import gguf_of

    file = gguf_of(source, home, reporter, base=base)
    return Model(_safe(name), file, projector_beside(file))


def _gguf(path: Path, projector: Path | None = None) -> Model:
    """Checks that a file is a complete GGUF model, and returns it. By default its projector is beside it."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise BadInput(f"{path} is not a GGUF file", hint=WHAT_TO_NAME)
    if "adapter.type" in read_metadata(path):
        hint = "name its run, or `trainready serve BASE.gguf -- --lora FILE`"
        raise BadInput(f"{path} is a LoRA adapter, not a whole model", hint=hint)
    if is_projector(path):
        hint = "name the model's own GGUF file; its projector is found if it is in the same folder"
        raise BadInput(f"{path} is a model's vision projector, not a whole model", hint=hint)
    shards = shards_of(path.name)
    if missing := [name for name in shards if not path.with_name(name).is_file()]:
        raise BadInput(f"{path} is a part of a model, and {some(missing)} is not beside it", hint="fetch all")
    name, first = _safe(Path(SHARD.sub("", path.name)).stem), path.with_name(shards[0])
    return Model(name, first, Projector.read(projector) if projector else projector_beside(first))


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.") or "model"
