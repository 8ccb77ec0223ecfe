"""Loads a model and builds its backend, and saves what was trained."""

from __future__ import annotations

import gc
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig, GenerationConfig

from trainready_kernels import Operations
from trainready_kernels.adapters import LoraOps
from trainready_runtime.backends.base import Backend
from trainready_runtime.backends.disk import Disk
from trainready_runtime.backends.engine.backend import Engine
from trainready_runtime.backends.hf import HFBackend, PatchedHFBackend
from trainready_runtime.backends.images.inputs import ImageSource
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import DTYPE_NAMES, Compute, release_memory
from trainready_runtime.core.errors import is_out_of_memory
from trainready_runtime.core.run_files import OPTIMIZER
from trainready_runtime.core.settings import Settings
from trainready_runtime.models import added_tokens, earlier_adapter, lora
from trainready_runtime.models.four_bit import dequantize_unaligned_layers
from trainready_runtime.models.hub import ModelFiles
from trainready_runtime.models.loading import (
    PROCESSOR_FILES,
    load_config,
    load_model,
    model_load_errors,
    needs_text_class,
)
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.structure import structure_of
from trainready_runtime.ops.attention import Attention
from trainready_runtime.train import checkpoints
from trainready_runtime.train.distributed import World, full_tensor, shard

BackendName = Literal["engine", "patched", "generic"]


def choose_backend(
    spec: ModelSpec | None,
    settings: Settings,
    device: torch.device,
    *,
    sharded: bool = False,
) -> BackendName:
    """Chooses the engine wherever it can do the job."""
    if not spec:
        return "generic"
    if settings.method == "full" or settings.dropout or sharded:
        return "patched"
    # Metal has had bugs in writing to a slice of a matrix, which the engine does all the time.
    return "patched" if device.type == "mps" else "engine"


@dataclass(frozen=True)
class ModelBuilder:
    """Holds the decisions about a model that were made before its weights are loaded."""

    files: ModelFiles
    settings: Settings
    compute: Compute
    operations: Operations
    attention: Attention
    backend_name: BackendName
    four_bit: bool = False
    linears_only: bool = False  # see `ModelPlan`
    sharded: bool = False
    lora_ops: LoraOps | None = None
    token_rows: tuple[int, ...] = ()
    token_pieces: added_tokens.Pieces = field(default_factory=dict)  # of `--add-tokens`
    scratch: Path | None = None  # for weights that are streamed from disk, but differ from the checkpoint's
    images: ImageSource | None = None  # None if the data has none

    @property
    def precision(self) -> str:
        return "fp8" if self.settings.fp8 else DTYPE_NAMES[self.compute.dtype]

    def load(
        self, checkpoint: Path | None = None, layers: int | None = None, *, on_host: bool = False
    ) -> Any:
        """Loads the model with its adapters, from `checkpoint` if given, or else from the earlier stage.

        `layers` limits its depth. `on_host` leaves it on the CPU, for a plan that offloads weights.
        """
        settings, full = self.settings, self.settings.method == "full"
        as_stored = self.backend_name == "engine" or self.sharded or full
        trained = checkpoint or (Path(settings.from_adapter) if settings.from_adapter else None)
        with model_load_errors(str(checkpoint) if full and checkpoint else self.files.name):
            config = load_config(self.files.folder, trust_remote_code=settings.trust_remote_code)
            model = load_model(
                checkpoint if full and checkpoint else self.files.folder,
                replace(self.compute, device=torch.device("cpu")) if on_host else self.compute,
                as_stored=as_stored,
                lazy_experts=self.backend_name == "engine",
                four_bit=self.four_bit and not as_stored,
                all_linears=self.linears_only,
                images=self.images is not None,
                layers=layers,
                text_only=trained is not None and needs_text_class(config, trained),
                trust_remote_code=settings.trust_remote_code,
            )
        if self.compute.device.type == "cpu" and stored_quantization(config) == "4-bit":
            # The engine dequantizes the decoder's weights itself.
            within = structure_of(model).towers if self.backend_name == "engine" else None
            dequantize_unaligned_layers(model, within)
        if full:
            _freeze_towers(model, checkpoint, settings)
            if not self.sharded:  # a 16-bit weight would round most updates away
                model.to(self.compute.device, torch.float32)
            if settings.from_adapter and not checkpoint:
                model = earlier_adapter.merge_into(model, settings)
            if not checkpoint:
                added_tokens.initialize(model, self.token_pieces)
            return model
        if settings.from_adapter and not checkpoint:
            return earlier_adapter.load(model, settings)
        if not checkpoint:
            added_tokens.initialize(model, self.token_pieces)
            return lora.add_adapters(model, settings, self.token_rows)
        try:
            model = lora.add_adapters(model, settings, stored=lora.stored_config(checkpoint))
            lora.load_adapters(model, checkpoint)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise checkpoints.damaged(checkpoint, error) from error
        return model

    def build_backend(
        self, model: Any, plan: MemoryPlan, world: World, notice: Callable[[str], None] = lambda _: None
    ) -> Backend:
        """Wraps a loaded model in its backend."""
        backend: Backend
        if self.backend_name == "engine":
            quantize = self.four_bit and stored_quantization(model.config) != "4-bit"
            backend = Engine(
                model,
                self.compute,
                self.operations,
                self.attention,
                plan,
                lora_ops=self.lora_ops,
                quantize=quantize,
                plain_experts=self.linears_only,
                disk=Disk(model, self.files.folder, self.scratch, self.compute.device)
                if self.scratch
                else None,
                images=self.images,
            )
            # An earlier stage may have left adapters in a tower that this stage's text never loads.
            for parameter in lora.trained_parameters(model).values():
                parameter.data = parameter.data.to(self.compute.device)
        elif self.backend_name == "patched":
            backend = PatchedHFBackend(model, self.compute, self.operations, self.attention, self.images)
        else:
            backend = HFBackend(model, self.compute, self.operations, self.images)
        backend.arrange(plan)
        if self.sharded:
            shard(backend, self.compute, world)
        if isinstance(backend, HFBackend):
            for text in backend.probe():
                notice(text)
        gc.collect()
        release_memory(self.compute.device)
        return backend

    def gather(self, model: Any, world: World, *, final: bool) -> dict[str, torch.Tensor]:
        """Collects the tensors to save on rank 0. A finished model goes back to its checkpoint's dtype."""
        full = self.settings.method == "full"
        tensors = model.state_dict(keep_vars=True) if full else lora.trained_parameters(model)
        unique = {id(tensor): name for name, tensor in reversed(tensors.items())}  # no tied head
        dtype = self._stored_config().dtype if full and final else None
        values = {}
        for name in reversed(unique.values()):
            tensor = full_tensor(tensors[name])
            if world.rank == 0:
                values[name] = tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=not full)
        return values

    def save(self, model: Any, values: dict[str, torch.Tensor], folder: Path, *, final: bool) -> None:
        if self.settings.method != "full":
            lora.save_adapters(model, values, folder, self.files.name, self.files.revision)
            return
        model.save_pretrained(folder, state_dict=values, max_shard_size="5GB")
        if final:
            config = self._stored_config()  # with its own dtype and dropout
            config.get_text_config().vocab_size = model.config.get_text_config().vocab_size
            config.save_pretrained(folder)
            for path in self.files.folder.glob(PROCESSOR_FILES):
                shutil.copyfile(path, folder / path.name)

    def save_generation_config(self, model: Any, end_tokens: tuple[int, ...], folder: Path) -> None:
        """Saves the generation settings, with the template's end-of-turn tokens, which a base model lacks."""
        config = getattr(model, "generation_config", None) or GenerationConfig()
        known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        ends = [token for token in dict.fromkeys([*known, *end_tokens]) if token is not None]
        config.eos_token_id = ends if len(ends) > 1 else ends[0]
        config.to_json_file(folder / "generation_config.json")

    def _stored_config(self) -> Any:
        return AutoConfig.from_pretrained(
            self.files.folder, trust_remote_code=self.settings.trust_remote_code
        )


def _freeze_towers(model: Any, checkpoint: Path | None, settings: Settings) -> None:
    """Freezes the towers that do not train. Even without a gradient, weight decay would shrink them."""
    parts = structure_of(model)
    trained = parts.vision_towers if settings.train_vision else []
    towers = [model.get_submodule(name) for name in parts.towers if name not in trained]
    frozen = {parameter for tower in towers for parameter in tower.parameters()}
    if checkpoint and frozen:
        # The optimizer's state goes by position, so a run that began with its towers in it keeps them there.
        try:
            state = torch.load(checkpoint / OPTIMIZER, weights_only=True, mmap=True)
        except Exception as error:
            raise checkpoints.damaged(checkpoint, error) from error
        if max(state, default=0) >= len(set(model.parameters()) - frozen):
            return
    for parameter in frozen:
        parameter.requires_grad_(False)
