"""Decides on the meta device what a run does with its model: its class, its spec and its adapters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from trainready_runtime.backends.family_check import CannotCheck, find_image_mismatch, find_mismatch
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import Feature
from trainready_runtime.core.settings import Settings
from trainready_runtime.core.stages import MERGE_HINT
from trainready_runtime.data.corpus import Corpus
from trainready_runtime.data.examples import Row
from trainready_runtime.models import added_tokens, earlier_adapter, lora, quantization, untrained_tokens
from trainready_runtime.models.checkpoint import Checkpoint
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
from trainready_runtime.models.weights import read_model
from trainready_runtime.train import checkpoints
from trainready_runtime.train.memory_planner import describe_model, gibibytes
from trainready_runtime.train.vision_load import TowerShape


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
        notices = self._check_vocabulary(tokenizer, corpora)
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

    def _check_vocabulary(self, tokenizer: Any, corpora: Iterable[Corpus]) -> list[str]:
        size = self.sizes["vocabulary"]
        beyond = {token for token, number in tokenizer.get_vocab().items() if number >= size}
        if not beyond:
            return []
        mismatch = (
            f"the tokenizer of `{self.files.name}` is larger than the model's embedding "
            f"({len(tokenizer):,} tokens against {size:,} rows)"
        )
        for row in _rows(*corpora):
            largest = max(int(example.tokens.max()) for example in row.examples)
            if largest >= size:
                raise Failure(
                    f"{mismatch}, and the data uses `{tokenizer.convert_ids_to_tokens(largest)}`, "
                    "which has no row",
                    blame="input",
                    hint="give the model its own tokenizer, or call "
                    "`model.resize_token_embeddings(len(tokenizer))` and save the model again",
                )
        # Gemma 3's text models come with the image token of their multimodal siblings.
        if beyond <= {getattr(tokenizer, "image_token", None)}:
            return []
        return [f"{mismatch}; the data uses none of the extra tokens, and the model cannot read them"]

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
        if self._adapts_token_tables:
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
        return plan._with_token_rows({*pieces, *range(self.base_vocabulary, size)})

    @property
    def _adapts_token_tables(self) -> bool:
        tables = (self.structure.embedding, self.structure.head or "")
        return any(name.rpartition(".")[2] in self.trained_modules for name in tables)

    def _with_token_rows(self, tokens: Iterable[int]) -> ModelPlan:
        rows = tuple(sorted({*self.token_rows, *tokens}))
        count = (len(rows) - len(self.token_rows)) * self.embedding_width * (1 if self.tied else 2)
        sizes = self.sizes | {
            "trained_parameters": self.sizes["trained_parameters"] + count,
            "trains_token_rows": True,
        }
        return replace(self, token_rows=rows, sizes=sizes)

    def with_untrained_tokens(
        self, tokenizer: Any, corpus: Corpus, notice: Callable[[str], None]
    ) -> ModelPlan:
        """Returns a plan that also trains the rows of the data's tokens that the model never learnt."""
        if self.settings.method == "full" or self._adapts_token_tables:  # these reach the rows already
            return self
        found = self._untrained_tokens(tokenizer, corpus)
        tokens = tuple(token for token in found if token not in self.token_rows)
        if not tokens:
            return self
        if self.settings.method in ("dpo", "kto", "grpo"):  # they only rank what the model can write
            notice(
                f"`{self.files.name}` has never learnt `{tokenizer.convert_ids_to_tokens(tokens[-1])}`, and "
                f"{self.settings.method} cannot teach it; start from an instruct model, or from a "
                "`--method lora` run"
            )
            return self
        if self.settings.from_adapter:
            notice(
                f"`{self.files.name}` has never learnt `{tokenizer.convert_ids_to_tokens(tokens[-1])}`, and "
                f"the adapter in {self.settings.from_adapter} does not train its row; to do so, {MERGE_HINT}"
            )
            return self
        return self._with_token_rows(tokens)

    def _untrained_tokens(self, tokenizer: Any, corpus: Corpus) -> tuple[int, ...]:
        """Finds the untrained tokens, if the weights are on disk as safetensors."""
        try:
            stored = read_model(self.files.folder)
        except (OSError, SafetensorError):  # a dry run downloads no weights, and loading reports damaged ones
            return ()
        if not stored:
            return ()
        model = meta_model(self.config, trust_remote_code=self.settings.trust_remote_code)
        weights = Checkpoint(stored, model).weights
        embedding_name = f"{self.structure.embedding}.weight"
        head_name = embedding_name if self.tied else f"{self.structure.head}.weight"
        if embedding_name not in weights or head_name not in weights:
            return ()
        embedding, head = weights[embedding_name].load(), weights[head_name].load()
        size = self.base_vocabulary
        if len(embedding) != size or len(head) != size:  # loading the model will say so
            return ()

        added = {n for n, token in tokenizer.added_tokens_decoder.items() if n < size and str(token).strip()}
        spare = added | set(range(len(tokenizer), size))
        added.difference_update(self.token_pieces)  # these train anyway
        if corpus.processor:
            added.discard(corpus.processor.image_token_id)  # features take the place of its embedding
        if self.padding_token is not None and not embedding[self.padding_token].any():
            added.discard(self.padding_token)  # torch makes this row zero on purpose
        usage = untrained_tokens.usage_of(_rows(corpus), added, self.sizes["vocabulary"])
        return untrained_tokens.find_untrained(embedding, head, usage, spare)


def _rows(*corpora: Corpus) -> Iterator[Row]:
    for corpus in dict.fromkeys(corpora):  # held-out rows are in the training corpus
        for index in range(len(corpus)):
            yield corpus[index]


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
    sizes = describe_model(model, 0) | {"has_bitsandbytes": "four_bit" not in disabled}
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
