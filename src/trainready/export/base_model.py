"""Whether a run's base model still has the weights that it was trained on."""

from __future__ import annotations

import shlex
from pathlib import Path

from trainready.core import receipts
from trainready.core.errors import BadInput
from trainready.train.folder import RunRecord
from trainready_runtime.core.fingerprints import model_fingerprint

_COPYING_SECONDS = 600  # a run and its base that were copied together get times this close


def recorded_fingerprint(folder: Path, run: RunRecord | None) -> str | None:
    """Of a local base model. An exported adapter carries it in its receipt."""
    if run:
        return run.plan.get("model_fingerprint")
    return receipts.base_fingerprint(folder / receipts.IN_FOLDER)


def require_unchanged(base: str, recorded: str | None, folder: Path, *, is_adapter: bool) -> None:
    """Refuses a local base model with other weights. Missing ones are reported when they are loaded."""
    if recorded is None or _fingerprint(base) in (None, recorded):
        return
    hint = "put the original weights back, or leave out `--compare`"
    if is_adapter:
        command = f"trainready export {shlex.quote(str(folder))} --base PATH"
        hint = (
            f"put the original weights back, or name a copy of them: `{command}`. To use the new weights "
            "on purpose, give their folder as PATH. `chat` and `serve` take the exported file"
        )
    raise BadInput(f"the weights in {base} are not those that {folder} was trained on", hint=hint)


def doubt_about_chosen(base: str, trained_on: str | None, recorded: str | None) -> str | None:
    """The warning for a `--base` that is not known to be a copy of the model that was trained."""
    found = _fingerprint(base) if recorded else None
    is_same = found == recorded if found else base == trained_on
    if is_same:
        return None
    if found:
        doubt = f"{base} has other weights than the adapter was trained on"
    else:
        doubt = f"whether {base} has the weights that the adapter was trained on cannot be checked"
    return f"{doubt}; the export is compared with the adapter on this base, so try it on your own prompts"


def doubt_about_unrecorded(base: str, adapter: Path) -> str | None:
    """The first release recorded no fingerprint. The files' times can only hint at a change."""
    if not Path(base).is_absolute():
        return None
    trained = max(path.stat().st_mtime for path in adapter.glob("adapter_model.*"))
    weights = [*Path(base).glob("*.safetensors"), *Path(base).glob("pytorch_model*.bin")]
    if any(path.exists() and path.stat().st_mtime > trained + _COPYING_SECONDS for path in weights):
        return f"the weights in {base} are newer than this run; if they were replaced, `--base` names a copy"
    return None


def _fingerprint(base: str) -> str | None:
    return model_fingerprint(Path(base)) if Path(base).is_absolute() else None
