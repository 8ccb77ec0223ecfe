"""Tells from a model's small files whether it generates text, and if not, says what it is instead."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from trainready_runtime.core.errors import Failure

_HINT = "give a model that writes text, such as `HuggingFaceTB/SmolLM2-135M-Instruct`"
_EMBEDDING_HINT = (
    "fine-tune it with Sentence Transformers: run `trainready install --with sentence-transformers`, "
    "and see docs/guides/embedding-models.md"
)
_HEADS = {
    r"For(Sequence|Token)Classification$|ForMultipleChoice$|RewardModel": (
        "a classifier, a reranker or a reward model"
    ),
    r"ForQuestionAnswering$": "a model that marks an answer in a given text",
    r"ForMaskedLM$": "an encoder",
    r"ForRetrieval$": "an embedding model",
}


def require_generative(name: str, folder: Path, config: dict[str, Any]) -> None:
    """Refuses a model that does not generate text. `config` is the content of `config.json`."""
    if kind := _other_kind(folder, config):
        cause = f"`{name}` is {kind}, and only generative (causal) language models can be trained"
        hint = _EMBEDDING_HINT if kind.startswith("an embedding model") else _HINT
        raise Failure(cause, blame="input", hint=hint)


def require_causal(name: str, text_config: Any) -> None:
    """Refuses a bidirectional decoder, such as PaliGemma's, which would see the token it must predict."""
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        cause = f"`{name}` attends to later tokens too, and only causal language models can be trained"
        raise Failure(cause, blame="input", hint=_HINT)


def is_language_model(model_type: str) -> bool:
    """Whether transformers has a class for this type that predicts the next token from text alone."""
    if model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return True
    if model_type not in auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return False
    model_class = getattr(transformers, auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[model_type])
    return "input_ids" in inspect.signature(model_class.forward).parameters


def _other_kind(folder: Path, config: dict[str, Any]) -> str | None:
    """Returns a phrase for what the model is, if it is not a causal language model."""
    # An embedding model may name the causal class that it was made from, but it lists a pooling step.
    modules = folder / "modules.json"
    if modules.is_file() and b"Pooling" in modules.read_bytes():
        return "an embedding model (sentence-transformers)"
    class_name = str((config.get("architectures") or [""])[0])
    for pattern, kind in _HEADS.items():
        if re.search(pattern, class_name):
            return f"{kind} (`{class_name}`)"
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        return None
    model_type = str(config.get("model_type"))
    if config.get("is_encoder_decoder"):
        return f"an encoder-decoder (`{class_name or model_type}`)"
    is_decoder = config.get("is_decoder") or config.get("causal")
    if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        return f"an encoder (`{class_name or model_type}`)"
    if class_name.endswith("Model") and class_name in auto.MODEL_MAPPING_NAMES.values():
        return f"an embedding model or a backbone with no language-model head (`{class_name}`)"
    return None
