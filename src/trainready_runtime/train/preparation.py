"""Decides everything about a run that needs no loaded model: the data, the backend and the memory plan."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import Stage
from trainready_runtime.core.settings import Settings
from trainready_runtime.core.stages import MERGE_HINT
from trainready_runtime.data.processor import Processor, saved_image_size
from trainready_runtime.models.hub import fetch_weights
from trainready_runtime.models.loading import PROCESSOR_FILES, load_tokenizer
from trainready_runtime.train import row_length, stages
from trainready_runtime.train.builder import ModelBuilder
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import World
from trainready_runtime.train.memory_planner import (
    MemoryPlanner,
)
from trainready_runtime.train.model_plan import ModelPlan, plan_model
from trainready_runtime.train.objectives.base import Objective
from trainready_runtime.train.objectives.choice import make_objective
from trainready_runtime.train.objectives.grpo import GRPO
from trainready_runtime.train.objectives.rewards import Reward
from trainready_runtime.train.objectives.vllm import VllmPlan, plan_vllm
from trainready_runtime.train.rows import Reader, Rows, require_same_data
from trainready_runtime.train.schedule import Schedule
from trainready_runtime.train.setup import Hardware, Strategies, make_builder
from trainready_runtime.train.token_plan import with_untrained_tokens


@dataclass(frozen=True, kw_only=True)
class PreparedRun:
    settings: Settings
    world: World
    resumed: Checkpoint | None
    model: ModelPlan
    builder: ModelBuilder
    earlier_stages: list[Stage]
    end_tokens: list[int]  # at which the result stops: the earlier stages', and the data's
    tokenizer: Any
    tokenizer_folder: Path  # where it came from: the base model, or an earlier stage
    processor: Processor | None  # None if the data has no images
    training: Rows
    validation: Rows
    max_length: int
    schedule: Schedule
    objective: Objective
    planner: MemoryPlanner
    memory: MemoryPlan
    vllm: VllmPlan | None

    @property
    def fits(self) -> bool:
        return self.memory.bytes <= self.planner.budget.free

    @property
    def rewards(self) -> Sequence[Reward]:
        return self.objective.rewards if isinstance(self.objective, GRPO) else ()

    def save_tokenizer_and_processor(self, folder: Path) -> None:
        """Saves what turns data into the model's inputs. The template and the image size may be the run's."""
        self.tokenizer.save_pretrained(folder)
        if self.processor:
            self.processor.save(folder)
        elif saved_image_size(self.tokenizer_folder):  # an earlier stage trained on images
            for path in self.tokenizer_folder.glob(PROCESSOR_FILES):
                shutil.copyfile(path, folder / path.name)


def prepare_run(
    settings: Settings,
    hardware: Hardware,
    callbacks: Callbacks,
    rewards: Sequence[Reward],
    *,
    resumed: Checkpoint | None,
    dry_run: bool,
    scratch: Path,
) -> PreparedRun:
    """Reads the data, chooses how to train within the free memory, and builds the objective."""
    world = hardware.world
    model = _plan_model(settings, hardware, callbacks, resumed)
    tokenizer_files = stages.tokenizer_files(settings, model.files, resumed)
    tokenizer = load_tokenizer(tokenizer_files, trust_remote_code=settings.trust_remote_code)
    model = model.with_added_tokens(tokenizer)
    features_folder = scratch / "image-features"  # the ranks get other rows in each epoch, so they share it
    scratch /= str(world.rank)
    reader = Reader(settings, tokenizer, scratch, callbacks.on_progress, resumed, model.files.folder)

    max_length = row_length.choose_max_length(settings, model.config, resumed)
    may_shorten = not settings.max_length and not resumed
    data = reader.read(max_length)
    require_same_data(data.training.corpus, world)
    if data.processor:
        model = model.with_images()
        _require_trained_tower(settings, model)
    if may_shorten:
        advice = "shorten those rows, or take a model with a longer context"
        row_length.require_most_rows_whole(data.corpora, max_length, "the model takes", advice)
    for notice in model.notices(tokenizer, data.corpora):
        callbacks.on_notice(notice)
    if not resumed:
        for notice in stages.notices(settings, four_bit=model.four_bit):
            callbacks.on_notice(notice)
    for reward in rewards:
        reward.check_columns(data.training.corpus[0].fields)

    strategies = Strategies(settings, hardware, model, data, resumed=resumed is not None)
    if data.processor and not settings.image_size and not resumed and not strategies.fits(max_length):
        _shrink_images(strategies, reader, max_length, callbacks)
        data = strategies.data
    can_fit = strategies.can_fit(max_length, may_shorten)
    if not can_fit:
        can_fit = strategies.allow_disk(max_length, may_shorten, scratch)
    if not resumed:
        # Only the weights show which tokens are untrained. A run that cannot fit downloads none.
        if can_fit and not dry_run:
            fetch_weights(model.files, callbacks.on_progress)
        strategies.model = model = with_untrained_tokens(
            model, tokenizer, data.training.corpus, callbacks.on_notice
        )
    if may_shorten and not strategies.fits(max_length):
        max_length = _shorten_rows(strategies, reader, max_length, callbacks)
        data = strategies.data
    for corpus in data.corpora:
        for notice in corpus.notices:
            callbacks.on_notice(notice)

    backend, planner = strategies.choose(max_length)
    for notice in model.weight_notices(engine=backend == "engine"):
        callbacks.on_notice(notice)
    vllm, planner = plan_vllm(
        planner, model.files.folder, strategies.compute, world.size, callbacks.on_notice
    )
    callbacks.on_memory_budget(world.device, planner.budget.free)  # before autotuning, which takes memory
    memory = planner.plan(resumed.micro_batch_tokens if resumed else None)
    if memory.disk_layers and memory.bytes <= planner.budget.free:
        callbacks.on_notice(planner.disk_notice(memory, scratch))
    end_tokens = [*stages.earlier_end_tokens(settings, resumed), *data.training.corpus.end_tokens]
    schedule = Schedule(settings, len(data.training), planner.work.hidden, data.mix)
    cache_folder = features_folder if schedule.steps > schedule.epoch_steps else None
    return PreparedRun(
        settings=settings,
        world=world,
        resumed=resumed,
        model=model,
        builder=make_builder(strategies, backend, planner, callbacks, scratch, cache_folder),
        earlier_stages=stages.earlier_stages(settings, resumed),
        end_tokens=list(dict.fromkeys(end_tokens)),
        tokenizer=tokenizer,
        tokenizer_folder=tokenizer_files.folder,
        processor=data.processor,
        training=data.training,
        validation=data.validation,
        max_length=max_length,
        schedule=schedule,
        objective=make_objective(settings, tokenizer, rewards, data),
        planner=planner,
        memory=memory,
        vllm=vllm,
    )


def _plan_model(
    settings: Settings, hardware: Hardware, callbacks: Callbacks, resumed: Checkpoint | None
) -> ModelPlan:
    files = stages.find_base(settings, resumed, callbacks.on_progress)
    checkpoint = resumed.folder(Path(settings.output)) if resumed else None
    model = plan_model(files, settings, hardware.disabled, checkpoint)
    return replace(model, linears_only=resumed is not None and resumed.linears_only)


def _require_trained_tower(settings: Settings, model: ModelPlan) -> None:
    if not settings.train_vision or model.trained_towers:
        return
    cause, hint = (
        f"the vision tower of `{model.files.name}` has no layer that takes an adapter",
        "leave it out",
    )
    if settings.from_adapter:
        cause = f"the adapter in {settings.from_adapter} does not cover the tower, and cannot grow"
        hint = f"leave it out, or {MERGE_HINT}"
    raise Failure(f"`--train-vision` cannot apply: {cause}", blame="input", hint=hint)


def _shrink_images(strategies: Strategies, reader: Reader, max_length: int, callbacks: Callbacks) -> None:
    """Reads the data again with ever smaller images, until the run fits. If none fit, nothing changes."""
    original = strategies.data
    _, planner = strategies.choose(1)
    if not replace(planner, work=replace(planner.work, vision=None)).fits():  # the weights alone are too much
        return
    while strategies.data.processor and (size := strategies.data.processor.smaller_size()):
        strategies.use(reader.read(max_length, size))
        if strategies.fits(max_length):
            callbacks.on_notice(
                f"the free memory allows images of up to {size:,} pixels on their longer side"
            )
            return
    strategies.use(original)


def _shorten_rows(strategies: Strategies, reader: Reader, max_length: int, callbacks: Callbacks) -> int:
    """Reads the data again with a limit that fits in memory, if there is one. Returns the limit in force."""
    limit = strategies.shorter_length()
    if not limit:
        return max_length
    _, planner = strategies.choose(max_length)
    processor = strategies.data.processor
    strategies.use(reader.read(limit, processor.image_size if processor else None))
    advice = planner.advice(planner.plan())
    row_length.require_most_rows_whole(strategies.data.corpora, limit, "the free memory allows", advice)
    callbacks.on_notice(f"the free memory allows rows of up to {limit:,} tokens")
    return limit
