"""Loads a language model and its tokenizer from a folder, as the class that its checkpoint names."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.utils import GENERATION_CONFIG_NAME

from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import Failure, as_failure, describe
from trainready_runtime.models.hub import TRUST_HINT, ModelFiles
from trainready_runtime.models.lora import WEIGHTS
from trainready_runtime.models.quantization import DEQUANTIZED, skipped_modules, stored_quantization
from trainready_runtime.models.stored_experts import SplitCheckpoint, split_checkpoint
from trainready_runtime.models.structure import decoder_of, name_of, structure_of
from trainready_runtime.models.weights import read_file, read_model

PROCESSOR_FILES = "*processor_config.json"


def load_config(
    folder: Path, *, layers: int | None = None, trust_remote_code: bool = False
) -> PreTrainedConfig:
    """Loads the configuration with dropout off. `layers` limits the depth, if the model allows that."""
    config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    config._attn_implementation = None  # use PyTorch's attention, even if the file asks for flash-attn
    text = config.get_text_config()
    if layers is not None and getattr(text, "num_hidden_layers", 0) > layers and not _depth_is_fixed(text):
        text.num_hidden_layers = layers
        if kinds := getattr(text, "layer_types", None):
            text.layer_types = kinds[:layers]
    turn_dropout_off(text)
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False  # only for a load-balancing loss, which we do not add
    return config


def turn_dropout_off(text_config: Any) -> None:
    """Zeroes the model's own dropout, which would make the loss depend on the micro-batch size."""
    for name in dropout_options(text_config):
        setattr(text_config, name, 0.0)


def dropout_options(text_config: Any) -> dict[str, float]:
    endings = "dropout", "pdrop", "dropout_prob", "layerdrop"
    options = vars(text_config).items()
    return {name: value for name, value in options if isinstance(value, float) and name.endswith(endings)}


def _depth_is_fixed(text_config: Any) -> bool:
    """Whether the shapes of other weights, or the settings of single layers, follow from the depth."""
    names = ("is_heterogeneous", "num_kv_shared_layers", "hidden_size_per_layer_input")
    return any(getattr(text_config, name, None) for name in names)


def load_tokenizer(files: ModelFiles, *, trust_remote_code: bool = False) -> Any:
    hint = "give a model that comes with its tokenizer"
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        cause = f"the tokenizer of `{files.name}` cannot be loaded: {describe(error)}"
        raise Failure(
            cause, blame="input", hint=TRUST_HINT if "trust_remote_code" in str(error) else hint
        ) from error
    if len(tokenizer) < 16:  # without its files, transformers makes one with no vocabulary
        raise Failure(f"`{files.name}` has no tokenizer", blame="input", hint=hint)
    beside = files.folder / "chat_template.json"  # older multimodal models keep it for their processor
    if not tokenizer.chat_template and beside.is_file():
        with model_load_errors(str(beside)):
            tokenizer.chat_template = json.loads(beside.read_bytes())["chat_template"]
    return tokenizer


def auto_class(config: Any, *, text_only: bool = False) -> Any:
    """Chooses the class that loads a checkpoint whole, or with `text_only` its language model alone.

    For some multimodal types, `AutoModelForCausalLM` builds only the language model, with other keys.
    """
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    if not whole or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    if causal and (text_only or causal == whole or causal in (config.architectures or ())):
        return AutoModelForCausalLM
    return AutoModelForMultimodalLM


def needs_text_class(config: Any, folder: Path) -> bool:
    """Whether the adapter or the weights in `folder` were saved from a multimodal model's text-only class."""
    if auto_class(config, text_only=True) is auto_class(config, text_only=False):
        return False
    whole = meta_model(config)
    if (folder / WEIGHTS).is_file():
        decoder = f"base_model.model.{name_of(whole, decoder_of(whole))}."
        towers = tuple(f"base_model.model.{tower}." for tower in structure_of(whole).towers)
        return not any(key.startswith((decoder, *towers)) for key in read_file(folder / WEIGHTS))
    stored = {word for key in read_model(folder) for word in key.split(".")}
    return bool(stored) and not any(name.rpartition(".")[2] in stored for name in structure_of(whole).towers)


def class_name(model: Any) -> str:
    """Returns the name to import from transformers to load this model."""
    built_in = type(model).__module__.startswith("transformers.")
    return type(model).__name__ if built_in and structure_of(model).towers else "AutoModelForCausalLM"


def meta_model(config: PreTrainedConfig, *, text_only: bool = False, trust_remote_code: bool = False) -> Any:
    """Builds the model on the meta device, where its weights take no memory."""
    auto = auto_class(config, text_only=text_only)
    with torch.device("meta"):
        return auto.from_config(config, trust_remote_code=trust_remote_code)


def load_model(
    folder: Path,
    compute: Compute,
    *,
    as_stored: bool = False,
    lazy_experts: bool = False,
    four_bit: bool = False,
    all_linears: bool = False,
    images: bool = False,
    layers: int | None = None,
    text_only: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """Loads the model onto the device, in the compute dtype.

    `as_stored` leaves it on the CPU in its own dtype instead, with the weights mapped from their files.
    With `lazy_experts` too, experts that cannot be mapped stay in their files, for the engine to read.
    With `all_linears`, `four_bit` also covers routers and the linear layers that are read directly.
    For a run with `images`, it leaves the vision tower in 16 bits.
    `layers` limits its depth. `text_only` takes the class without towers, where there is one.
    """
    config = load_config(folder, layers=layers, trust_remote_code=trust_remote_code)
    options: dict[str, Any] = {}
    split = None
    if lazy_experts and stored_quantization(config) in (None, "mxfp4"):
        split = split_checkpoint(folder, config.dtype)
    dequantized = stored_quantization(config) in DEQUANTIZED and not split
    if dequantized:
        config.quantization_config["dequantize"] = True
    elif four_bit and not stored_quantization(config):
        empty = meta_model(config, text_only=text_only, trust_remote_code=trust_remote_code)
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=compute.dtype,
            llm_int8_skip_modules=None if all_linears else skipped_modules(empty, images=images),
        )
    cut_later = layers is not None and _depth_is_fixed(config.get_text_config())
    options |= {
        "device_map": {"": "cpu" if as_stored or cut_later else compute.device},
        "attn_implementation": None if compute.fused_attention else "eager",
        "use_kernels": False,  # or transformers fetches its own from the Hub
        "output_loading_info": True,
    }
    if split:
        model, report = _load_split(folder, config, split, text_only, options)
    else:
        model, report = auto_class(config, text_only=text_only).from_pretrained(
            folder,
            config=config,
            dtype="auto" if as_stored else compute.dtype,
            trust_remote_code=trust_remote_code,
            **options,
        )
    if missing := report["missing_keys"]:  # transformers has filled these with random numbers
        raise ValueError(f"its files lack {len(missing)} of its weights, such as `{min(missing)}`")
    if dequantized:  # transformers 5.17 would undo the unpacking when it saves the model
        model._weight_conversions = None
    if dequantized and not as_stored:  # transformers 5.17 unpacks to bf16, whatever was asked for
        for parameter in model.parameters():
            if parameter.dtype == torch.bfloat16:
                parameter.data = parameter.data.to(compute.dtype)
    if cut_later:
        del decoder_of(model).layers[layers:]
        model.to("cpu" if as_stored else compute.device)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # it would repack the weights for inference only
    return model


def _load_split(
    folder: Path, config: Any, split: SplitCheckpoint, text_only: bool, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Like `from_pretrained`, but with placeholders for the experts."""
    quantization = vars(config).pop("quantization_config", None)  # or transformers would look for MXFP4
    empty = meta_model(config, text_only=text_only)
    model, report = type(empty).from_pretrained(
        None, config=empty.config, state_dict=split.tensors, dtype=split.dtype, **options
    )
    split.attach(model)
    if quantization:
        model.config.quantization_config = quantization
    if (folder / GENERATION_CONFIG_NAME).is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model, report


@contextmanager
def model_load_errors(name: str) -> Iterator[None]:
    """Blames errors on the model's files, except for a `RuntimeError`, which comes from torch or the GPU."""
    try:
        yield
    except Exception as error:
        failure = as_failure(error)
        if failure.blame in ("machine", "input") or isinstance(error, (RuntimeError, Failure)):
            raise
        hint = "check that the model's files are complete"
        if isinstance(error, ImportError):
            hint = "`trainready add PACKAGE` installs what it needs"
        raise Failure(f"`{name}` cannot be loaded: {failure.cause}", blame="input", hint=hint) from error
