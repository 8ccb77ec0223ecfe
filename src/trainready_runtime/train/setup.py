"""Chooses how a model runs on the hardware: the precision, the backend, the sharding and the memory plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.backends.engine.autotune import choose_lora_ops
from trainready_runtime.backends.images.inputs import ImageSource
from trainready_runtime.core import devices
from trainready_runtime.core.devices import DTYPE_NAMES, Compute
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import Feature
from trainready_runtime.core.settings import Settings
from trainready_runtime.models.quantization import already_quantized
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.attention_autotune import choose_attention
from trainready_runtime.ops.operations import choose_operations
from trainready_runtime.train import row_length, vision_load
from trainready_runtime.train.builder import BackendName, ModelBuilder, choose_backend
from trainready_runtime.train.callbacks import Callbacks
from trainready_runtime.train.distributed import World
from trainready_runtime.train.fp8 import require_fp8
from trainready_runtime.train.memory_planner import (
    MemoryPlanner,
    measure_budget,
    with_measured_disk,
    with_nominal_disk,
)
from trainready_runtime.train.model_plan import ModelPlan
from trainready_runtime.train.rows import Data, Rows, share_of_longest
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


class Strategies:
    """Chooses the backend, the sharding and the memory planner for a given limit on the rows' length."""

    def __init__(
        self, settings: Settings, hardware: Hardware, model: ModelPlan, data: Data, *, resumed: bool
    ) -> None:
        self.settings, self.hardware, self.model = settings, hardware, model
        self.use(data)
        self.world, self.resumed = hardware.world, resumed
        fused_attention = "fused_attention" not in hardware.disabled
        self.compute = Compute(self.world.device, _choose_dtype(settings, hardware), fused_attention)
        self.attention = _choose_attention(self.compute, model, data.training, hardware.has_triton)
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
        _, planner = self._strategy(max_length, shards=1)
        if not planner.can_read_from_disk:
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
        model, settings, device = self.model, self.settings, self.world.device
        backend = choose_backend(model.spec, settings, device, sharded=shards > 1)
        if model.four_bit and not model.can_quantize(engine=backend == "engine"):
            raise already_quantized(settings, model.config)
        planner = self._planner(settings, backend, max_length, shards)
        no_dropout = replace(settings, dropout=0.0)
        if choose_backend(model.spec, no_dropout, device, sharded=shards > 1) != backend:
            planner = replace(
                planner, without_dropout=self._planner(no_dropout, "engine", max_length, shards)
            )
        if settings.method == "full" and shards == 1:
            with_lora = choose_backend(model.spec, replace(settings, method="lora"), device)
            planner = replace(planner, lora_has_engine=with_lora == "engine")
        return backend, planner

    def _planner(
        self, settings: Settings, backend: BackendName, max_length: int, shards: int
    ) -> MemoryPlanner:
        model = self.model
        sizes = workload_sizes(model, self.compute, self.hardware, backend)
        if model.tower and self.image_sizes:
            trained = bool(model.trained_towers)
            sizes["vision"] = vision_load.estimate(
                model.tower, self.image_sizes, model.spec, self.compute, sizes["hidden"], trained=trained
            )
        work = replace(describe_workload(settings, self.world, self.data, sizes, max_length), shards=shards)
        return MemoryPlanner(work, self.budget, settings, backend == "engine", self.resumed)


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


def _choose_dtype(settings: Settings, hardware: Hardware) -> torch.dtype:
    device = hardware.world.device
    if settings.precision:
        return next(dtype for dtype, name in DTYPE_NAMES.items() if name == settings.precision)
    if "bf16" not in hardware.disabled and devices.has_bf16(device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


def _choose_attention(compute: Compute, model: ModelPlan, rows: Rows, triton: bool) -> Attention:
    if not model.spec:
        return Attention()
    longest = int(rows.lengths.max()) - 1  # an example's last token is a label, never an input
    usual_length = longest if share_of_longest(rows, model.settings) > 0.5 else None
    window = model.spec.window
    if window and window >= longest:  # it hides nothing
        window = None
    return choose_attention(
        compute,
        model.spec.head_shapes,
        usual_length,
        triton=triton,
        window=window,
        always_windowed=model.spec.always_windowed,
    )


def make_builder(
    strategies: Strategies,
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
    images = None
    if strategies.data.processor and strategies.image_sizes:
        images = ImageSource(strategies.data.processor, cache_folder, strategies.image_sizes.pixel_values)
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
        images=images,
    )
