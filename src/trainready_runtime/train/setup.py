"""Decides everything about a run that needs no loaded model: the data, the backend and the memory plan."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.backends.engine.autotune import choose_lora_ops
from trainready_runtime.backends.images.inputs import ImageSource
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core import devices
from trainready_runtime.core.devices import DTYPE_NAMES, Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import Feature, Stage
from trainready_runtime.core.settings import Settings
from trainready_runtime.core.stages import MERGE_HINT
from trainready_runtime.data.processor import Processor, saved_image_size
from trainready_runtime.models.hub import fetch_weights
from trainready_runtime.models.loading import PROCESSOR_FILES, load_tokenizer
from trainready_runtime.models.quantization import already_quantized
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.operations import choose_operations
from trainready_runtime.train import row_length, stages, vision_load
from trainready_runtime.train.builder import BackendName, ModelBuilder, choose_backend
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.checkpoints import Checkpoint
from trainready_runtime.train.distributed import World
from trainready_runtime.train.fp8 import require_fp8
from trainready_runtime.train.memory_planner import (
    MemoryPlanner,
    measure_budget,
    with_measured_disk,
    with_nominal_disk,
)
from trainready_runtime.train.model_plan import ModelPlan, plan_model
from trainready_runtime.train.objectives.base import Objective
from trainready_runtime.train.objectives.choice import make_objective
from trainready_runtime.train.objectives.grpo import GRPO
from trainready_runtime.train.objectives.rewards import Reward
from trainready_runtime.train.objectives.vllm import VllmPlan, plan_vllm
from trainready_runtime.train.rows import Data, Reader, Rows, require_same_data, share_of_longest
from trainready_runtime.train.schedule import Schedule
from trainready_runtime.train.workload import describe_workload, row_tokens


@dataclass(frozen=True)
class Hardware:
    """The devices that a run trains on, and what is known about them."""

    world: World
    unified_memory: bool = False  # the GPU shares the host's RAM
    disabled: Mapping[Feature, str] = field(default_factory=dict)  # features not to use, with the reasons

    @property
    def has_triton(self) -> bool:
        return self.world.device.type not in ("cpu", "mps") and "triton" not in self.disabled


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

    strategies = _Strategies(settings, hardware, model, data, resumed=resumed is not None)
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
        strategies.model = model = model.with_untrained_tokens(
            tokenizer, data.training.corpus, callbacks.on_notice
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
        callbacks.on_notice(planner.disk_notice(memory))
    end_tokens = [*stages.earlier_end_tokens(settings, resumed), *data.training.corpus.end_tokens]
    schedule = Schedule(settings, len(data.training), planner.work.hidden, data.mix)
    cache_folder = features_folder if schedule.steps > schedule.epoch_steps else None
    return PreparedRun(
        settings=settings,
        world=world,
        resumed=resumed,
        model=model,
        builder=_make_builder(strategies, backend, planner, callbacks, scratch, cache_folder),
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


def plan_inference(
    settings: Settings, hardware: Hardware, model: ModelPlan, data: Data, callbacks: Callbacks, scratch: Path
) -> tuple[ModelBuilder, MemoryPlan]:
    """Plans forward passes over `data`, and for `grpo` generation too. It takes training's plan for that."""
    max_length = max(int(corpus.lengths.max()) for corpus in data.corpora) + settings.max_new_tokens
    if data.processor:
        model = model.with_images()
    strategies = _Strategies(settings, hardware, model, data, resumed=False)
    if not strategies.fits(max_length):
        strategies.allow_disk(max_length, False, scratch)
    backend, planner = strategies.choose(max_length)
    if not planner.fits():
        hint = "close other programs, or score shorter rows with `--max-length N`"
        if settings.method == "grpo":
            hint += "; with `--samples 0` and no reward, nothing is generated and weights can be offloaded"
        raise Failure(planner.refusal().cause, blame="machine", hint=hint)
    return _make_builder(strategies, backend, planner, callbacks, scratch), planner.plan()


class _Strategies:
    """Chooses the backend, the sharding and the memory planner for a given limit on the rows' length."""

    def __init__(
        self, settings: Settings, hardware: Hardware, model: ModelPlan, data: Data, *, resumed: bool
    ) -> None:
        self.settings, self.hardware, self.model = settings, hardware, model
        self.use(data)
        self.world, self.resumed = hardware.world, resumed
        fused_attention = "fused_attention" not in hardware.disabled
        self.compute = Compute(self.world.device, _choose_dtype(settings, hardware), fused_attention)
        self.attention = _choose_attention(self.compute, model, data.training)
        self.budget = measure_budget(
            self.compute,
            self.world,
            settings.max_memory,
            host_cap=settings.max_host_memory,
            unified=hardware.unified_memory,
            attention=self.attention,
        )

    def use(self, data: Data) -> None:
        self.data, self.image_sizes = data, vision_load.ImageSizes.of(data)

    def choose(self, max_length: int) -> tuple[BackendName, MemoryPlanner]:
        """Uses FSDP where it is asked for, or where the run does not fit on one device."""
        settings = self.settings
        can_shard = not self.model.four_bit and settings.method != "grpo" and settings.optimizer == "adamw"
        if settings.parallel == "fsdp" and not can_shard:
            cause = "FSDP cannot shard 4-bit weights or an 8-bit optimizer, and cannot generate for grpo"
            raise Failure(cause, blame="input", hint="leave out `--parallel fsdp`")
        # Under FSDP all ranks must call the tower equally often, and their rows have different images.
        if settings.parallel == "fsdp" and self.image_sizes:
            hint = "leave out `--parallel fsdp`, so that each GPU holds the whole model"
            raise Failure("FSDP cannot train on images", blame="input", hint=hint)
        backend, planner = self._strategy(max_length, shards=1)
        if self.world.size == 1 or not can_shard or self.image_sizes or settings.parallel == "ddp":
            return backend, planner
        if settings.parallel == "fsdp" or not planner.fits():
            return self._strategy(max_length, shards=self.world.size)
        return backend, planner

    def fits(self, max_length: int) -> bool:
        _, planner = self.choose(max_length)
        return planner.fits()

    def can_fit(self, max_length: int, may_shorten: bool) -> bool:
        return self.fits(max_length) or (may_shorten and self.shorter_length() is not None)

    def allow_disk(self, max_length: int, may_shorten: bool, scratch: Path) -> bool:
        """Lets the engine read weights from disk, as a last resort. Returns whether the run then fits."""
        backend, _ = self._strategy(max_length, shards=1)
        if backend != "engine" or self.settings.method == "grpo":  # each generated token would read them all
            return False
        self.budget = with_nominal_disk(self.budget)
        if not self.can_fit(max_length, may_shorten):
            return False
        self.budget = with_measured_disk(
            self.budget, self.compute, self.world, self.model.files.folder, scratch
        )
        return True

    def shorter_length(self) -> int | None:
        """Returns the largest limit at which the run fits, if only a few rows are longer than that."""
        longest_row = max(corpus.longest_row for corpus in self.data.corpora)
        limit = row_length.longest_that_fits(longest_row, self.fits)
        if limit is None:
            return None
        too_long = self.data.training.corpus.lengths > row_tokens(self.settings, limit)
        return limit if too_long.mean() <= row_length.MOST_CUT else None

    def _strategy(self, max_length: int, *, shards: int) -> tuple[BackendName, MemoryPlanner]:
        model, settings = self.model, self.settings
        backend = choose_backend(model.spec, settings, self.world.device, sharded=shards > 1)
        if model.four_bit and not model.can_quantize(engine=backend == "engine"):
            raise already_quantized(settings, model.config)
        sizes = workload_sizes(model, self.compute, self.hardware, backend)
        if model.tower and self.image_sizes:
            trained = bool(model.trained_towers)
            sizes["vision"] = vision_load.estimate(
                model.tower, self.image_sizes, model.spec, self.compute, sizes["hidden"], trained=trained
            )
        work = replace(describe_workload(settings, self.world, self.data, sizes, max_length), shards=shards)
        return backend, MemoryPlanner(work, self.budget, settings, backend == "engine", self.resumed)


def workload_sizes(
    model: ModelPlan, compute: Compute, hardware: Hardware, backend: BackendName
) -> dict[str, Any]:
    """Returns the fields of a `Workload` that do not depend on the data."""
    return model.sizes | {
        "itemsize": compute.dtype.itemsize,
        "four_bit": model.four_bit,
        "plain_experts": model.linears_only,
        "stored_quantized": not model.can_quantize(engine=backend == "engine"),
        "spec": model.spec,
        "triton": hardware.has_triton,
        "plain_layers": model.sizes["plain_layers"] and compute.fused_attention,
    }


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


def _shrink_images(strategies: _Strategies, reader: Reader, max_length: int, callbacks: Callbacks) -> None:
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


def _shorten_rows(strategies: _Strategies, reader: Reader, max_length: int, callbacks: Callbacks) -> int:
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


def _choose_dtype(settings: Settings, hardware: Hardware) -> torch.dtype:
    device = hardware.world.device
    if settings.precision:
        return next(dtype for dtype, name in DTYPE_NAMES.items() if name == settings.precision)
    if "bf16" not in hardware.disabled and devices.has_bf16(device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


def _choose_attention(compute: Compute, model: ModelPlan, rows: Rows) -> Attention:
    if not model.spec:
        return Attention()
    usual_length = None
    if share_of_longest(rows, model.settings) > 0.5:
        usual_length = int(rows.lengths.max()) - 1  # an example's last token is a label, never an input
    return choose_attention(compute, model.spec.head_shapes, usual_length)


def _make_builder(
    strategies: _Strategies,
    backend: BackendName,
    planner: MemoryPlanner,
    callbacks: Callbacks,
    scratch: Path,
    cache_folder: Path | None = None,
) -> ModelBuilder:
    settings, model, compute = strategies.settings, strategies.model, strategies.compute
    operations = choose_operations(compute.device, strategies.hardware.disabled)
    if settings.fp8:
        require_fp8(compute, operations, backend, four_bit=model.four_bit)
        if compute.device.type == "cpu":
            callbacks.on_notice("a CPU only emulates FP8, which is slower than training without `--fp8`")
    lora_ops = None
    if backend == "engine":
        lora_ops = choose_lora_ops(compute, operations.passes, planner.work)
    processor = strategies.data.processor
    return ModelBuilder(
        files=model.files,
        settings=settings,
        compute=compute,
        operations=operations,
        attention=strategies.attention,
        backend_name=backend,
        four_bit=model.four_bit,
        linears_only=model.linears_only,
        sharded=planner.work.shards > 1,
        lora_ops=lora_ops,
        token_rows=model.token_rows,
        token_pieces=model.token_pieces,
        scratch=scratch,
        images=ImageSource(processor, cache_folder) if processor else None,
    )
