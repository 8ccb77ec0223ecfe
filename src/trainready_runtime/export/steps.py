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
from trainready_runtime.export.source_model import Trained
from trainready_runtime.models.loading import class_name
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.weights import Weights, read_model

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


class Exporter:
    def __init__(self, events: Events) -> None:
        self._events = events

    def open(self, source: ExportSource) -> dict[str, Any]:
        """Reads no weights."""
        self._trained = trained = Trained(source, self._events)
        foreign = gguf_mapping.why_foreign(trained.config)
        return {
            "model_type": trained.config.model_type,
            "model_class": class_name(trained.meta_model),
            "folder": str(trained.files.folder),
            "parameters": trained.meta_model.num_parameters(),
            "bits": 8 * getattr(trained.config.dtype, "itemsize", 4),
            "foreign": foreign
            or (None if trained.vocabulary.kind else "its tokenizer is of an unusual kind"),
        }

    def write_adapter(self, folder: str) -> None:
        self._require_fit()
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
        trained.vocabulary.write(writer, config.vocab_size, trained.generation.eos_token_id)
        gguf_file.write(writer, gguf_mapping.tensors(config, weights), kind, Path(path), self._progress)

    def write_gguf_adapter(self, path: str, kind: str, name: str) -> None:
        assert self._trained.adapter
        self._require_fit()
        try:
            adapter = adapters.read_adapter(self._trained.adapter)
        except adapters.Unusual as reason:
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
            return self._compare_model(self._loaded(place))
        model = self._trained.load(place)
        return self._compare_model(reference.stream(model, reference.sources_in(model, read_model(place))))

    def compare_gguf(self, path: str) -> Comparison:
        """Without llama.cpp: transformers' model computes with the file's tensors."""
        model, config, stored = self._trained.load(), self._trained.merged[0], gguf_file.read(Path(path))
        for name, module in model.named_modules():
            if hasattr(module, "compute_type_is_set"):  # bitsandbytes' layer would not take plain weights
                plain = torch.nn.Linear(1, 1, bias=module.bias is not None)
                model.set_submodule(name, plain)
        if not config.tie_word_embeddings:
            model.get_output_embeddings().weight = torch.nn.Parameter(torch.empty(0))
        sources = {
            parameter: gguf_mapping.rearranged(config, there, stored[there], back=True)
            for name, parameter in model.named_parameters()
            if (there := gguf_mapping.name_of(config, name))
        }
        return self._compare_model(reference.stream(model, sources))

    def repository(self, name: str) -> str:
        return publishing.repository_of(name)

    def push(self, name: str, files: dict[str, str], card: str, *, public: bool) -> str:
        return publishing.push(name, files, card, self._events, public=public)

    def _require_fit(self) -> None:
        _ = self._tuned

    @cached_property
    def _base(self) -> Trained:
        return Trained({**self._trained.source, "adapter": None}, self._events)

    @cached_property
    def _tuned(self) -> Any:
        return self._loaded(self._trained.adapter)

    def _loaded(self, adapter: Path | None) -> Any:
        trained = self._trained
        model = trained.load_for(adapter) if adapter else trained.load()
        stored: Weights = {} if stored_quantization(trained.config) else read_model(trained.files.folder)
        sources = reference.sources_in(model, stored)
        before = {each: (each._version, each.data_ptr()) for each in sources}
        tuned = trained.adapted(model, adapter) if adapter else model
        # PEFT writes an adapter's bias or embedding over the model's own.
        untouched = [each for each in sources if (each._version, each.data_ptr()) == before[each]]
        return reference.stream(tuned, {each: sources[each] for each in untouched})

    def _compare_model(self, model: Any) -> Comparison:
        return self.compare(reference.replies_of(model, self.questions()["prompts"]))

    def _progress(self, done: int, total: int) -> None:
        self._events.progress(f"{done} of {total} tensors")
