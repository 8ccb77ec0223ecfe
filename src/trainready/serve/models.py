"""From what the user names, a run, a file, a folder or a Hub name, to a GGUF file on this machine."""

from __future__ import annotations

import mmap
import os
import re
import struct
from pathlib import Path

from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.text import some
from trainready.env.store import state
from trainready.serve import hub

HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:hf|huggingface)\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})/?(?::(.{1,500}))?",
    re.ASCII | re.IGNORECASE,
)
CONVERTIBLE = ("run.json", "adapter_config.json", "config.json")
HEADER_BYTES = 64 * 2**20  # several times the largest vocabulary
GGUF_STRING = 8  # the type of a metadata value
WHAT_TO_NAME = "name a run's folder, a GGUF file, or a model on the Hub such as owner/repo:Q4_K_M"


class Model(Struct, frozen=True):
    name: str  # as clients see it; safe in any command line or settings file
    file: Path

    def has_chat_template(self) -> bool:
        return self._has_key(b"tokenizer.chat_template")

    def chat_template(self) -> str:
        """Empty where it has none."""
        key = b"tokenizer.chat_template"
        entry = struct.pack("<Q", len(key)) + key + struct.pack("<I", GGUF_STRING)
        with self.file.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if (start := content.find(entry, 0, HEADER_BYTES)) < 0:
                return ""
            content.seek(start + len(entry))
            length = int.from_bytes(content.read(8), "little")
            return content.read(min(length, HEADER_BYTES)).decode(errors="replace")

    def thinking_is_off(self) -> bool:
        """Whether our export found that the chat template prompts without thinking by default."""
        return self._has_key(b"trainready.thinking_is_off")

    def _has_key(self, key: bytes) -> bool:
        with self.file.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(key, 0, HEADER_BYTES) >= 0


def find_model(source: str, home: Home, reporter: Reporter) -> Model:
    """Converts or fetches it, unless that was done before."""
    path = _local(source)
    if os.path.isfile(path):  # noqa: PTH113 - pathlib raises for a name that is too long
        return _gguf(path)
    if source and os.path.isdir(path):  # noqa: PTH112
        if any((path / name).is_file() for name in CONVERTIBLE):
            return _converted(str(path), path.name, home, reporter)
        models = hub.models_among(each.name for each in path.iterdir())
        if len(models) == 1:
            return _gguf(path / models[0])
        if models:
            raise BadInput(f"{source} holds several models: {some(models)}", hint="name one of these files")
        raise BadInput(f"{source} holds no run and no model", hint=WHAT_TO_NAME)
    named = HUB_NAME.fullmatch(source.strip())
    if not named or (named[1].lower().endswith(".gguf") and not named[2]):
        raise BadInput(f"`{source[:200]}` is no file, no folder and no Hub name", hint=WHAT_TO_NAME)
    state.active_generation(home)  # without one, say so before gigabytes are fetched
    if file := hub.fetch_gguf(named[1], named[2], home.models, reporter):
        return _gguf(file)
    return _converted(named[1], named[1].partition("/")[2], home, reporter)


def find_base(source: str, home: Home, reporter: Reporter) -> Model:
    """The model that a run started from."""
    if not any(os.path.isfile(_local(source) / name) for name in CONVERTIBLE[:2]):  # noqa: PTH113
        message = f"`{source[:200]}` is no run, so it has no base model to compare with"
        raise BadInput(message, hint="name the folder that `train --output` wrote, or leave out `--compare`")
    return _converted(str(_local(source)), "base", home, reporter, base=True)


def _local(source: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 - these never raise


def _converted(source: str, name: str, home: Home, reporter: Reporter, *, base: bool = False) -> Model:
    from trainready.export.cache import gguf_of

    return Model(_safe(name), gguf_of(source, home, reporter, base=base))


def _gguf(path: Path) -> Model:
    with path.open("rb") as file:
        start = file.read(1024)
    if not start.startswith(b"GGUF"):
        raise BadInput(f"{path} is no GGUF file", hint=WHAT_TO_NAME)
    if b"adapter.type" in start:
        hint = "name its run, or `trainready serve BASE.gguf -- --lora FILE`"
        raise BadInput(f"{path} is a LoRA adapter, and no whole model", hint=hint)
    shards = hub.shards_of(path.name)
    if missing := [name for name in shards if not path.with_name(name).is_file()]:
        raise BadInput(f"{path} is a part of a model, and {some(missing)} is not beside it", hint="fetch all")
    return Model(_safe(Path(hub.SHARD.sub("", path.name)).stem), path.with_name(shards[0]))


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name).strip("-.") or "model"
