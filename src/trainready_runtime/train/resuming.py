"""Checks that a resumed run has the same model and data as its checkpoint."""

from __future__ import annotations

import hashlib
import inspect
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import RunPlan
from trainready_runtime.core.settings import Settings, each_source
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.objectives.rewards import Reward

TOKENISATION = 2  # raise this whenever a release tokenizes the same data differently
_CHANGED = "the data or its template has changed since the checkpoint, so this run cannot resume"
_RESTORE_HINT = "give the data as it was, or start a new run in another folder"
_TOKENIZER_FILES = ("tokenizer*", "chat_template*")


@dataclass(frozen=True)
class Inputs:
    """The fingerprints that go into each checkpoint."""

    model: str | None
    tokens: str
    columns: dict[str, str]


def column_fingerprints(corpus: Corpus) -> dict[str, str]:
    """Hashes each column that GRPO's rewards can read, since the tokens' hash misses those."""
    digests: dict[str, Any] = {}
    for index in range(len(corpus)):
        for name, value in corpus[index].fields.items():
            if name != "prompt" and value is not None:  # the prompt is in the tokens
                text = json.dumps([index, value], default=str)
                digests.setdefault(name, hashlib.sha256()).update(text.encode())
    return {name: digest.hexdigest()[:16] for name, digest in digests.items()}


def require_same_model(checkpoint: Checkpoint, inputs: Inputs, name: str) -> None:
    if checkpoint.model_fingerprint and inputs.model and checkpoint.model_fingerprint != inputs.model:
        raise Failure(
            f"the base model has changed: the weights in {name} are not those that this run was trained on",
            blame="input",
            hint="restore them, name the original's folder with `--model`, or start a new run elsewhere",
        )


def require_same_columns(checkpoint: Checkpoint, inputs: Inputs, rewards: Sequence[Reward]) -> None:
    for name, fingerprint in (checkpoint.columns or {}).items():
        if inputs.columns.get(name) != fingerprint and any(_may_read(reward, name) for reward in rewards):
            cause = f"the data's `{name}` column has changed since the checkpoint, so this run cannot resume"
            raise Failure(cause, blame="input", hint=_RESTORE_HINT)


def _may_read(reward: Reward, column: str) -> bool:
    if not reward.function:
        return column.strip().lower() == "answer"
    parameters = inspect.signature(reward.function).parameters
    return column in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def require_same_tokens(
    checkpoint: Checkpoint, plan: RunPlan, settings: Settings, notice: Callable[[str], None]
) -> None:
    """Raises if the tokens have changed, unless only a new release's tokenization changed them."""
    if checkpoint.fingerprint == plan["data"]["fingerprint"]:
        return
    if checkpoint.tokenisation == TOKENISATION:
        cause = _CHANGED.replace("the data", "the data, an image") if "images" in plan["data"] else _CHANGED
        raise Failure(cause, blame="input", hint=_RESTORE_HINT)
    _require_untouched_files(plan, settings)
    notice(
        "the data is unchanged, but this version of trainready tokenizes it differently than the one that "
        "wrote the checkpoint. The run continues with the new tokens, so its loss may jump, and other rows "
        "may be held out for validation"
    )


def _require_untouched_files(plan: RunPlan, settings: Settings) -> None:
    """Raises if the data files seem changed.

    An old checkpoint has no hash of them, so this goes by their names, row count and modification times.
    """
    earlier = json.loads(Path(settings.output, "run.json").read_bytes())
    sources = _sources(settings)
    earlier_sources = _sources(Settings.from_json(earlier["settings"]))
    same_names = [path.name for path in sources] == [path.name for path in earlier_sources]
    # Which files of a folder are read differs between releases; a deleted one shows in the folder's time.
    folders = [path for path in sources if path.is_dir()]
    same_rows = folders or plan["data"]["rows"] == earlier["plan"]["data"]["rows"]
    if not (same_names and same_rows):
        raise Failure(_CHANGED, blame="input", hint=_RESTORE_HINT)

    files = [*sources, *(path for folder in folders for path in folder.rglob("*"))]
    files += [path for pattern in _TOKENIZER_FILES for path in Path(settings.model).glob(pattern)]
    started = datetime.strptime(earlier["started"], "%Y-%m-%dT%H:%M:%S%z").timestamp()
    for path in files:
        if path.exists() and path.stat().st_mtime >= started + 1:  # `started` is in whole seconds
            stamp = time.strftime("%Y%m%d%H%M", time.localtime(started))
            raise Failure(
                f"{_CHANGED}: {path} was written after the run began",
                blame="input",
                hint=f"{_RESTORE_HINT}. If it was only copied, set its time back with `touch -t {stamp}`",
            )


def _sources(settings: Settings) -> list[Path]:
    return [Path(name) for name in (*each_source(settings.data), settings.chat_template) if name]
