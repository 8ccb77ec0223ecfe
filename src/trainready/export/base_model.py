"""Checks that a run's base model still has the weights that it was trained on."""

from __future__ import annotations

from pathlib import Path

from trainready.core import receipts
from trainready.core.errors import BadInput, Command, Hint
from trainready.train.folder import RunRecord
from trainready_runtime.core.fingerprints import model_fingerprint

_COPYING_SECONDS = 600  # a run and its base that were copied together get times this close


def recorded_fingerprint(folder: Path, run: RunRecord | None) -> str | None:
    """Returns the local base model's fingerprint, from the run or from an exported adapter's receipt."""
    if run:
        return run.plan.get("model_fingerprint")
    return receipts.base_fingerprint(folder / receipts.IN_FOLDER)


def require_unchanged(base: str, recorded: str | None, folder: Path, *, is_adapter: bool) -> None:
    """Refuses a local base model whose weights have changed. Missing weights are reported on loading."""
    if recorded is None or _fingerprint(base) in (None, recorded):
        return
    hint: Hint = "put the original weights back, or leave out `--compare`"
    if is_adapter:
        hint = (
            "put the original weights back, or name a copy of them: ",
            Command("export", str(folder), "--base", "PATH"),
            ". To use the new weights on purpose, give their folder as PATH. "
            "`chat` and `serve` take the exported file",
        )
    raise BadInput(f"the weights in {base} are not those that {folder} was trained on", hint=hint)


def chosen_base_warning(base: str, trained_on: str | None, recorded: str | None) -> str | None:
    """Returns a warning for a `--base` that is not known to be a copy of the trained-on model."""
    found = _fingerprint(base) if recorded else None
    is_same = found == recorded if found else base == trained_on
    if is_same:
        return None
    if found:
        problem = f"{base} has other weights than the adapter was trained on"
    else:
        problem = f"whether {base} has the weights that the adapter was trained on cannot be checked"
    return f"{problem}; the export is compared with the adapter on this base, so try it on your own prompts"


def unrecorded_base_warning(base: str, adapter: Path) -> str | None:
    """Returns a warning if the base is newer than a run of the first release, which has no fingerprint."""
    if not Path(base).is_absolute():
        return None
    trained = max(path.stat().st_mtime for path in adapter.glob("adapter_model.*"))
    weights = [*Path(base).glob("*.safetensors"), *Path(base).glob("pytorch_model*.bin")]
    if any(path.exists() and path.stat().st_mtime > trained + _COPYING_SECONDS for path in weights):
        return f"the weights in {base} are newer than this run; if they were replaced, `--base` names a copy"
    return None


def _fingerprint(base: str) -> str | None:
    return model_fingerprint(Path(base)) if Path(base).is_absolute() else None
