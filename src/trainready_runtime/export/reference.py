"""Runs transformers and PEFT as the reference for an export: in fp32 on the CPU, one layer at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from torch.nn import Module, ModuleList
from torch.nn.utils.rnn import pad_sequence

from trainready_runtime.core.protocol import Comparison, Reply
from trainready_runtime.models.weights import Weight, Weights, stored_name

Sources = dict[Tensor, Weight]  # where to read each parameter from
TOP_K = 16


def sources_in(model: Any, weights: Weights) -> Sources:
    """Matches parameters with their stored weights.

    Reading through the model's own memory map would keep every page in RAM.
    """
    sources = {}
    for name, parameter in model.named_parameters():
        weight = weights.get(stored_name(name, weights) or "")
        if weight and (weight.shape, weight.dtype) == (parameter.shape, parameter.dtype):
            sources[parameter] = weight
    return sources


def stream(model: Any, sources: Sources) -> Any:
    """Adds hooks that load each layer's weights in fp32 for its forward pass, and free them afterwards."""
    mapped: dict[Tensor, Tensor] = {}

    def fetch(unit: Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        for parameter in filter(torch.is_floating_point, unit.parameters()):
            mapped[parameter], source = parameter.data, sources.get(parameter)
            parameter.data = (source.load() if source else parameter.data).float()
        return tuple(x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments)

    def release(unit: Module, *_: object) -> None:
        for parameter in filter(torch.is_floating_point, unit.parameters()):
            parameter.data = mapped.pop(parameter)

    for unit in set(_units(model)):
        unit.register_forward_pre_hook(fetch)
        unit.register_forward_hook(release)
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):  # bitsandbytes' layer
            module.compute_dtype = torch.float32
    return model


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


@torch.no_grad()
def logits_of(model: Any, rows: Sequence[Sequence[int]]) -> Tensor:
    """Returns the logits of right-padded rows. A causal model's tokens cannot see the padding."""
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    logits: Tensor = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    return logits[:, -tokens.shape[1] :].float()  # prompt tuning puts tokens of its own first


def replies_of(model: Any, rows: list[list[int]]) -> list[Reply]:
    """Returns the model's top tokens and their logits at every position of each row."""
    best = logits_of(model, rows).topk(TOP_K)
    return [
        Reply(
            tokens=row,
            best={str(n + 1): list(zip(tokens[n], logits[n], strict=True)) for n in range(len(row))},
        )
        for row, tokens, logits in zip(rows, best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def compare(tuned: Any, replies: list[Reply]) -> Comparison:
    """Compares the export's logits with the reference's, on the export's top tokens at each position."""
    positions = [(row, int(read) - 1) for row, reply in enumerate(replies) for read in reply["best"]]
    candidates = [best[:TOP_K] for reply in replies for best in reply["best"].values()]
    tokens = torch.tensor([[token for token, _ in best] for best in candidates])
    exported = torch.tensor([[logit for _, logit in best] for best in candidates])

    def expected() -> Tensor:
        logits = logits_of(tuned, [reply["tokens"] for reply in replies])
        return torch.stack([logits[position] for position in positions])

    def distance(one: Tensor, other: Tensor) -> float:
        # The standard deviation ignores a constant offset, since llama.cpp gives log-probabilities.
        return float(((one - other).std(1) / spread).square().mean().sqrt().nan_to_num(1e9, 1e9))

    trained = expected()
    spread, reference = trained.std(1), trained.gather(1, tokens)
    comparison = Comparison(
        positions=len(positions),
        same_tokens=int((trained.argmax(1) == tokens[:, 0]).sum()),
        worst_miss=float(((trained.amax(1) - reference[:, 0]) / spread).max().nan_to_num(1e9, 1e9)),
        deviation=distance(exported, reference),
        base_deviation=None,
        adapter_effect=None,
    )
    if hasattr(tuned, "disable_adapter"):
        with tuned.disable_adapter():
            base = expected().gather(1, tokens)
        comparison["base_deviation"] = distance(exported, base)
        comparison["adapter_effect"] = distance(reference, base)
    return comparison
