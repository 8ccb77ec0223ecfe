"""Turns the options of `eval` into a checked request. It reads the run's folder, and changes nothing."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput, Command, Hint
from trainready.train import paths
from trainready.train.options import Values, shown
from trainready.train.stages import require_finished
from trainready_runtime.core import stages
from trainready_runtime.core.evaluation import EvalRequest, Subject
from trainready_runtime.core.settings import Settings

DEFAULT_SAMPLES = 3
# The options of `train` that `eval` takes too, with what they mean here.
OPTIONS = {
    "data": "The held-out rows, in any format that `train` reads.",
    "reward": "Also score generated answers: a built-in reward's name, FILE.py or FILE.py:FUNCTION.",
    "max_new_tokens": "The maximum length of a generated answer. Default: the run's, or 256.",
    "columns": "Map columns to roles, such as prompt=question. Default: the run's.",
    "shape": "The format of a row. Default: the run's.",
    "split": "The dataset's split, or a slice such as test[:100]. Default: validation or test.",
    "subset": "The dataset's subset, or one sheet of a workbook.",
    "encoding": "The encoding of text files. Default: the run's.",
    "max_length": "The maximum sequence length in tokens. Default: the run's, or the model's.",
    "image_size": "The longer side that images are scaled down to, in pixels. Default: the run's.",
    "fetch_images": "Download the images that rows name by URL.",
    "skip_bad_rows": "Skip and count the rows that cannot be read, instead of failing.",
    "precision": "The compute precision. Default: the run's.",
    "max_memory": "A limit on VRAM, or on a CPU on RAM, such as 6GiB.",
    "max_host_memory": "A limit on RAM, such as 24GiB. Weights that fit nowhere else are read from disk.",
    "seed": "The seed for the confidence intervals. Default: 0.",
    "trust_remote_code": "Run the code that comes with the model.",
}
# Those that default to the run's own values. Its `--split` and `--subset` chose the training rows.
_INHERITED = (
    "columns", "shape", "encoding", "template_option", "max_length", "skip_bad_rows", "max_new_tokens",
    "precision", "rank",
)  # fmt: skip
_RUN_HINT = "give the `--output` folder of a run, one of its checkpoints, or a PEFT LoRA adapter"


def make_request(
    run: str,
    given: Values,
    *,
    against: str | None = None,
    base: str | None = None,
    samples: int = DEFAULT_SAMPLES,
) -> EvalRequest:
    """Checks the options. `given` has parsed values of `OPTIONS`, as `train` takes them.

    `against` is compared with the run in place of its base model. `base` says where that model is now.
    """
    if not given.get("data"):
        raise BadInput("`eval` needs `--data`", hint=Command("eval", run, "--data", "FILE"))
    folder = _expanded(run)
    if not folder.is_dir():
        raise BadInput(f"{folder} {'is a file' if folder.exists() else 'does not exist'}", hint=_RUN_HINT)
    tuned = _subject(folder, base)
    other = _other(against) if against else _base_of(folder, tuned, base)

    stored = stages.run_record(folder).get("settings", {})
    tokenizer = stages.tokenizer_folder(folder)
    inherited = {name: stored[name] for name in _INHERITED if name in stored}
    if not tokenizer:  # a checkpoint of the first release
        inherited["chat_template"] = stored.get("chat_template")
    settings = paths.located(replace(Settings.from_json(inherited), model=tuned["model"], **given))
    own_stages = stages.stages_of(folder) or [stages.external_stage(folder)]
    return EvalRequest(
        tuned=tuned,
        base=other,
        tokenizer=str(tokenizer) if tokenizer else None,
        settings=asdict(settings),
        stages=own_stages,
        samples=samples,
    )


def _subject(folder: Path, base: str | None) -> Subject:
    """Describes the adapter or the whole model in a folder."""
    require_finished(folder)
    if (folder / "config.json").is_file():
        return Subject(name=str(folder), model=str(folder), revision=None, adapter=None, four_bit=False)
    config = stages.read_object(folder / stages.ADAPTER_CONFIG)
    if "peft_type" not in config:
        raise BadInput(f"{folder} holds no model and no adapter", hint=_RUN_HINT)
    named = config.get("base_model_name_or_path")
    model = _base_model(folder, named, base)
    return Subject(
        name=str(folder),
        model=model,
        revision=config.get("revision") if model == named else None,
        adapter=str(folder),
        four_bit=bool(_plan(folder).get("four_bit")),
    )


def _base_of(folder: Path, tuned: Subject, base: str | None) -> Subject:
    if tuned["adapter"]:
        return {**tuned, "name": tuned["model"], "adapter": None}
    named = stages.run_record(folder).get("settings", {}).get("model")
    model = _base_model(folder, named, base)
    revision = _plan(folder).get("model_revision") if model == named else None
    return Subject(name=model, model=model, revision=revision, adapter=None, four_bit=False)


def _other(name: str) -> Subject:
    folder = _expanded(name)
    if folder.is_dir():
        return _subject(folder, None)
    if not paths.HUB_NAME.fullmatch(name) or folder.exists():
        raise BadInput(
            f"`--against` names {shown(name)}, which is no folder", hint=f"{_RUN_HINT}; or a model"
        )
    return Subject(name=name, model=name, revision=None, adapter=None, four_bit=False)


def _base_model(folder: Path, named: object, chosen: str | None) -> str:
    """Returns the folder or the Hub name of the base model. Refuses one whose weights have changed."""
    name = chosen or named
    hint: Hint = ("name it: ", Command("eval", str(folder), "--data", "FILE", "--base", "NAME"))
    if not name or not isinstance(name, str):
        raise BadInput(f"{folder} does not say which model it was trained from", hint=hint)
    path = _expanded(name)
    if not path.is_dir():
        if not paths.HUB_NAME.fullmatch(name):
            raise BadInput(f"the base model, {shown(name)}, is not there", hint=hint)
        return name
    if stages.has_other_weights(path, folder):
        hint = ("put them back, or find a copy and ", hint)
        raise BadInput(f"the weights in {path} are not those that {folder} was trained from", hint=hint)
    return str(path)


def _plan(folder: Path) -> dict[str, Any]:
    plan: dict[str, Any] = stages.run_record(folder).get("plan", {})
    return plan


def _expanded(text: str) -> Path:
    try:
        return Path(text).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise BadInput(f"cannot use {shown(text)}: {error}", hint="check the path") from None
