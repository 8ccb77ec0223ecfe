"""From the options that were given to one checked order. It reads the output folder, and changes nothing."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from msgspec import Struct

from trainready.core.errors import BadInput
from trainready.core.text import command_line, listed, some
from trainready.train import paths as places
from trainready.train.conflicts import changes_to_fixed, conflicts
from trainready.train.folder import ANOTHER_FOLDER, Folder, RunRecord
from trainready.train.options import Mode, Values, flag
from trainready_runtime.core.run_files import IN_THE_WAY_HINT
from trainready_runtime.core.settings import Settings, each_source

RIVALS = (("resume", "overwrite"), ("epochs", "max_steps"), ("validation", "validation_data"))


class TrainRequest(Struct, frozen=True):
    settings: Settings
    mode: Mode
    earlier: RunRecord | None  # the run that the folder holds
    continues: bool  # whether that run's work goes on

    @property
    def folder(self) -> Folder | None:
        """Where this machine writes."""
        writes = not self.mode.dry_run and self.settings.node_rank == 0
        return Folder(Path(self.settings.output)) if writes else None

    @property
    def is_done(self) -> bool:
        earlier, wanted = self.earlier, self.settings
        if not (self.continues and earlier and earlier.status == "finished") or self.mode.dry_run:
            return False
        if wanted.max_steps:
            return wanted.max_steps <= earlier.step
        reached = (not earlier.settings.max_steps and earlier.settings.epochs) or earlier.plan.get(
            "epochs", 0
        )
        return bool((wanted.epochs or 0) <= reached)

    def resuming_words(self, words: Sequence[str]) -> list[str]:
        """`words` began the run. Only one machine's settings are stored, so several must repeat theirs."""
        if self.settings.nodes > 1:
            return [*(word for word in words if word not in ("--overwrite", "--resume")), "--resume"]
        return ["train", "--output", self.settings.output, "--resume"]


def layered(below: Values, above: Values) -> Values:
    """An option also displaces its rival below, as `--epochs` does a stored `max_steps`."""
    displaced = {name for pair in RIVALS if any(map(above.get, pair)) for name in pair}
    return {name: value for name, value in below.items() if name not in displaced} | above


def make_order(given: Values) -> TrainRequest:
    given = dict(given)
    mode = Mode(**{name: given.pop(name) for name in asdict(Mode()) if name in given})
    if mode.resume and mode.overwrite:
        raise BadInput("`--resume` does not go with `--overwrite`", hint="leave one of them out")
    folder = Folder(places.absolute(given["output"], "output")) if "output" in given else None
    writes = not mode.dry_run and not given.get("node_rank")
    earlier = folder.record() if folder and (writes or mode.resume) else None
    values = layered(asdict(earlier.settings), given) if earlier and mode.resume else given
    _require_basics(values, mode, folder if not earlier else None)
    if folder and earlier and mode.resume:
        _require_stored_inputs(earlier, values, given, folder)
    settings = places.located(Settings(**values))
    _require_utf8(settings)
    continues = bool(mode.resume and folder and earlier and folder.holds_work(earlier))
    if earlier and continues and (changes := changes_to_fixed(_to_keep(earlier, settings), settings)):
        hint = "leave that out to go on; or start anew with `--overwrite`, or in another folder"
        raise BadInput(f"a resumed run cannot change this: {listed(changes)}", hint=hint)
    if folder and earlier and continues and mode.dry_run:  # a real run checks this under the lock
        _require_checkpoint(earlier, folder)
    for message, hint in conflicts(settings, given):
        raise BadInput(message, hint=hint)
    return TrainRequest(settings, mode, earlier, continues)


def _require_stored_inputs(earlier: RunRecord, values: Values, given: Values, folder: Folder) -> None:
    """A stored path that is gone is no typing mistake: the way on is to say where it went."""
    for name in ("model", "data", "validation_data", "chat_template"):
        stored = () if name in given else each_source(values.get(name))
        gone = [path for path in stored if Path(path).is_absolute() and not os.path.lexists(path)]
        if not gone:
            continue
        if name == "model" and not earlier.plan.get("model_fingerprint"):
            hint = "put it back: this run has no fingerprint to recognise the model elsewhere"
        else:
            command = command_line(["train", "--output", str(folder.path), "--resume", flag(name), "PATH"])
            hint = f"put it back, or say where it is now: `{command}`"
        raise BadInput(f"the run's `{flag(name)}`, {gone[0]}, is no longer there", hint=hint)


def _to_keep(earlier: RunRecord, wanted: Settings) -> Settings:
    """The settings that a resumed run is held to. A model that is known by its fingerprint may move."""
    if earlier.plan.get("model_fingerprint") and Path(wanted.model).is_absolute():
        return replace(earlier.settings, model=wanted.model)
    return earlier.settings


def _require_utf8(settings: Settings) -> None:
    """tokenizers and safetensors cannot open any other path, and `run.json` cannot hold one."""
    for name, value in asdict(settings).items():
        text = json.dumps(value, ensure_ascii=False)
        try:
            text.encode()
        except UnicodeEncodeError:
            shown = os.fsencode(text).decode(errors="backslashreplace")
            hint = (
                "rename that file or folder, or work in another; a relative path includes the current folder"
            )
            raise BadInput(f"`{flag(name)}` is not valid UTF-8: {shown}", hint=hint) from None


def _require_basics(values: Values, mode: Mode, without_run: Folder | None) -> None:
    needed = ("model", "data") if mode.dry_run else ("model", "data", "output")
    if missing := [f"`{flag(name)}`" for name in needed if not values.get(name)]:
        why = f"{without_run.path} holds no run to resume, so " if mode.resume and without_run else ""
        hint = "trainready train --model NAME --data FILE --output DIR"
        raise BadInput(f"{why}`train` needs {listed(missing)}", hint=hint)


def require_ours(order: TrainRequest, folder: Folder) -> None:
    """Before the lock, which would be a file of ours in somebody's folder."""
    if folder.path.exists() and not folder.path.is_dir():
        raise BadInput(f"{folder.path} is a file", hint=ANOTHER_FOLDER)
    if not order.earlier and not folder.is_empty():
        details = "`--resume` and `--overwrite` work only on a folder that holds trainready's run.json."
        raise BadInput(f"{folder.path} is not empty, and holds no run", details=details, hint=ANOTHER_FOLDER)


def require_free(order: TrainRequest, folder: Folder) -> None:
    """Under the lock."""
    earlier = order.earlier
    if folder.record() != earlier:
        raise folder.busy()
    if not earlier:
        return
    if order.continues:
        _require_checkpoint(earlier, folder)
    else:
        _require_overwritable(order, earlier, folder)
    if paths := folder.in_the_way(earlier, order.settings.method, continues=order.continues):
        names = some([path.relative_to(folder.path).as_posix() for path in paths], 8)
        raise BadInput(
            f"this run would replace {names} in {folder.path}",
            details="trainready replaces only files that it wrote, and that are unchanged since.",
            hint=f"{IN_THE_WAY_HINT}; or {ANOTHER_FOLDER}",
        )


def _require_checkpoint(earlier: RunRecord, folder: Folder) -> None:
    """Only a run that never reached a checkpoint or a result may start again from step 1."""
    saved = folder.saved_step()
    if earlier.status == "finished" and saved < earlier.step:
        problem = f"has finished, and its checkpoint of step {earlier.step} is gone"
    elif not saved and (earlier.saved_step or folder.has_result()):
        problem = "has no checkpoint left"
    else:
        return
    raise BadInput(
        f"the run in {folder.path} {problem}, so it cannot be resumed",
        details="Training those steps again would replace what the folder holds.",
        hint="put its `checkpoints` folder back; or start anew in another folder, or with `--overwrite`",
    )


def _require_overwritable(order: TrainRequest, earlier: RunRecord, folder: Folder) -> None:
    if folder.holds_work(earlier) and not order.mode.overwrite:
        hint = f"add `--resume` to go on with it or `--overwrite` to replace it, or {ANOTHER_FOLDER}"
        raise BadInput(f"{folder.path} already holds a run", hint=hint)
    for path in places.local_inputs(order.settings):
        if path.is_relative_to(folder.path) or path.resolve().is_relative_to(folder.path):
            raise BadInput(f"{path} lies in the folder that would be overwritten", hint=ANOTHER_FOLDER)
