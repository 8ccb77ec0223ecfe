"""Implements the steps of an export. `protocol.ExportSteps` documents them."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.core.errors import Failure
from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import Comparison, ExportSource, Reply
from trainready_runtime.export import (
    adapters,
    folders,
    gguf_file,
    gguf_mapping,
    ollama,
    publishing,
    reference,
)
from trainready_runtime.export.parity_prompts import questions
from trainready_runtime.export.source_model import SourceModel
from trainready_runtime.models.loading import class_name
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.weights import Weights, read_model

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Exporter:
    def __init__(self, events: Events) -> None:
        self._events = events

    def open(self, source: ExportSource) -> dict[str, Any]:
        self._trained = trained = SourceModel(source, self._events)
        why_not_native = gguf_mapping.why_foreign(trained.config)
        if not why_not_native and not trained.vocabulary.kind:
            why_not_native = "its tokenizer is of an unusual kind"
        return {
            "model_type": trained.config.model_type,
            "model_class": class_name(trained.meta_model),
            "folder": str(trained.files.folder),
            "parameters": trained.meta_model.num_parameters(),
            "bits": 8 * getattr(trained.config.dtype, "itemsize", 4),
            "foreign": why_not_native,
        }

    def write_adapter(self, folder: str) -> None:
        self._require_adapter_fits()
        folders.write_adapter(self._trained, Path(folder))

    def write_merged(self, folder: str, kind: str | None, *, base: bool = False) -> None:
        trained = self._base if base else self._trained
        folders.write_merged(trained, Path(folder), _DTYPES.get(kind or ""), self._progress)

    def write_gguf(self, path: str, kind: str, name: str, *, base: bool = False) -> None:
        trained = self._base if base else self._trained
        config, weights, _ = trained.merged
        if window := gguf_mapping.ignored_window(config):
            self._events.notice(
                f"llama.cpp has no sliding window for `{config.model_type}`, "
                f"so the context is set to the {window} tokens within which that makes no difference"
            )
        writer = gguf_mapping.describe(config)
        writer.add_name(name)
        trained.vocabulary.write(writer, config.vocab_size, trained.generation_config.eos_token_id)
        gguf_file.write(writer, gguf_mapping.tensors(config, weights), kind, Path(path), self._progress)

    def write_gguf_adapter(self, path: str, kind: str, name: str) -> None:
        assert self._trained.adapter
        self._require_adapter_fits()
        try:
            adapter = adapters.read_adapter(self._trained.adapter)
        except adapters.NotStreamable as reason:
            cause = f"it cannot be a GGUF adapter, since {reason}"
            raise Failure(cause, blame="input", hint=gguf_mapping.WHOLE_HINT) from None
        writer, tensors = gguf_mapping.adapter_tensors(self._trained.config.get_text_config(), adapter)
        writer.add_name(name)
        gguf_file.write(writer, tensors, kind, Path(path), self._progress)

    def modelfile(self, file: str) -> str:
        return ollama.modelfile(self._trained, file)

    def questions(self) -> dict[str, Any]:
        return questions(self._trained)

    def compare(self, replies: list[Reply]) -> Comparison:
        return reference.compare(self._tuned, replies)

    def compare_folder(self, folder: str) -> Comparison:
        place = Path(folder)
        if (place / "adapter_config.json").is_file():
            return self._compare_model(self._load_reference(place))
        model = self._trained.load(place)
        return self._compare_model(reference.stream(model, reference.sources_in(model, read_model(place))))

    def compare_gguf(self, path: str) -> Comparison:
        model = self._trained.load()
        config, _, _ = self._trained.merged
        stored = gguf_file.read(Path(path))
        for name, module in model.named_modules():
            if hasattr(module, "compute_type_is_set"):  # bitsandbytes' layer would not take plain weights
                plain = torch.nn.Linear(1, 1, bias=module.bias is not None)
                model.set_submodule(name, plain)
        if not config.tie_word_embeddings:
            model.get_output_embeddings().weight = torch.nn.Parameter(torch.empty(0))
        sources = {}
        for name, parameter in model.named_parameters():
            if gguf_name := gguf_mapping.name_of(config, name):
                sources[parameter] = gguf_mapping.rearranged(config, gguf_name, stored[gguf_name], back=True)
        return self._compare_model(reference.stream(model, sources))

    def repository(self, name: str) -> str:
        return publishing.repository_of(name)

    def push(self, name: str, files: dict[str, str], card: str, *, public: bool) -> str:
        return publishing.push(name, files, card, self._events, public=public)

    def _require_adapter_fits(self) -> None:
        _ = self._tuned  # loading raises if it does not

    @cached_property
    def _base(self) -> SourceModel:
        return SourceModel({**self._trained.source, "adapter": None}, self._events)

    @cached_property
    def _tuned(self) -> Any:
        return self._load_reference(self._trained.adapter)

    def _load_reference(self, adapter: Path | None) -> Any:
        """Loads the trained model as the reference for comparisons, with its layers streamed from disk."""
        trained = self._trained
        model = trained.load_for(adapter) if adapter else trained.load()
        stored: Weights = {} if stored_quantization(trained.config) else read_model(trained.files.folder)
        sources = reference.sources_in(model, stored)
        before = {each: (each._version, each.data_ptr()) for each in sources}
        tuned = trained.with_adapter(model, adapter) if adapter else model
        # PEFT may overwrite a bias or an embedding with the adapter's. Those must not be reloaded from disk.
        untouched = [each for each in sources if (each._version, each.data_ptr()) == before[each]]
        return reference.stream(tuned, {each: sources[each] for each in untouched})

    def _compare_model(self, model: Any) -> Comparison:
        return self.compare(reference.replies_of(model, self.questions()["prompts"]))

    def _progress(self, done: int, total: int) -> None:
        self._events.progress(f"{done} of {total} tensors")
