"""Merges the adapter of the model to export: tensor by tensor where possible, and else in RAM."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from trainready_runtime.core.errors import Failure
from trainready_runtime.export import adapters
from trainready_runtime.export.adapters import NotStreamable
from trainready_runtime.export.source_model import BASE_HINT, SourceModel
from trainready_runtime.models.hub import fetch_weights
from trainready_runtime.models.quantization import DEQUANTIZED, stored_quantization
from trainready_runtime.models.structure import decoder_of, is_within, name_of, structure_of
from trainready_runtime.models.weights import Weights, in_memory


@dataclass(frozen=True)
class Merged:
    config: Any  # the text model's, with the vocabulary and the tying that the adapter left
    weights: Weights  # by their names in `model`
    model: Any  # on the meta device, unless `is_in_memory`
    is_in_memory: bool

    @property
    def text_weights(self) -> Weights:
        """The weights without those of the towers."""
        towers = structure_of(self.model).towers
        return {name: weight for name, weight in self.weights.items() if not is_within(name, towers)}


def merge(source: SourceModel, *, in_fp32: bool = False) -> Merged:
    """Returns the merged model.

    A merge in RAM uses the model's own dtype, which takes half the memory, unless `in_fp32` is set.
    """
    _check_quantization(source)
    fetch_weights(source.files, source.events.progress)
    config, model = copy.deepcopy(source.config.get_text_config()), source.meta_model
    try:
        weights, config.tie_word_embeddings = _merge_lazily(source)
    except NotStreamable as reason:
        source.events.notice(f"the whole model is held in memory, since {reason}")
        model = _merge_in_memory(source, in_fp32)
        weights = {name: in_memory(tensor) for name, tensor in model.state_dict().items()}
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        config.tie_word_embeddings = head.weight.data_ptr() == embedding.weight.data_ptr()
    rows = weights[_weight_name(model, model.get_input_embeddings())].shape[0]
    config.vocab_size += rows - len(source.meta_model.get_input_embeddings().weight)  # the adapter's tokens
    return Merged(config, weights, model, is_in_memory=model is not source.meta_model)


def _check_quantization(source: SourceModel) -> None:
    """Refuses a quantisation that cannot be undone, and says what becomes of the others."""
    method, name = stored_quantization(source.config), source.files.name
    if method in DEQUANTIZED:
        source.events.notice(
            f"`{name}` is stored as {method}. The export starts from its weights unpacked to 16 bits, "
            "so it can be larger than the original"
        )
    elif method == "4-bit" and source.adapter:
        source.events.notice(
            f"`{name}` is stored in 4 bits, so the adapter is added to those rounded weights, "
            "as in training; `--base NAME` with the 16-bit original usually gives a better model"
        )
    elif method not in (None, "4-bit"):
        cause = f"`{name}` is quantised with {method}, which cannot be undone here"
        raise Failure(cause, blame="input", hint=BASE_HINT if source.adapter else "give the 16-bit model")


def _merge_lazily(source: SourceModel) -> tuple[Weights, bool]:
    """Returns weights that are merged as they are loaded, and whether the head is tied to the embedding."""
    weights, model = source.checkpoint.weights, source.meta_model
    head = _weight_name(model, model.get_output_embeddings())
    embedding = _weight_name(model, model.get_input_embeddings())
    if embedding not in weights:
        raise NotStreamable(f"the model's files have no `{embedding}`")
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if is_tied and head in weights:  # transformers unties them if the files have two that differ
        is_tied = torch.equal(weights[head].load(), weights[embedding].load())
    if not source.adapter:
        return weights, is_tied
    adapter = source.read_adapter()
    tie = (head, embedding) if is_tied else None
    return adapters.merge(weights, adapter, tie), is_tied and not adapter.touches(tie)


def _merge_in_memory(source: SourceModel, in_fp32: bool) -> Any:
    model = _load_dequantized(source)
    if not source.adapter:
        return model
    source.resize_for(model, source.adapter)
    tuned = source.with_adapter(model.float() if in_fp32 else model, source.adapter)
    _untie_adapted_head(tuned)
    if not hasattr(tuned.base_model, "merge_and_unload"):
        cause = "an adapter of this kind cannot be merged into weights"
        raise Failure(cause, blame="input", hint="`--format adapter` writes it as it is")
    merged = tuned.merge_and_unload()
    return _with_towers(source, merged) if source.text_only and not source.lacks_towers else merged


def _load_dequantized(source: SourceModel, *, with_towers: bool = False) -> Any:
    model = source.load(with_towers=with_towers)
    return model.dequantize() if stored_quantization(source.config) == "4-bit" else model


def _with_towers(source: SourceModel, text_model: Any) -> Any:
    """Puts a language model that was merged on its own back into the multimodal model."""
    whole = _load_dequantized(source, with_towers=True)
    whole.set_submodule(name_of(whole, decoder_of(whole)), decoder_of(text_model))
    whole.set_output_embeddings(text_model.get_output_embeddings())
    return whole


def _untie_adapted_head(tuned: Any) -> None:
    """Unties the head from the embedding if either has LoRA, since merging changes only that one."""
    layers = tuned.get_output_embeddings(), tuned.get_input_embeddings()
    if any(isinstance(layer, LoraLayer) for layer in layers):
        head, embedding = (getattr(layer, "base_layer", layer) for layer in layers)
        if head.weight is embedding.weight:
            head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)


def _weight_name(model: Any, module: Any) -> str:
    return f"{name_of(model, module)}.weight"
