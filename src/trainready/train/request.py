"""Turns the user's options into a checked request. It reads the output folder, and changes nothing."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from msgspec import Struct

from trainready.core.errors import BadInput, Command, Hint
from trainready.core.text import listed, some
from trainready.train import paths, stages
from trainready.train.conflicts import changes_to_fixed, conflicts
from trainready.train.folder import ANOTHER_FOLDER, Folder, RunRecord
from trainready.train.options import Mode, Values, flag
from trainready_runtime.core.run_files import IN_THE_WAY_HINT
from trainready_runtime.core.settings import Settings, each_source

EXCLUSIVE_OPTIONS = (("resume", "overwrite"), ("epochs", "max_steps"), ("validation", "validation_data"))


class TrainRequest(Struct, frozen=True):
    """Checked settings, and how they relate to the run that is already in the output folder."""

    settings: Settings
    mode: Mode
    earlier: RunRecord | None  # the run that is already in the output folder
    continues: bool  # whether this request resumes that run
    warnings: tuple[str, ...] = ()  # about the options

    @property
    def folder(self) -> Folder | None:
        """The output folder, or None if this machine writes nothing."""
        writes = not self.mode.dry_run and self.settings.node_rank == 0
        return Folder(Path(self.settings.output)) if writes else None

    @property
    def is_done(self) -> bool:
        """Whether this resumes a finished run without asking for more steps."""
        earlier, wanted = self.earlier, self.settings
        if not (self.continues and earlier and earlier.status == "finished") or self.mode.dry_run:
            return False
        if wanted.max_steps:
            return wanted.max_steps <= earlier.step
        # A run that was limited by steps has its epochs only in the plan.
        asked_epochs = None if earlier.settings.max_steps else earlier.settings.epochs
        reached_epochs = asked_epochs or earlier.plan.get("epochs", 0)
        return bool((wanted.epochs or 0) <= reached_epochs)

    def resume_argv(self, argv: Sequence[str]) -> list[str]:
        """Returns the arguments that resume the run that `argv` began.

        Only the first node's settings are stored, so with several nodes each repeats its own arguments.
        """
        if self.settings.nodes > 1:
            return [
                *(argument for argument in argv if argument not in ("--overwrite", "--resume")),
                "--resume",
            ]
        return ["train", "--output", self.settings.output, "--resume"]


def layered(below: Values, above: Values) -> Values:
    """Merges two sets of options. One `above` removes any that it excludes, as `epochs` does `max_steps`."""
    displaced = {name for pair in EXCLUSIVE_OPTIONS if any(map(above.get, pair)) for name in pair}
    return {name: value for name, value in below.items() if name not in displaced} | above


def make_request(given: Values) -> TrainRequest:
    """Checks the given options, and fills in the stored ones for `--resume`."""
    given = dict(given)
    mode = Mode(**{name: given.pop(name) for name in asdict(Mode()) if name in given})
    if mode.resume and mode.overwrite:
        raise BadInput("`--resume` does not go with `--overwrite`", hint="leave one of them out")
    folder = Folder(paths.absolute(given["output"], "output")) if "output" in given else None
    writes = not mode.dry_run and not given.get("node_rank")
    earlier = folder.record() if folder and (writes or mode.resume) else None
    if earlier and mode.resume:
        given = stages.as_resumed(given, earlier.settings)
    given = stages.with_earlier_adapter(given)
    values = layered(asdict(earlier.settings), given) if earlier and mode.resume else given
    _require_basics(values, mode, folder if not earlier else None)
    if folder and earlier and mode.resume:
        _require_stored_inputs(earlier, values, given, folder)
    settings = paths.located(Settings(**values))
    _require_utf8(settings)
    continues = bool(mode.resume and folder and earlier and folder.holds_work(earlier))
    if folder and earlier and continues:
        changes = changes_to_fixed(_fixed_settings(earlier, settings), settings)
        if changes:
            hint = "leave that out to go on; or start again with `--overwrite`, or in another folder"
            raise BadInput(f"a resumed run cannot change this: {listed(changes)}", hint=hint)
        if mode.dry_run:  # a real run checks this under the lock
            _require_checkpoint(earlier, folder)
    for message, hint in conflicts(settings, given):
        raise BadInput(message, hint=hint)
    return TrainRequest(settings, mode, earlier, continues, _warnings(given))


def _warnings(given: Values) -> tuple[str, ...]:
    if given.get("epochs") and given.get("max_steps"):
        steps, epochs = f"`--max-steps {given['max_steps']}`", f"`--epochs {given['epochs']:g}`"
        return (f"{steps} sets the length of the run, so {epochs} is ignored",)
    return ()


def _require_stored_inputs(earlier: RunRecord, values: Values, given: Values, folder: Folder) -> None:
    """Refuses to resume if a stored input is gone, and says how to name its new path."""
    for name in ("model", "data", "validation_data", "chat_template"):
        stored = () if name in given else each_source(values.get(name))
        gone = [path for path in stored if Path(path).is_absolute() and not os.path.lexists(path)]
        if not gone:
            continue
        hint: Hint = "put it back: this run has no fingerprint to recognise the model elsewhere"
        if name != "model" or earlier.plan.get("model_fingerprint"):
            command = Command("train", "--output", str(folder.path), "--resume", flag(name), "PATH")
            hint = ("put it back, or say where it is now: ", command)
        raise BadInput(f"the run's `{flag(name)}`, {gone[0]}, is no longer there", hint=hint)


def _fixed_settings(earlier: RunRecord, wanted: Settings) -> Settings:
    """Returns the settings that a resumed run must keep. A model with a fingerprint may move."""
    if earlier.plan.get("model_fingerprint") and Path(wanted.model).is_absolute():
        return replace(earlier.settings, model=wanted.model)
    return earlier.settings


def _require_utf8(settings: Settings) -> None:
    """Refuses paths that are not UTF-8: tokenizers and safetensors cannot open them."""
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
    if mode.resume and not mode.dry_run and not values.get("output"):
        hint = Command("train", "--output", "DIR", "--resume")
        raise BadInput("`--resume` needs `--output`, the folder of the run", hint=hint)
    needed = ("model", "data") if mode.dry_run else ("model", "data", "output")
    if missing := [f"`{flag(name)}`" for name in needed if not values.get(name)]:
        why = f"{without_run.path} holds no run to resume, so " if mode.resume and without_run else ""
        hint = Command("train", "--model", "NAME", "--data", "FILE", "--output", "DIR")
        raise BadInput(f"{why}`train` needs {listed(missing)}", hint=hint)


def require_ours(request: TrainRequest, folder: Folder) -> None:
    """Refuses a folder with files but no run. Call it before locking, which creates a file there."""
    if folder.path.exists() and not folder.path.is_dir():
        raise BadInput(f"{folder.path} is a file", hint=ANOTHER_FOLDER)
    if not request.earlier and not folder.is_empty():
        details = "`--resume` and `--overwrite` work only on a folder that holds trainready's run.json."
        raise BadInput(f"{folder.path} is not empty, and holds no run", details=details, hint=ANOTHER_FOLDER)


def require_free(request: TrainRequest, folder: Folder) -> None:
    """Refuses a run that would replace earlier work or the user's files. Call it under the lock."""
    earlier = request.earlier
    if folder.record() != earlier:
        raise folder.busy()
    if not earlier:
        return
    if request.continues:
        _require_checkpoint(earlier, folder)
    else:
        _require_overwritable(request, earlier, folder)
    conflicting = folder.conflicting_files(earlier, request.settings.method, continues=request.continues)
    if conflicting:
        names = some([path.relative_to(folder.path).as_posix() for path in conflicting], 8)
        raise BadInput(
            f"this run would replace {names} in {folder.path}",
            details="trainready replaces only files that it wrote, and that are unchanged since.",
            hint=f"{IN_THE_WAY_HINT}; or {ANOTHER_FOLDER}",
        )


def _require_checkpoint(earlier: RunRecord, folder: Folder) -> None:
    """Refuses to resume a run that has lost its checkpoint, which would train its steps again."""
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
        hint="put its `checkpoints` folder back; or start again in another folder, or with `--overwrite`",
    )


def _require_overwritable(request: TrainRequest, earlier: RunRecord, folder: Folder) -> None:
    if folder.holds_work(earlier) and not request.mode.overwrite:
        hint = f"add `--resume` to continue it or `--overwrite` to replace it, or {ANOTHER_FOLDER}"
        raise BadInput(f"{folder.path} already holds a run", hint=hint)
    for path in paths.local_inputs(request.settings):
        if path.is_relative_to(folder.path) or path.resolve().is_relative_to(folder.path):
            raise BadInput(f"{path} is inside the folder that would be overwritten", hint=ANOTHER_FOLDER)
