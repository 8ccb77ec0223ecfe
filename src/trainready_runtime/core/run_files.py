"""The file names in a run's output folder. The manager imports this, so it has no dependencies."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

CHECKPOINT_RECORD = "checkpoint.json"
OPTIMIZER = "optimizer.pt"
STAGING = ".trainready-partial"  # the folder for files that are still being written
IN_THE_WAY_HINT = "rename it or move it out of the folder, then run it again"

PYTHON_REWARD = "python:"  # in `run.json`, starts the name of a reward that was passed as a function

# Patterns for `matching`.
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
MODEL_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "model-?????-of-?????.safetensors")
MODEL_FILES = ("config.json", *MODEL_WEIGHTS)
USUAL_SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
CHECKPOINT_FILES = (CHECKPOINT_RECORD, OPTIMIZER, "generation_config.json", *ADAPTER_FILES, *MODEL_FILES)


def matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """Returns the paths in `folder` that match any pattern, relative to it."""
    return [path.relative_to(folder).as_posix() for each in patterns for path in sorted(folder.glob(each))]


def checkpoint_folder(output: Path, step: int) -> Path:
    return output / "checkpoints" / f"step-{step:06}"


def step_folders(output: Path) -> dict[int, Path]:
    """Returns the folders that are named like checkpoints, by step, oldest first."""
    numbers = [path.name.removeprefix("step-") for path in output.glob("checkpoints/step-*")]
    steps = sorted(int(number) for number in numbers if number.isdecimal())
    folders = {step: checkpoint_folder(output, step) for step in steps}
    return {step: folder for step, folder in folders.items() if folder.is_dir()}


def saved_steps(output: Path) -> list[int]:
    """Returns the steps that have a checkpoint, oldest first."""
    return [step for step, folder in step_folders(output).items() if (folder / CHECKPOINT_RECORD).exists()]
