"""Runs transformers' model in fp32 on the CPU, with only one layer's weights in RAM at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from torch.nn import Embedding, Linear, Module, ModuleList

from trainready_runtime.models.checkpoint import Checkpoint
from trainready_runtime.models.stored_experts import placeholder
from trainready_runtime.models.weights import Weights, map_file, shard_files

Sources = dict[Tensor, Callable[[], Tensor]]  # how to read each parameter
_HEAD_ROWS_AT_ONCE = 2**14


def load_with_placeholders(meta_model: Any, checkpoint: Checkpoint, folder: Path) -> Any:
    """Loads a model whose computed weights take no memory, and hold no values until `stream` reads them.

    transformers would stack or dequantise all of them as it loads. The other weights are memory-mapped.
    """
    mapped = {name: tensor for path in shard_files(folder) for name, tensor in map_file(path).items()}
    config = copy.deepcopy(meta_model.config)
    vars(config).pop("quantization_config", None)
    dtype = max(checkpoint.weights.values(), key=lambda weight: weight.count).dtype
    tensors = {}
    for name, weight in checkpoint.weights.items():
        if weight.is_computed:
            tensors[name] = placeholder(weight.shape, dtype)
        else:
            tensors[name] = mapped[checkpoint.stored_names[name]]
    model, report = type(meta_model).from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation="eager",
        use_kernels=False,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:  # transformers has filled these with random numbers
        raise ValueError(f"its files lack {len(missing)} of its weights, such as `{min(missing)}`")
    model.name_or_path = str(folder)  # PEFT compares it with the adapter's base model
    return model


def sources_in(model: Any, weights: Weights) -> Sources:
    """Matches parameters with their weights. The model's own memory map would keep every page in RAM."""
    return {
        parameter: weights[name].load
        for name, parameter in model.named_parameters()
        if name in weights and weights[name].shape == parameter.shape
    }


def stream(model: Any, sources: Sources) -> Any:
    """Adds hooks that load each layer's weights in fp32 for its forward pass, and free them afterwards."""
    resting: dict[Tensor, Tensor] = {}  # what each parameter holds between forward passes

    def read(parameter: Tensor) -> Tensor:
        return sources[parameter]() if parameter in sources else parameter.data

    def fetch(unit: Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        for parameter in filter(torch.is_floating_point, unit.parameters()):
            resting[parameter] = parameter.data
            parameter.data = read(parameter).float()
        return tuple(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments)

    def fetch_rows(table: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Loads only the rows that are looked up. Gemma 4's per-layer table would take 10 GB."""
        if len(arguments) != 1:
            return fetch(table, arguments)
        tokens, rows = arguments[0].unique(return_inverse=True)
        resting[table.weight] = table.weight.data
        table.weight.data = read(table.weight)[tokens].float()
        return (rows,)

    def release(unit: Module, *_: object) -> None:
        for parameter in filter(torch.is_floating_point, unit.parameters()):
            parameter.data = resting.pop(parameter)

    head, vocabulary = model.get_output_embeddings(), model.config.get_text_config().vocab_size
    for unit in set(_units(model)):
        if unit is head and type(head) is Linear and head.bias is None:
            unit.forward = partial(_logits_in_chunks, partial(read, head.weight))
            continue
        if isinstance(unit, Embedding) and unit.num_embeddings == vocabulary:
            unit.padding_idx = None  # it matters only for gradients, and would lie beyond the loaded rows
            unit.register_forward_pre_hook(fetch_rows)
        else:
            unit.register_forward_pre_hook(fetch)
        unit.register_forward_hook(release)
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):  # bitsandbytes' layer
            module.compute_dtype = torch.float32
    return model


def _logits_in_chunks(read_head: Callable[[], Tensor], hidden: Tensor) -> Tensor:
    chunks = torch.split(read_head(), _HEAD_ROWS_AT_ONCE)
    return torch.cat([hidden.float() @ rows.float().T for rows in chunks], dim=-1)


def _units(module: Module) -> Iterator[Module]:
    """Yields the modules that are loaded as a whole.

    Layers are not split, since one may use a weight without calling its module.
    """
    if isinstance(module, ModuleList):
        yield from module
    elif isinstance(module, BaseTunerLayer) or next(module.parameters(recurse=False), None) is not None:
        yield module
    else:
        for child in module.children():
            yield from _units(child)
