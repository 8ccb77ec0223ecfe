"""Makes the paths in the settings absolute, and refuses those that do not exist."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from trainready.core.errors import BadInput
from trainready.train.options import flag, shown
from trainready_runtime.core.settings import Settings, Sources, each_source

# A Hub name is `name` or `owner/name`, in ASCII letters, digits, `_`, `.` and `-`.
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
FILE_ENDING = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|te?xt|md|xls[xmb]?|ods|gz|zst|zip|gguf|safetensors)$",
    re.IGNORECASE,
)
REWARD_FILE = re.compile(r"(.+\.py)(:[^:/\\]*)?", re.IGNORECASE)


def absolute(text: str, name: str) -> Path:
    """Resolves the path that the option `name` was given."""
    try:
        path = Path(text).expanduser().absolute()
        # A link to a file keeps its own name, since its suffix decides the format.
        return path.parent.resolve() / path.name if path.is_file() else path.resolve()
    except (OSError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise BadInput(f"`{flag(name)}` cannot use {shown(text)}: {reason}", hint="check the path") from None


def located(settings: Settings) -> Settings:
    """Returns the settings with absolute paths. Hub names stay as they are."""
    model = _local_or_hub(settings.model, "model")
    if Path(model).is_file():
        raise BadInput(
            f"`--model` names a file, {model}", hint="name the model's folder, with its config.json"
        )
    return replace(
        settings,
        model=model,
        from_adapter=settings.from_adapter and str(Path(settings.from_adapter).absolute()),
        data=_sources(settings.data, "data"),
        output=settings.output and str(absolute(settings.output, "output")),
        validation_data=settings.validation_data and _sources(settings.validation_data, "validation_data"),
        chat_template=settings.chat_template and _file(settings.chat_template, "chat_template"),
        reward=tuple(map(_reward, settings.reward)),
    )


def local_inputs(settings: Settings) -> list[Path]:
    """Returns the local files and folders that the run reads."""
    rewards = (found[1] for each in settings.reward if (found := REWARD_FILE.fullmatch(each)))
    sources = (*each_source(settings.data), *each_source(settings.validation_data))
    names = (settings.model, settings.from_adapter, *sources, settings.chat_template, *rewards)
    return [Path(name) for name in names if name and Path(name).is_absolute()]


def _sources(sources: Sources, name: str) -> Sources:
    if isinstance(sources, str):
        return _local_or_hub(sources, name)
    return tuple(_local_or_hub(source, name) for source in sources)


def _local_or_hub(text: str, name: str) -> str:
    path = absolute(text, name)
    if not path.exists() and HUB_NAME.fullmatch(text) and not FILE_ENDING.search(text):
        return text
    return str(path) if path.is_dir() else _file(text, name)


def _file(text: str, name: str) -> str:
    path = absolute(text, name)
    if not path.is_file():
        problem = "is not a plain file" if path.exists() else "does not exist"
        hint = "check the name; a relative path starts at the current folder"
        raise BadInput(f"`{flag(name)}` names {path}, which {problem}", hint=hint)
    return str(path)


def _reward(text: str) -> str:
    """Makes the file in `FILE.py[:FUNCTION]` absolute. A built-in reward's name stays as it is."""
    found = REWARD_FILE.fullmatch(text)
    if not found:
        return text
    return _file(found[1], "reward") + (found[2] or "")
