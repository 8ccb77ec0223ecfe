"""Reads what a folder says about its training. The manager imports this, so it has no dependencies."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from trainready_runtime.core.fingerprints import model_fingerprint
from trainready_runtime.core.protocol import Stage
from trainready_runtime.core.run_files import CHECKPOINT_RECORD

ADAPTER_CONFIG = "adapter_config.json"
MERGE_HINT = "merge it with `trainready export DIR --format merged`, and give that folder as the model"


def read_object(path: Path) -> dict[str, Any]:
    """Returns a file's JSON object, or an empty one if the file is missing or invalid."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, RecursionError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def run_folder(folder: Path) -> Path:
    """Returns the folder of the run that a checkpoint belongs to. Any other folder is returned as it is."""
    is_checkpoint = folder.parent.name == "checkpoints" and (folder / CHECKPOINT_RECORD).is_file()
    return folder.parents[1] if is_checkpoint else folder


def run_record(folder: Path) -> dict[str, Any]:
    """Returns the `run.json` of a run or of its checkpoint. It is empty if trainready wrote none."""
    record = read_object(run_folder(folder) / "run.json")
    is_ours = "attempt" in record and all(isinstance(record.get(key), dict) for key in ("settings", "plan"))
    return record if is_ours else {}


def tokenizer_folder(folder: Path) -> Path | None:
    """Returns where the tokenizer was saved. The first release's checkpoints have only their run's."""
    candidates = (folder, run_folder(folder))
    return next((each for each in candidates if (each / "tokenizer_config.json").is_file()), None)


def end_tokens_of(folder: Path) -> list[int]:
    """Returns the tokens at which the model or the checkpoint in `folder` stops generating."""
    stored = read_object(folder / CHECKPOINT_RECORD).get("end_tokens")
    stored = stored or read_object(run_folder(folder) / "generation_config.json").get("eos_token_id")
    tokens = stored if isinstance(stored, list) else [stored]
    return [token for token in tokens if isinstance(token, int)]


def has_other_weights(base: Path, folder: Path) -> bool:
    """Returns whether a local base model is known to differ from the one that `folder` was trained from."""
    record = read_object(folder / CHECKPOINT_RECORD) or run_record(folder).get("plan", {})
    recorded = record.get("model_fingerprint")
    return bool(recorded) and model_fingerprint(base) not in (None, recorded)


def stages_of(folder: Path) -> list[Stage]:
    """Lists the runs that trained the weights in `folder`, oldest first. The last one is its own."""
    record = run_record(folder)
    if not record:
        return []
    plan = record["plan"]
    own = Stage(
        folder=str(folder),
        steps=read_object(folder / CHECKPOINT_RECORD).get("step", record.get("step")),
        settings=record["settings"],
        max_length=plan.get("max_length"),
        data_fingerprint=plan.get("data", {}).get("fingerprint"),
    )
    return [*plan.get("stages", ()), own]


def external_stage(folder: Path) -> Stage:
    """Describes an adapter that comes with no record of its training."""
    return Stage(folder=str(folder), steps=None, settings=None, max_length=None, data_fingerprint=None)


def describe_stage(stage: Stage) -> str:
    """Returns a short label, such as `sft-run (lora)`."""
    folder = Path(stage["folder"])
    name = f"{folder.parents[1].name}/{folder.name}" if folder.parent.name == "checkpoints" else folder.name
    return f"{name} ({stage['settings']['method']})" if stage["settings"] else name
