"""What a run takes over from the stages before it: the base model, the tokenizer and the end tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from trainready_runtime.core import stages
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import Stage
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import earlier_adapter
from trainready_runtime.models.hub import ModelFiles, find_model
from trainready_runtime.train.checkpoints import Checkpoint


def find_base(settings: Settings, resumed: Checkpoint | None, progress: Callable[[str], None]) -> ModelFiles:
    """Finds the base model, in the revision that the checkpoint or the earlier adapter was trained on."""
    revision = resumed.model_revision if resumed else None
    if settings.from_adapter and not resumed:
        folder = Path(settings.from_adapter)
        earlier_adapter.require_plain_lora(folder)
        config = stages.read_object(folder / stages.ADAPTER_CONFIG)
        if config.get("base_model_name_or_path") == settings.model:
            revision = config.get("revision")
            _require_unchanged_base(settings.model, folder)
    return find_model(
        settings.model,
        progress,
        trust_remote_code=settings.trust_remote_code,
        revision=revision,
        already_trained=resumed is not None,
    )


def tokenizer_files(settings: Settings, base: ModelFiles, resumed: Checkpoint | None) -> ModelFiles:
    """Returns where the tokenizer is. A later stage resumes with its own copy, not the earlier run's."""
    if not settings.from_adapter:
        return base
    adapter = resumed.folder(Path(settings.output)) if resumed else Path(settings.from_adapter)
    folder = stages.tokenizer_folder(adapter)
    return ModelFiles(str(folder), folder, None) if folder else base


def earlier_stages(settings: Settings, resumed: Checkpoint | None) -> list[Stage]:
    """Lists the runs that trained the model before this one, oldest first."""
    if resumed and resumed.stages is not None:
        return resumed.stages
    of_base = stages.stages_of(Path(settings.model))  # it may be a full fine-tune
    if not settings.from_adapter:
        return of_base
    adapter = Path(settings.from_adapter)
    return stages.stages_of(adapter) or [*of_base, stages.external_stage(adapter)]


def earlier_end_tokens(settings: Settings, resumed: Checkpoint | None) -> list[int]:
    """Returns the tokens at which the earlier stage's model stops. This stage's data may not show them."""
    if resumed:
        return resumed.end_tokens or []
    return stages.end_tokens_of(Path(settings.from_adapter)) if settings.from_adapter else []


def notices(settings: Settings, *, four_bit: bool) -> Iterator[str]:
    """Yields what may surprise the user about the weights that this stage starts from."""
    if settings.method != "full" and stages.run_record(Path(settings.model)):
        yield f"this adapter will need the weights in {settings.model}, so keep that run as it is"
    if not settings.from_adapter:
        return
    adapter = Path(settings.from_adapter)
    if stages.has_other_weights(Path(settings.model), adapter):
        yield f"{settings.model} has other weights than those that {adapter} was trained on"
    was_four_bit = stages.run_record(adapter).get("plan", {}).get("four_bit")
    if was_four_bit and not four_bit and settings.method != "full":
        flag = "--method qlora" if settings.method == "lora" else "--four-bit"
        yield f"{adapter} was trained on 4-bit weights, and this stage is not; `{flag}` keeps them in 4 bits"


def _require_unchanged_base(base: str, adapter: Path) -> None:
    if stages.has_other_weights(Path(base), adapter):
        hint = f"put them back, or name a copy of them: `--model PATH --from-adapter {adapter}`"
        cause = f"the weights in {base} are not those that {adapter} was trained on"
        raise Failure(cause, blame="input", hint=hint)
