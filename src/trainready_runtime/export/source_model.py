"""The model to export: its base weights, its adapter and its tokenizer."""

from __future__ import annotations

import copy
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.events import Events
from trainready_runtime.core.protocol import ExportSource
from trainready_runtime.data.chat import ChatFormat
from trainready_runtime.data.templates import ensure_template
from trainready_runtime.export import adapters
from trainready_runtime.export.adapters import NotStreamable
from trainready_runtime.export.vocabulary import Vocabulary
from trainready_runtime.models.hub import ModelFiles, fetch_weights, find_model
from trainready_runtime.models.loading import (
    load_config,
    load_model,
    load_tokenizer,
    meta_model,
    model_load_errors,
    needs_text_class,
)
from trainready_runtime.models.quantization import DEQUANTIZED, stored_quantization
from trainready_runtime.models.structure import decoder_of, name_of
from trainready_runtime.models.weights import Weights, held, read_model, stored_name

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
            self._lacks_towers = needs_text_class(self.config, self.files.folder)
        with model_load_errors(str(self.adapter or self.files.name)):
            self.text_only = self._lacks_towers or (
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

    def render_chat(self, messages: list[dict[str, str]]) -> str | None:
        """Applies the chat template. Returns None if there is none, or it rejects these messages."""
        with suppress(Exception):  # a template is a program, and may raise anything
            return str(
                self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        return None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.render_chat([QUESTION]))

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

    def load(self, folder: Path | None = None) -> Any:
        """Loads the model without the adapter. The weights stay memory-mapped, and are not read yet."""
        if not folder:
            fetch_weights(self.files, self.events.progress)
        with model_load_errors(str(folder or self.files.name)):
            return load_model(
                folder or self.files.folder,
                _CPU,
                as_stored=True,
                text_only=self.text_only,
                trust_remote_code=self.trust_remote_code,
            )

    def load_for(self, adapter: Path) -> Any:
        """Loads the model, with its embedding resized for any tokens that the adapter added."""
        model = self.load()
        name = self._weight_name(self.meta_model.get_input_embeddings()).removesuffix(".weight")
        with model_load_errors(str(adapter)):
            stored = load_peft_weights(str(adapter), device="cpu")
        for key in (f"base_model.model.{name}{part}.weight" for part in ("", ".base_layer")):
            if key in stored and len(stored[key]) != self.config.get_text_config().vocab_size:
                model.resize_token_embeddings(len(stored[key]), mean_resizing=False)
        return model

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

    @cached_property
    def merged(self) -> tuple[Any, Weights, Any]:
        return self.merge()

    def merge(self, *, in_fp32: bool = False) -> tuple[Any, Weights, Any]:
        """Returns the text config, the merged weights, and the model if it had to be merged in RAM.

        A merge in RAM uses the model's own dtype, which takes half the memory, unless `in_fp32` is set.
        """
        method = stored_quantization(self.config)
        if method not in (None, "4-bit", *DEQUANTIZED):
            cause = f"`{self.files.name}` is quantised with {method}, which cannot be undone here"
            raise Failure(cause, blame="input", hint=BASE_HINT if self.adapter else "give the 16-bit model")
        if method == "4-bit" and self.adapter:
            self.events.notice(
                f"`{self.files.name}` is stored in 4 bits, so the adapter is added to those rounded weights, "
                "as in training; `--base NAME` with the 16-bit original usually gives a better model"
            )
        fetch_weights(self.files, self.events.progress)
        text_config, model = copy.deepcopy(self.config.get_text_config()), None
        meta_head, meta_embedding = (
            self.meta_model.get_output_embeddings(),
            self.meta_model.get_input_embeddings(),
        )
        head, embedding = self._weight_name(meta_head), self._weight_name(meta_embedding)
        tie = (head, embedding) if meta_head.weight is meta_embedding.weight else None
        try:
            weights, text_config.tie_word_embeddings = self._merge_streaming(tie)
        except NotStreamable as reason:
            self.events.notice(f"the whole model is held in memory, since {reason}")
            model = self._merge_in_memory(in_fp32)
            weights = {name: held(tensor) for name, tensor in model.state_dict().items()}
            head = f"{name_of(model, model.get_output_embeddings())}.weight"
            embedding = f"{name_of(model, model.get_input_embeddings())}.weight"
            text_config.tie_word_embeddings = (
                weights[head].load().data_ptr() == weights[embedding].load().data_ptr()
            )
        rows = weights[stored_name(embedding, weights) or embedding].shape[0]
        text_config.vocab_size += rows - len(meta_embedding.weight)  # the adapter may have added tokens
        return text_config, weights, model

    def _merge_streaming(self, tie: tuple[str, str] | None) -> tuple[Weights, bool]:
        """Returns lazily merged weights, and whether the head is still tied to the embedding."""
        if (method := stored_quantization(self.config)) in DEQUANTIZED:
            raise NotStreamable(f"it must be unpacked from {method}")
        with model_load_errors(self.files.name):
            weights = read_model(self.files.folder)
        if not weights:
            raise NotStreamable("it is not stored as safetensors")
        if not self.adapter:
            return weights, bool(tie)
        # Loading it once rejects an adapter that does not fit before anything is written.
        self.with_adapter(self.load_for(self.adapter), self.adapter)
        adapter = adapters.read_adapter(self.adapter)
        transposed = {
            f"{name}.weight" for name, each in self.meta_model.named_modules() if isinstance(each, Conv1D)
        }
        return adapters.merge(weights, adapter, transposed, tie), bool(tie) and not adapter.touches(tie)

    def _merge_in_memory(self, in_fp32: bool) -> Any:
        if not self.adapter:
            return self.load()
        model = self.load_for(self.adapter)
        if stored_quantization(self.config) == "4-bit":
            model = model.dequantize()
        tuned = self.with_adapter(model.float() if in_fp32 else model, self.adapter)
        _untie_adapted_head(tuned)
        if not hasattr(tuned.base_model, "merge_and_unload"):
            cause = "an adapter of this kind cannot be merged into weights"
            raise Failure(cause, blame="input", hint="`--format adapter` writes it as it is")
        merged = tuned.merge_and_unload()
        return self._with_towers(merged) if self.text_only and not self._lacks_towers else merged

    def _with_towers(self, text_model: Any) -> Any:
        """Puts a language model that was merged on its own back into the multimodal model."""
        whole = load_model(self.files.folder, _CPU, as_stored=True, trust_remote_code=self.trust_remote_code)
        whole.set_submodule(name_of(whole, decoder_of(whole)), decoder_of(text_model))
        whole.set_output_embeddings(text_model.get_output_embeddings())
        return whole

    def _weight_name(self, module: Any) -> str:
        return f"{name_of(self.meta_model, module)}.weight"


def _untie_adapted_head(tuned: Any) -> None:
    """Unties the head from the embedding if either has LoRA, since merging changes only that one."""
    layers = tuned.get_output_embeddings(), tuned.get_input_embeddings()
    if any(isinstance(layer, LoraLayer) for layer in layers):
        head, embedding = (getattr(layer, "base_layer", layer) for layer in layers)
        if head.weight is embedding.weight:
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
