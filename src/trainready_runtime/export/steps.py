"""Implements the steps of an export. `protocol.ExportSteps` documents them."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import Comparison, ExportSource, Outcome, Reply
from trainready_runtime.export import (
    comparison,
    folders,
    gguf_file,
    gguf_mapping,
    ollama,
    projector,
    publishing,
)
from trainready_runtime.export.adapters import NotStreamable
from trainready_runtime.export.image_comparison import ImageCheck
from trainready_runtime.export.image_prompt import adjusted_template
from trainready_runtime.export.merging import merge
from trainready_runtime.export.parity_prompts import questions
from trainready_runtime.export.reading_back import read_back
from trainready_runtime.export.source_model import SourceModel
from trainready_runtime.export.vision import Vision
from trainready_runtime.models.hub import ModelFiles
from trainready_runtime.models.loading import class_name, load_tokenizer
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.structure import structure_of

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Exporter:
    def __init__(self, events: Events) -> None:
        self._events = events

    def open(self, source: ExportSource) -> dict[str, Any]:
        self._trained = trained = SourceModel(source, self._events)
        self._vision = Vision(trained)
        self._image_check = ImageCheck(self._vision)
        text_weights = filter(trained.is_text_weight, trained.meta_model.state_dict())
        why_converter = gguf_mapping.why_needs_converter(trained.config, text_weights)
        if not why_converter and not trained.vocabulary.kind:
            why_converter = "its tokenizer is of an unusual kind"
        bits = 8 * getattr(trained.config.dtype, "itemsize", 4)
        return {
            "model_type": trained.config.model_type,
            "model_class": class_name(trained.meta_model),
            "folder": str(trained.files.folder),
            "parameters": trained.meta_model.num_parameters(),
            "bits": 16 if stored_quantization(trained.config) else bits,
            "has_experts": bool(structure_of(trained.meta_model).experts),
            "why_converter": why_converter,
            "vision": self._describe_vision() if self._vision.exists else None,
        }

    def write_adapter(self, folder: str) -> None:
        self._require_adapter_fits()
        folders.write_adapter(self._trained, Path(folder))

    def write_merged(self, folder: str, kind: str | None, *, base: bool = False) -> None:
        trained = self._base if base else self._trained
        folders.write_merged(trained, Path(folder), _DTYPES.get(kind or ""), self._progress)

    def write_gguf(self, path: str, kind: str, name: str, *, base: bool = False) -> None:
        trained = self._base if base else self._trained
        merged = merge(trained)
        config = merged.config
        if not merged.is_in_memory and (unknown := trained.checkpoint.unknown):
            self._events.notice(
                f"the GGUF file leaves out {len(unknown)} of the stored tensors, such as `{unknown[0]}`, "
                "since transformers' model does not use them"
            )
        if window := gguf_mapping.ignored_window(config):
            self._events.notice(
                f"llama.cpp has no sliding window for `{config.model_type}`, "
                f"so the context is set to the {window} tokens within which that makes no difference"
            )
        writer = gguf_mapping.describe(trained.config)
        writer.add_name(trained.vocabulary.model_name(name))
        template = self._template_for_llama_cpp()
        trained.vocabulary.write(writer, config.vocab_size, trained.generation_config, template)
        tensors = gguf_mapping.tensors(config, merged.text_weights)
        gguf_file.write(writer, tensors, kind, Path(path), self._progress)

    def write_gguf_adapter(self, path: str, kind: str, name: str) -> None:
        trained = self._trained
        try:
            adapter = trained.read_adapter()
        except NotStreamable as reason:
            cause = f"it cannot be a GGUF adapter, since {reason}"
            raise Failure(cause, blame="input", hint=gguf_mapping.WHOLE_HINT) from None
        # What it changes in the tower goes into the projector file.
        pairs = {name: pair for name, pair in adapter.pairs.items() if trained.is_text_weight(name)}
        whole = {name: weight for name, weight in adapter.whole.items() if trained.is_text_weight(name)}
        if not pairs:
            cause = "the adapter has no LoRA matrices in the language model, so it cannot be a GGUF adapter"
            raise Failure(cause, blame="input", hint=gguf_mapping.WHOLE_HINT)
        config = trained.config.get_text_config()
        writer, tensors = gguf_mapping.adapter_tensors(config, replace(adapter, pairs=pairs, whole=whole))
        writer.add_name(name)
        gguf_file.write(writer, tensors, kind, Path(path), self._progress)

    def write_projector(self, path: str, kind: str, name: str) -> Outcome:
        return _outcome_of(lambda: projector.write(self._vision, Path(path), kind, name, self._progress))

    def add_image_size(self, converted: str, path: str) -> Outcome:
        return _outcome_of(lambda: projector.copy_with_image_size(self._vision, Path(converted), Path(path)))

    def modelfile(self, file: str, projector: str | None = None, *, needs_projector: bool = False) -> str:
        return ollama.modelfile(self._trained, file, projector, needs_projector=needs_projector)

    def questions(self) -> dict[str, Any]:
        return questions(self._trained)

    def compare(self, replies: list[Reply]) -> Comparison:
        return comparison.compare(self._trained.reference, replies)

    def image_question(self) -> Outcome:
        return _outcome_of(self._image_check.question)

    def compare_image(self, reply: Reply, prompt_tokens: int, tolerance: float) -> Outcome:
        return _outcome_of(lambda: self._image_check.compare_reply(reply, prompt_tokens, tolerance))

    def compare_folder(self, folder: str, *, on_image: bool = False) -> Comparison:
        trained, place = self._trained, Path(folder)
        is_adapter = (place / "adapter_config.json").is_file()
        model = trained.streamed_with(place) if is_adapter else trained.streamed_export(place)
        if not on_image:
            return self._compare_model(model)
        files = ModelFiles(folder, place, None)
        tokenizer = load_tokenizer(files, trust_remote_code=trained.trust_remote_code)
        return self._image_check.compare_model(model, self._vision.processor_in(place, tokenizer))

    def compare_gguf(self, path: str) -> Comparison:
        return self._compare_model(read_back(self._vision, Path(path), None))

    def compare_projector(self, model: str, path: str) -> Outcome:
        def compare() -> Comparison:
            exported = read_back(self._vision, Path(model), Path(path))
            return self._image_check.compare_model(exported, self._vision.processor)

        return _outcome_of(compare)

    def repository(self, name: str) -> str:
        return publishing.repository_of(name)

    def push(self, name: str, files: dict[str, str], card: str, *, public: bool) -> str:
        return publishing.push(name, files, card, self._events, public=public)

    def _describe_vision(self) -> dict[str, Any]:
        vision, weights = self._vision, self._trained.meta_model.named_parameters()
        return {
            "learnt_from_images": vision.learnt_from_images,
            "image_size": vision.trained_size,
            "parameters": sum(each.numel() for name, each in weights if vision.is_vision_weight(name)),
            "why_blind": self._image_check.why_blind,
            "why_converter": vision.why_needs_converter(),
        }

    def _template_for_llama_cpp(self) -> str | None:
        """Returns the chat template adjusted for images, or None for a model that takes none."""
        template = self._trained.tokenizer.chat_template
        if not isinstance(template, str) or not self._vision.exists or self._image_check.why_blind:
            return None
        return adjusted_template(template, self._image_check.prompt)

    def _require_adapter_fits(self) -> None:
        _ = self._trained.reference  # loading raises if it does not

    @cached_property
    def _base(self) -> SourceModel:
        return SourceModel({**self._trained.source, "adapter": None}, self._events)

    def _compare_model(self, model: Any) -> Comparison:
        return self.compare(comparison.replies_of(model, self.questions()["prompts"]))

    def _progress(self, done: int, total: int) -> None:
        self._events.progress(f"{done} of {total} tensors")


def _outcome_of(step: Callable[[], object]) -> Outcome:
    try:
        return Outcome(value=step(), failure=None)
    except Exception as error:
        traceback.print_exc()  # for the log
        failure = as_failure(error)
        return Outcome(value=None, failure=(failure.cause, failure.blame, failure.hint))
