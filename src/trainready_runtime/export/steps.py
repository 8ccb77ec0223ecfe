"""Implements the steps of an export. `protocol.ExportSteps` documents them."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import Comparison, ExportSource, Reply
from trainready_runtime.export import (
    comparison,
    folders,
    gguf_file,
    gguf_mapping,
    ollama,
    publishing,
    streaming,
)
from trainready_runtime.export.adapters import NotStreamable
from trainready_runtime.export.merging import merge
from trainready_runtime.export.parity_prompts import questions
from trainready_runtime.export.source_model import SourceModel
from trainready_runtime.models.loading import class_name
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.structure import structure_of

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Exporter:
    def __init__(self, events: Events) -> None:
        self._events = events

    def open(self, source: ExportSource) -> dict[str, Any]:
        self._trained = trained = SourceModel(source, self._events)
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
        trained.vocabulary.write(writer, config.vocab_size, trained.generation_config)
        tensors = gguf_mapping.tensors(config, merged.text_weights)
        gguf_file.write(writer, tensors, kind, Path(path), self._progress)

    def write_gguf_adapter(self, path: str, kind: str, name: str) -> None:
        trained = self._trained
        try:
            adapter = trained.read_adapter()
        except NotStreamable as reason:
            cause = f"it cannot be a GGUF adapter, since {reason}"
            raise Failure(cause, blame="input", hint=gguf_mapping.WHOLE_HINT) from None
        pairs = {name: pair for name, pair in adapter.pairs.items() if trained.is_text_weight(name)}
        config = trained.config.get_text_config()
        writer, tensors = gguf_mapping.adapter_tensors(config, replace(adapter, pairs=pairs))
        writer.add_name(name)
        gguf_file.write(writer, tensors, kind, Path(path), self._progress)

    def modelfile(self, file: str) -> str:
        return ollama.modelfile(self._trained, file)

    def questions(self) -> dict[str, Any]:
        return questions(self._trained)

    def compare(self, replies: list[Reply]) -> Comparison:
        return comparison.compare(self._trained.reference, replies)

    def compare_folder(self, folder: str) -> Comparison:
        place = Path(folder)
        if (place / "adapter_config.json").is_file():
            return self._compare_model(self._trained.streamed_with(place))
        return self._compare_model(self._trained.streamed_export(place))

    def compare_gguf(self, path: str) -> Comparison:
        trained, tensors = self._trained, gguf_file.read(Path(path))
        model, _ = trained.load_lazily()
        if gguf_mapping.HEAD in tensors:  # the adapter may have untied it
            model.get_output_embeddings().weight = torch.nn.Parameter(torch.empty(0))
        config = trained.config.get_text_config()
        sources: streaming.Sources = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if not trained.is_text_weight(name) or tensor in sources:  # a tied head is listed twice
                continue
            sources[tensor] = partial(gguf_mapping.target_of(config, name).restore, tensors)
            if not isinstance(tensor, torch.nn.Parameter):  # buffers are not streamed
                tensor.data = sources[tensor]()
        return self._compare_model(streaming.stream(model, sources))

    def repository(self, name: str) -> str:
        return publishing.repository_of(name)

    def push(self, name: str, files: dict[str, str], card: str, *, public: bool) -> str:
        return publishing.push(name, files, card, self._events, public=public)

    def _require_adapter_fits(self) -> None:
        _ = self._trained.reference  # loading raises if it does not

    @cached_property
    def _base(self) -> SourceModel:
        return SourceModel({**self._trained.source, "adapter": None}, self._events)

    def _compare_model(self, model: Any) -> Comparison:
        return self.compare(comparison.replies_of(model, self.questions()["prompts"]))

    def _progress(self, done: int, total: int) -> None:
        self._events.progress(f"{done} of {total} tensors")
