"""Decides on the meta device what a run does with its model: its class, its spec and its adapters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from trainready_runtime.backends.family_check import CannotCheck, find_image_mismatch, find_mismatch
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import Feature
from trainready_runtime.core.settings import Settings
from trainready_runtime.core.stages import MERGE_HINT
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.models import added_tokens, earlier_adapter, lora, quantization
from trainready_runtime.models.families import find_spec
from trainready_runtime.models.generative import require_causal
from trainready_runtime.models.hub import ModelFiles
from trainready_runtime.models.loading import (
    class_name,
    load_config,
    meta_model,
    model_load_errors,
    needs_text_class,
)
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.spec import ModelSpec
from trainready_runtime.models.structure import Structure, is_within, structure_of
from trainready_runtime.models.towers import VisionTowers
from trainready_runtime.train import checkpoints
from trainready_runtime.train.memory_planner import describe_model, gibibytes
from trainready_runtime.train.vision_load import TowerShape
from trainready_runtime.train.vocabulary import check_vocabulary


@dataclass(frozen=True)
class ModelPlan:
    """What is known about the model before its weights are loaded."""

    files: ModelFiles
    settings: Settings
    config: Any
    model_class: str  # of transformers, on which the result loads
    structure: Structure
    spec: ModelSpec | None  # of the model on the meta device; None on the generic path
    why_generic: str | None
    check_notice: str | None  # what the family's check against transformers found, if anything
    four_bit: bool
    trained_modules: list[str]  # empty where the whole language model trains
    sizes: dict[str, Any]  # fields of a `Workload`
    tied: bool  # the head is the embedding
    embedding_width: int
    padding_token: int | None
    base_vocabulary: int  # the embedding's rows, before any are added
    token_pieces: added_tokens.Pieces = field(default_factory=dict)  # of `--add-tokens`
    token_rows: tuple[int, ...] = ()  # tokens whose rows in the embedding and the head train too
    # A run that 0.1.0 began keeps its 4-bit base model: all linear layers but the head, and no experts.
    linears_only: bool = False
    text_only: bool = False  # a multimodal model is loaded as its text-only class
    trained_towers: tuple[str, ...] = ()  # the full names of those that have adapters, or train whole
    tower: TowerShape | None = None  # in a run with images

    def quantized_parameters(self, *, engine: bool) -> int:
        """Counts the weights that are held in 4 bits. Only the engine holds experts so."""
        experts = self.sizes["expert_parameters"] if engine else 0
        if self.four_bit:
            return int(self.sizes["quantizable_parameters"] + (0 if self.linears_only else experts))
        return int(experts) if self._stored == "mxfp4" else 0

    def can_quantize(self, *, engine: bool) -> bool:
        """Whether the weights can be in NF4. Only the engine quantises what was unpacked from FP8."""
        return self._stored in (None, "4-bit") or (self._stored == "fp8" and engine)

    @property
    def _stored(self) -> str | None:
        return stored_quantization(self.config)

    @property
    def dequantized_from(self) -> str | None:
        return self._stored if self._stored in quantization.DEQUANTIZED else None

    @property
    def frozen_modules(self) -> list[str]:
        """Lists what one might expect to train but does not: the towers and, with adapters, the routers."""
        names = _short_names(name for name in self.structure.towers if name not in self.trained_towers)
        if self.trained_modules:
            routers = {
                ".".join(name.split(".")[-2:]).lstrip("0123456789.") for name in self.structure.routers
            }
            names += sorted(routers.difference(self.trained_modules))
        return list(dict.fromkeys(names))

    def notices(self, tokenizer: Any, corpora: Iterable[Corpus]) -> list[str]:
        """Lists what may surprise the user. Refuses data with a token that the model cannot read."""
        notices = check_vocabulary(self.files.name, self.sizes["vocabulary"], tokenizer, corpora)
        if self.check_notice:
            notices.append(self.check_notice)
        return notices

    def weight_notices(self, *, engine: bool) -> list[str]:
        """Lists the weights that take more memory than one would expect of a quantised model."""
        notices, experts = [], self.sizes["expert_parameters"]
        if self.four_bit and experts and self.linears_only:
            notices.append("this run began with its experts in 16 bits, so they stay in 16 bits")
        elif self.four_bit and experts and not engine:
            notices.append(
                f"bitsandbytes does not quantise experts: {experts / self.sizes['parameters']:.0%} of the "
                f"weights stay in 16 bits, where they take {gibibytes(2 * experts)}"
            )
        if self.dequantized_from and not (engine and self._stored == "mxfp4"):
            notices.append(
                f"`{self.files.name}` is stored in {self._stored}, which transformers cannot train, so it is "
                f"unpacked to 16 bits, where it takes {gibibytes(2 * self.sizes['parameters'])}"
            )
            if engine:  # which quantises, offloads or streams only what is already loaded
                notices[-1] += " of RAM while it loads, whatever the plan and the memory limits say"
        return notices

    def with_images(self) -> ModelPlan:
        """Returns the plan for data with images, which may have to take the generic path."""
        if not self.structure.vision_towers:
            cause, hint = f"`{self.files.name}` has no vision tower", "take an image-text model"
            if self.text_only:
                cause = (
                    f"{self.settings.from_adapter} was trained on the model's class without a vision tower"
                )
                hint = MERGE_HINT
            raise Failure(f"the data has images, but {cause}", blame="input", hint=hint)
        model = meta_model(self.config, trust_remote_code=self.settings.trust_remote_code)
        sizes = self.sizes | {
            "quantizable_parameters": quantization.quantizable_parameters(model, images=True)
        }
        plan = replace(self, sizes=sizes, tower=TowerShape.of(model))
        if not self.spec:
            return plan
        if not self.spec.vision:
            return replace(
                plan, spec=None, why_generic=f"the fast path takes only text for `{self.config.model_type}`"
            )
        mismatch, notice = _check_family(self.config, images=True)
        if mismatch:
            plan = replace(plan, spec=None, why_generic=mismatch)
        return replace(plan, check_notice=notice or self.check_notice)

    def with_added_tokens(self, tokenizer: Any) -> ModelPlan:
        """Adds `--add-tokens` to the tokenizer, and returns a plan that trains their rows."""
        settings = self.settings
        if not settings.add_tokens:
            return self
        if self.adapts_token_tables:
            cause = "`--add-tokens` cannot be combined with an adapter on the embedding or the head"
            raise Failure(cause, blame="input", hint="leave those two out of `--targets`")
        pieces = added_tokens.add_to_tokenizer(tokenizer, settings.add_tokens)
        size = max(self.sizes["vocabulary"], max(pieces) + 1)
        if size > self.base_vocabulary:
            model = meta_model(self.config, trust_remote_code=settings.trust_remote_code)
            added_tokens.require_growable(model, self.files.name)
        plan = replace(self, token_pieces=pieces, sizes=self.sizes | {"vocabulary": size})
        if settings.method == "full":
            return plan
        # The adapter holds every new row, so that nothing depends on how its user resizes the model.
        return plan.with_token_rows({*pieces, *range(self.base_vocabulary, size)})

    @property
    def adapts_token_tables(self) -> bool:
        tables = (self.structure.embedding, self.structure.head or "")
        return any(name.rpartition(".")[2] in self.trained_modules for name in tables)

    def with_token_rows(self, tokens: Iterable[int]) -> ModelPlan:
        rows = tuple(sorted({*self.token_rows, *tokens}))
        count = (len(rows) - len(self.token_rows)) * self.embedding_width * (1 if self.tied else 2)
        sizes = self.sizes | {
            "trained_parameters": self.sizes["trained_parameters"] + count,
            "trains_token_rows": True,
        }
        return replace(self, token_rows=rows, sizes=sizes)


def _short_names(towers: Iterable[str]) -> list[str]:
    names = (name.rpartition(".")[2] for name in towers)
    return list(dict.fromkeys("cross_attn" if name.isdigit() else name for name in names))


def _checked_spec(model: Any) -> tuple[ModelSpec | None, str | None, str | None]:
    """Returns what `find_spec` does, and a notice. A family that disagrees with transformers is not used."""
    spec, why_generic = find_spec(model)
    if not spec:
        return None, why_generic, None
    mismatch, notice = _check_family(model.config, images=False)
    return None if mismatch else spec, mismatch, notice


def _check_family(config: Any, *, images: bool) -> tuple[str | None, str | None]:
    """Returns how the family disagrees with transformers, and a notice. Either may be None."""
    try:
        mismatch = find_image_mismatch(config) if images else find_mismatch(config)
    except CannotCheck as reason:
        return None, f"the fast path could not be checked against transformers: {reason}"
    if not mismatch:
        return None, None
    notice = (
        f"`{config.model_type}` trains on the slower generic path, because {mismatch}; "
        f"please report this, with transformers' version: {transformers.__version__}"
    )
    return mismatch, notice


def plan_model(
    files: ModelFiles, settings: Settings, disabled: Mapping[Feature, str], checkpoint: Path | None
) -> ModelPlan:
    """Plans the model. A resumed run keeps the class and the adapters of its `checkpoint`."""
    trust, full = settings.trust_remote_code, settings.method == "full"
    with model_load_errors(files.name):
        config = load_config(files.folder, trust_remote_code=trust)
    four_bit = quantization.choose_four_bit(settings, config, disabled)
    stored_itemsize = getattr(config.dtype, "itemsize", None)
    text_only, stored = False, None
    if checkpoint:
        try:
            text_only = needs_text_class(config, checkpoint)
            stored = None if full else lora.stored_config(checkpoint)
        except Exception as error:
            raise checkpoints.damaged(checkpoint, error) from error
    else:
        require_causal(files.name, config.get_text_config())
        if settings.from_adapter:
            with model_load_errors(settings.from_adapter):
                text_only = needs_text_class(config, Path(settings.from_adapter))
    with model_load_errors(files.name):
        model = meta_model(config, text_only=text_only, trust_remote_code=trust)

    structure = structure_of(model)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    sizes = describe_model(model, 0)
    sizes |= {"has_bitsandbytes": "four_bit" not in disabled, "stored_itemsize": stored_itemsize}
    model_class = class_name(model)
    spec, why_generic, check_notice = _checked_spec(model)
    trained_modules: list[str] = []
    trained_towers: list[str] = []
    if full and settings.train_vision:
        trained_towers = structure.vision_towers
        sizes["tower_parameters"] -= sum(each.numel() for each in VisionTowers(model).parameters())
    if not full:
        fast_targets = spec.lora_targets(model) if spec else []
        if settings.from_adapter and not checkpoint:
            adapted = earlier_adapter.add_empty(model, settings)
            stored = adapted.peft_config["default"]
        else:
            with torch.device("meta"):  # or PEFT would draw every adapter's values
                adapted = lora.add_adapters(model, settings, stored=stored)
        names = lora.adapted_names(adapted)
        trained_towers = [
            tower for tower in structure.vision_towers if any(is_within(name, [tower]) for name in names)
        ]
        # Towers run as transformers' own modules on any path, with whatever adapters they have.
        others = [name for name in names if name not in fast_targets and not is_within(name, trained_towers)]
        if spec and others:
            spec, why_generic = None, f"the fast path has no adapters for `{others[0].rpartition('.')[2]}`"
        trained_modules = [*lora.adapted_modules(adapted, trained_towers), *_short_names(trained_towers)]
        sizes |= {
            "trained_parameters": sum(each.numel() for each in lora.trained_parameters(adapted).values()),
            "adapted_expert_parameters": lora.adapted_expert_parameters(adapted),
            "trains_token_rows": bool(lora.token_rows_of(stored)),
        }
    base_vocabulary = sizes["vocabulary"]
    sizes["vocabulary"] = max(base_vocabulary, _earlier_vocabulary(settings, stored, checkpoint))
    return ModelPlan(
        files=files,
        settings=settings,
        config=config,
        model_class=model_class,
        structure=structure,
        spec=spec,
        why_generic=why_generic,
        check_notice=check_notice,
        four_bit=four_bit,
        trained_modules=trained_modules,
        sizes=sizes,
        tied=head is None or head.weight is embedding.weight,
        embedding_width=embedding.weight.shape[1],
        padding_token=getattr(embedding, "padding_idx", None),
        base_vocabulary=base_vocabulary,
        token_rows=lora.token_rows_of(stored),
        text_only=text_only,
        trained_towers=tuple(trained_towers),
    )


def _earlier_vocabulary(settings: Settings, adapter_config: Any, checkpoint: Path | None) -> int:
    """Returns the embedding rows that the checkpoint or the earlier stage needs, or 0."""
    if settings.method != "full":
        return lora.rows_needed(adapter_config)
    if not settings.from_adapter:
        return 0
    with model_load_errors(str(checkpoint or settings.from_adapter)):
        if not checkpoint:
            return lora.rows_needed(lora.stored_config(Path(settings.from_adapter)))
        config = load_config(checkpoint, trust_remote_code=settings.trust_remote_code)
        return int(config.get_text_config().vocab_size)
