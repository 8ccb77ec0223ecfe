"""Turns `--model RUN` into the run's base model, and the adapter that training goes on from."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput, Command, Hint
from trainready.train import paths
from trainready.train.folder import ANOTHER_FOLDER
from trainready.train.options import Values, flag, shown
from trainready_runtime.core import run_files, stages
from trainready_runtime.core.settings import Settings


def as_resumed(given: Values, stored: Settings) -> Values:
    """Drops an option that names the earlier stage again. A resumed run has no need of that folder."""
    names = [name for name in ("model", "from_adapter") if given.get(name)]
    repeated = [name for name in names if str(paths.absolute(given[name], name)) == stored.from_adapter]
    return {name: value for name, value in given.items() if name not in repeated}


def with_earlier_adapter(given: Values) -> Values:
    """Returns the options with the base model and the adapter's shape filled in, if they name an adapter."""
    given = dict(given)
    if given.get("model"):
        model = paths.absolute(given["model"], "model")
        require_finished(model)
        if (model / stages.ADAPTER_CONFIG).is_file() and not (model / "config.json").is_file():
            if given.get("from_adapter"):
                hint = "with `--from-adapter`, `--model` names the base model"
                raise BadInput("both `--model` and `--from-adapter` name an adapter", hint=hint)
            given["from_adapter"] = given.pop("model")
    if not given.get("from_adapter"):
        return given

    adapter = paths.absolute(given["from_adapter"], "from_adapter")
    require_finished(adapter)
    if given.get("output"):
        _require_apart(adapter, paths.absolute(given["output"], "output"))
    config = stages.read_object(adapter / stages.ADAPTER_CONFIG)
    if "peft_type" not in config:
        hint = "give the `--output` folder of a run, one of its checkpoints, or a PEFT LoRA adapter"
        raise BadInput(f"{adapter} holds no readable `{stages.ADAPTER_CONFIG}`", hint=hint)
    earlier = stages.run_record(adapter).get("settings", {})
    if not given.get("model"):
        given["model"] = _base_model(adapter, config)
    if earlier.get("chat_template") and not stages.tokenizer_folder(adapter):
        given.setdefault("chat_template", earlier["chat_template"])
    if given.get("method") != "full":  # that merges the adapter
        given |= _inherited_shape(adapter, config, earlier, given)
    return given | {"from_adapter": str(adapter)}


def require_finished(folder: Path) -> None:
    """Refuses a run that has no result yet, and names its newest checkpoint."""
    has_result = run_files.matching(folder, (stages.ADAPTER_CONFIG, "config.json"))
    if has_result or not stages.run_record(folder):
        return
    hint: Hint = ("finish it with ", Command("train", "--output", str(folder), "--resume"))
    if steps := run_files.saved_steps(folder):
        hint = (hint, f", or give its newest checkpoint, {run_files.checkpoint_folder(folder, steps[-1])}")
    raise BadInput(f"the run in {folder} has not finished", hint=hint)


def _require_apart(adapter: Path, output: Path) -> None:
    run = stages.run_folder(adapter)
    if output.is_relative_to(run) or adapter.is_relative_to(output):
        longer = Command("train", "--output", str(run), "--resume", "--epochs", "N")
        raise BadInput(
            f"the output, {output}, overlaps the folder of the adapter that this stage starts from",
            hint=(f"{ANOTHER_FOLDER}; or, to train the same run for longer, ", longer),
        )


def _base_model(adapter: Path, config: dict[str, Any]) -> str:
    name = config.get("base_model_name_or_path")
    hint = ("name it: ", Command("train", "--model", "NAME", "--from-adapter", str(adapter), "..."))
    if not name or not isinstance(name, str):
        raise BadInput(f"the adapter in {adapter} names no base model", hint=hint)
    if not paths.HUB_NAME.fullmatch(name) and not paths.absolute(name, "model").is_dir():
        raise BadInput(f"the base model of {adapter}, {shown(name)}, is not there", hint=hint)
    return name


def _inherited_shape(adapter: Path, config: dict[str, Any], earlier: dict[str, Any], given: Values) -> Values:
    """Returns the options that the adapter fixes. Raises if the user asks for other values."""
    rank, alpha, modules = config.get("r"), config.get("lora_alpha"), config.get("target_modules")
    if not isinstance(rank, int) or not isinstance(alpha, int | float):
        return {}  # it is not LoRA, which the runtime explains
    targets = tuple(earlier.get("targets", sorted(map(str, modules)) if isinstance(modules, list) else ()))
    shape = {
        "rank": rank,
        "alpha": float(alpha),
        "rslora": bool(config.get("use_rslora")),
        "targets": targets,
    }
    for name, value in shape.items():
        wanted = given.get(name, value)
        is_same = set(wanted) == set(targets) if name == "targets" else wanted == value
        if not is_same:
            current = "all-linear" if value == () else shown(value)
            merge = Command("export", str(adapter), "--format", "merged")
            raise BadInput(
                f"`{flag(name)}` cannot change: this stage goes on with the adapter in {adapter}, "
                f"where it is {current}",
                hint=("leave it out; or, for a new adapter, give `--model` the result of ", merge),
            )
    return shape
