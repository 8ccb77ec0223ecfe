"""Finds the parts of a transformers model from its modules: the language model, its experts, its routers.

This serves models that have no family file, so it goes by conventions and never by `model_type`. All of it
works on the meta device.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.nn import Embedding, Linear, Module, ModuleList, MultiheadAttention, Parameter
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

LINEAR = (Linear, Conv1D)


@dataclass(frozen=True)
class Structure:
    """The parts of any model, by the full names that `named_modules` and `named_parameters` give."""

    embedding: str
    head: str | None
    linears: dict[str, Module]  # the language model's linear layers that can take an adapter
    embeddings: list[str]  # the language model's lookup tables
    experts: dict[str, Parameter]  # the weights of routed experts, stacked as [experts, ., .]
    routers: list[str]
    read_directly: list[str]  # layers whose weight is used without a call, so an adapter would be ignored
    towers: list[str]  # what text never passes through: vision and audio encoders, and their projectors
    layers: list[str]  # the decoder layers, if the model declares that they can be checkpointed

    @property
    def vision_towers(self) -> list[str]:
        """Lists the towers and projectors that images pass through."""
        return [name for name in self.towers if not _is_for_audio(name)]


def structure_of(model: Any) -> Structure:
    """Finds the parts of a model that has no adapters yet."""
    modules: dict[str, Module] = dict(model.named_modules())
    embedding = name_of(model, model.get_input_embeddings())
    output = model.get_output_embeddings()
    head = None if output is None else name_of(model, output)
    towers = _towers(model, modules, head)
    text = {name: module for name, module in modules.items() if not is_within(name, towers)}

    experts = {
        f"{name}.{own}": parameter
        for name, module in text.items()
        if "expert" in f"{name} {type(module).__name__}".lower()
        for own, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    }
    routers = [f"{name}.{child}" for name, module in text.items() for child in _routers_in(module)]
    read_directly = [f"{name}.{child}" for name, module in text.items() for child in _read_directly(module)]
    left_alone = {*routers, *read_directly, *([head] if head else [])}
    linears: dict[str, Module] = {
        name: module
        for name, module in text.items()
        if isinstance(module, LINEAR) and not is_within(name, left_alone)
    }
    embeddings = [name for name, module in text.items() if isinstance(module, Embedding)]
    layers = _layers(model, text) if model.supports_gradient_checkpointing else []
    return Structure(embedding, head, linears, embeddings, experts, routers, read_directly, towers, layers)


def vision_weights(model: Any, parts: Structure) -> tuple[list[str], list[str]]:
    """Lists what can take an adapter in the vision towers: linear layers, and bare projection matrices."""
    towers = parts.vision_towers
    modules = {
        name: module
        for name, module in model.named_modules()
        if is_within(name, towers) and not _is_for_audio(name)
    }
    # PyTorch's own attention reads the weight of its `out_proj` directly.
    read_directly = {name for name, module in modules.items() if isinstance(module, MultiheadAttention)}
    linears = [
        name
        for name, module in modules.items()
        if isinstance(module, Linear) and not is_within(name, read_directly)
    ]
    matrices = [
        f"{name}.{own}"
        for name, module in modules.items()
        for own, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 2 and "projection" in own
    ]
    return linears, matrices


def _is_for_audio(name: str) -> bool:
    return "audio" in name or "speech" in name


def name_of(model: Any, module: Module) -> str:
    return str(next(name for name, each in model.named_modules() if each is module))


def is_within(name: str, parents: Iterable[str]) -> bool:
    """Whether `name` is one of `parents`, or lies below one."""
    words = name.split(".")
    return any(".".join(words[:length]) in parents for length in range(1, len(words) + 1))


def decoder_of(model: Any) -> Any:
    """Returns the text decoder without the head: the module that holds the token embedding and the layers."""
    embedding = model.get_input_embeddings()
    while hasattr(model, "get_decoder"):
        inner = model.get_decoder()
        # `get_decoder` goes by attribute names, and some models call their head `decoder`.
        if inner is model or not any(each is embedding for each in inner.modules()):
            break
        model = inner
    return model


def unshared_parameters(model: Module, layers: Sequence[Module]) -> list[list[Parameter]]:
    """Lists each layer's parameters, except those that are also used elsewhere in the model."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    return [[each for each in layer.parameters() if uses[id(each)] == 1] for layer in layers]


def _layers(model: Any, text: dict[str, Module]) -> list[str]:
    """Lists the outermost modules that sit in a list, and that transformers treats as layers."""
    layers: list[str] = []
    classes = model._no_split_modules or ()
    for name, module in text.items():
        is_layer = isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in classes
        if is_layer and name.rpartition(".")[2].isdigit() and not is_within(name, layers):
            layers.append(name)
    return layers


def _towers(model: Any, modules: dict[str, Module], head: str | None) -> list[str]:
    """Lists the outermost modules with weights that text never passes through."""
    if not model.config.sub_configs:
        return []
    decoder = name_of(model, decoder_of(model))
    text_config = type(model.config.get_text_config())
    towers: list[str] = []
    for name, module in modules.items():
        if not name or is_within(name, towers) or next(module.parameters(), None) is None:
            continue
        if any(part == name or part.startswith(f"{name}.") for part in (decoder, head or "")):
            continue
        if decoder and not is_within(name, [decoder]):
            is_tower = not is_within(name, [head or ""])
        elif isinstance(module, ModuleList):
            is_tower = False
        elif name.rpartition(".")[0] == decoder:  # Phi-4 keeps its encoders inside the decoder
            is_tower = any(_is_other_model(each, text_config) for each in module.modules())
        else:  # Llama 3.2 Vision has whole layers that run only when there is an image
            is_tower = hasattr(module, "cross_attn") and not hasattr(module, "self_attn")
        if is_tower:
            towers.append(name)
    return towers


def _is_other_model(module: Module, text_config: type) -> bool:
    return hasattr(module, "base_model_prefix") and not isinstance(module.config, text_config)


def _routers_in(block: Module) -> list[str]:
    """Lists the children of a mixture-of-experts block that decide how much each expert counts."""
    children = dict(block.named_children())
    if not any("expert" in f"{name} {type(child).__name__}".lower() for name, child in children.items()):
        return []
    return [
        name
        for name, child in children.items()
        if name in ("gate", "router")
        or "Router" in type(child).__name__
        or getattr(child, "out_features", None) == 1  # the gate of a shared expert
    ]


def _read_directly(mixer: Module) -> list[str]:
    """Lists the layers of a Mamba mixer whose weights go straight into its scan kernel."""
    if not (hasattr(mixer, "A_log") and hasattr(mixer, "D")):
        return []
    return [name for name in ("dt_proj", "out_proj") if hasattr(mixer, name)]
