"""The model to export: its base weights, its adapter and its tokenizer."""

from __future__ import annotations

import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, load_peft_weights
from transformers import GenerationConfig

from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import ExportSource
from trainready_runtime.data.chat import ChatFormat
from trainready_runtime.data.templates import ensure_template
from trainready_runtime.export import adapters, gguf_mapping, streaming
from trainready_runtime.export.adapters import Adapter, NotStreamable
from trainready_runtime.export.vocabulary import Vocabulary
from trainready_runtime.models import added_tokens
from trainready_runtime.models.checkpoint import Checkpoint
from trainready_runtime.models.four_bit import dequantize_unaligned_layers
from trainready_runtime.models.hub import ModelFiles, fetch_weights, find_model
from trainready_runtime.models.loading import (
    load_config,
    load_model,
    load_tokenizer,
    meta_model,
    model_load_errors,
    needs_text_class,
)
from trainready_runtime.models.lora import rows_needed
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.structure import is_within, name_of, structure_of
from trainready_runtime.models.weights import Weights, read_model

BASE_HINT = "`--base NAME` names the model that it was trained on, in 16 bits"
QUESTION = {"role": "user", "content": "Who are you, and what do you know best?"}
_ADAPTER_KEY = re.compile(r"\.lora_|\.trainable_tokens_delta")
_CPU = Compute(torch.device("cpu"), torch.float32, fused_attention=False)


class SourceModel:
    """Finds the files of a trained model. Weights are read only when they are needed."""

    def __init__(self, source: ExportSource, events: Events) -> None:
        self.source, self.events, self.trust_remote_code = source, events, source["trust_remote_code"]
        self.adapter = Path(source["adapter"]) if source["adapter"] else None
        self.files = self._find(source["model"], None if source["origin"] else source["revision"])
        with model_load_errors(self.files.name):
            self.config = load_config(self.files.folder, trust_remote_code=self.trust_remote_code)
            self.lacks_towers = needs_text_class(self.config, self.files.folder)
        with model_load_errors(str(self.adapter or self.files.name)):
            self.text_only = self.lacks_towers or (
                self.adapter is not None and needs_text_class(self.config, self.adapter)
            )
            self.meta_model = meta_model(
                self.config, text_only=self.text_only, trust_remote_code=self.trust_remote_code
            )
        tokenizer_folder = source["tokenizer"]
        self.tokenizer_files = (
            ModelFiles(tokenizer_folder, Path(tokenizer_folder), None) if tokenizer_folder else self.origin()
        )
        self.tokenizer = load_tokenizer(self.tokenizer_files, trust_remote_code=self.trust_remote_code)
        if source["chat"]:
            ensure_template(self.tokenizer, source["template"])

    def _find(self, name: str, revision: str | None) -> ModelFiles:
        return find_model(
            name,
            self.events.progress,
            trust_remote_code=self.trust_remote_code,
            revision=revision,
            already_trained=True,
        )

    def origin(self) -> ModelFiles:
        """Returns the model that a full fine-tune started from, or else this model's own files."""
        name = self.source["origin"]
        return self._find(name, self.source["revision"]) if name else self.files

    def render_chat(self, messages: list[dict[str, Any]]) -> str | None:
        """Applies the chat template. Returns None if there is none, or it rejects these messages."""
        with suppress(Exception):  # a template is a program, and may raise anything
            return str(
                self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        return None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        mapping = gguf_mapping.find_mapping(self.config.get_text_config())
        return Vocabulary(self.tokenizer, self.render_chat([QUESTION]), mapping)

    @cached_property
    def towers(self) -> list[str]:
        return structure_of(self.meta_model).towers

    def is_text_weight(self, name: str) -> bool:
        return not is_within(name, self.towers)

    @cached_property
    def generation_config(self) -> Any:
        """The generation config, with every stop token: first the tokenizer's, then the template's."""
        folders = [each.folder for each in (self.tokenizer_files, self.files)]
        folder = next((each for each in folders if (each / "generation_config.json").is_file()), None)
        with model_load_errors(str(folder)):
            config = GenerationConfig.from_pretrained(folder) if folder else GenerationConfig()
        ends = [self.tokenizer.eos_token_id]
        with suppress(Failure):
            ends += self.tokenizer.convert_tokens_to_ids(list(ChatFormat(self.tokenizer).ends))
        ends += config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        config.eos_token_id = [token for token in dict.fromkeys(ends) if token is not None]
        return config

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The base model's weights. Raises `NotStreamable` if only transformers can read them."""
        fetch_weights(self.files, self.events.progress)
        with model_load_errors(self.files.name):
            checkpoint = Checkpoint(read_model(self.files.folder), self.meta_model)
        if not checkpoint.stored:
            raise NotStreamable("it is not stored as safetensors")
        method = stored_quantization(self.config)
        if method and (checkpoint.unknown or any(w.dtype.itemsize == 1 for w in checkpoint.weights.values())):
            raise NotStreamable(f"it must be unpacked from {method}")
        return checkpoint

    def read_adapter(self) -> Adapter:
        """Describes the adapter. Raises `NotStreamable` unless it is plain LoRA."""
        assert self.adapter
        with model_load_errors(str(self.adapter)):
            reason = adapters.why_not_plain_lora(self.adapter)
        if reason:
            raise NotStreamable(reason)
        return adapters.read_adapter(self.adapter, self.reference)

    def load(self, *, with_towers: bool = False) -> Any:
        """Loads the base model as transformers does. Weights that need no conversion stay memory-mapped."""
        fetch_weights(self.files, self.events.progress)
        return self._load_folder(self.files.folder, self.files.name, self.text_only and not with_towers)

    def _load_folder(self, folder: Path, name: str, text_only: bool) -> Any:
        with model_load_errors(name):
            model = load_model(
                folder, _CPU, as_stored=True, text_only=text_only, trust_remote_code=self.trust_remote_code
            )
        dequantize_unaligned_layers(model)
        return model

    def load_lazily(self) -> tuple[Any, Weights]:
        """Loads the base model in little memory, and returns it with the weights to stream into it."""
        try:
            checkpoint = self.checkpoint
        except NotStreamable:
            return self.load(), {}
        return self._load_lazily(self.meta_model, checkpoint, self.files.folder, self.files.name)

    def _load_lazily(self, meta: Any, checkpoint: Checkpoint, folder: Path, name: str) -> tuple[Any, Weights]:
        if not any(weight.is_computed for weight in checkpoint.weights.values()):
            return self._load_folder(folder, name, self.text_only), checkpoint.weights
        with model_load_errors(name):
            return streaming.load_with_placeholders(meta, checkpoint, folder), checkpoint.weights

    @cached_property
    def reference(self) -> Any:
        """The trained model, ready to run. Loading it raises if the adapter does not fit."""
        return self.streamed_with(self.adapter)

    def streamed_with(self, adapter: Path | None) -> Any:
        """Returns the base model with this adapter, which reads its layers from disk as it runs."""
        model, weights = self.load_lazily()
        if not adapter:
            return streaming.stream(model, streaming.sources_in(model, weights))
        with model_load_errors(str(adapter)):
            is_plain = not adapters.why_not_plain_lora(adapter)
        if not is_plain and any(weight.is_computed for weight in weights.values()):
            model, weights = self.load(), {}  # such an adapter may read the weights as it is set up
        self.resize_for(model, adapter)
        sources = streaming.sources_in(model, weights)
        before = {each: (each._version, each.data_ptr()) for each in sources}
        tuned = self.with_adapter(model, adapter)
        # PEFT may overwrite a bias or an embedding with the adapter's. Those must not be reloaded from disk.
        untouched = [each for each in sources if (each._version, each.data_ptr()) == before[each]]
        return streaming.stream(tuned, {each: sources[each] for each in untouched})

    def streamed_export(self, folder: Path) -> Any:
        """Returns the merged model in `folder`, which reads its layers from disk as it runs."""
        trust = self.trust_remote_code
        config = load_config(folder, trust_remote_code=trust)
        meta = meta_model(config, text_only=self.text_only, trust_remote_code=trust)
        model, weights = self._load_lazily(meta, Checkpoint(read_model(folder), meta), folder, str(folder))
        return streaming.stream(model, streaming.sources_in(model, weights))

    def resize_for(self, model: Any, adapter: Path) -> None:
        """Resizes the model's embedding for any tokens that the adapter added."""
        name = name_of(model, model.get_input_embeddings())
        with model_load_errors(str(adapter)):
            stored = load_peft_weights(str(adapter), device="cpu")
            rows = rows_needed(PeftConfig.from_pretrained(str(adapter)))
        for key in (f"base_model.model.{name}{part}.weight" for part in ("", ".base_layer")):
            if key in stored and len(stored[key]) != self.config.get_text_config().vocab_size:
                model.resize_token_embeddings(len(stored[key]), mean_resizing=False)
        added_tokens.grow(model, rows)

    def with_adapter(self, model: Any, adapter: Path) -> Any:
        """Returns a PEFT model with the adapter. Raises if the adapter does not fit the model."""
        try:
            tuned = get_peft_model(model, PeftConfig.from_pretrained(str(adapter)))
            result = tuned.load_adapter(str(adapter), "default", torch_device="cpu")
            unmatched = [
                key for key in (*result.missing_keys, *result.unexpected_keys) if _ADAPTER_KEY.search(key)
            ]
            if unmatched:  # PEFT would silently ignore them
                raise ValueError(f"only one of them has `{unmatched[0]}`")
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            cause = f"the adapter does not fit `{self.files.name}`: {describe(error)}"
            raise Failure(cause, blame="input", hint=BASE_HINT) from error
        return tuned.eval()
