"""transformers and PEFT as the measure of an export: in fp32 on the CPU, one layer in memory at a time."""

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
BEST = 16


def sources_in(model: Any, weights: Weights) -> Sources:
    """Read through the model's own mapping, every page would stay."""
    sources = {}
    for name, parameter in model.named_parameters():
        weight = weights.get(stored_name(name, weights) or "")
        if weight and (weight.shape, weight.dtype) == (parameter.shape, parameter.dtype):
            sources[parameter] = weight
    return sources


def stream(model: Any, sources: Sources) -> Any:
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
    """Whole layers, since a layer may use a weight without calling the module that holds it."""
    if isinstance(module, ModuleList):
        yield from module
    elif isinstance(module, BaseTunerLayer) or next(module.parameters(recurse=False), None) is not None:
        yield module
    else:
        for child in module.children():
            yield from _units(child)


@torch.no_grad()
def logits_of(model: Any, rows: Sequence[Sequence[int]]) -> Tensor:
    """Padding comes last, where a causal model's earlier tokens cannot see it."""
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    logits: Tensor = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits
    return logits[:, -tokens.shape[1] :].float()  # prompt tuning puts tokens of its own first


def replies_of(model: Any, rows: list[list[int]]) -> list[Reply]:
    best = logits_of(model, rows).topk(BEST)
    return [
        Reply(
            tokens=row,
            best={str(n + 1): list(zip(tokens[n], logits[n], strict=True)) for n in range(len(row))},
        )
        for row, tokens, logits in zip(rows, best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def compare(tuned: Any, replies: list[Reply]) -> Comparison:
    """At each position, over the tokens that the export likes best."""
    places = [(row, int(read) - 1) for row, reply in enumerate(replies) for read in reply["best"]]
    pairs = [best[:BEST] for reply in replies for best in reply["best"].values()]
    tokens = torch.tensor([[token for token, _ in best] for best in pairs])
    exported = torch.tensor([[logit for _, logit in best] for best in pairs])

    def expected() -> Tensor:
        logits = logits_of(tuned, [reply["tokens"] for reply in replies])
        return torch.stack([logits[place] for place in places])

    def distance(one: Tensor, other: Tensor) -> float:
        # A constant is free: llama.cpp gives logarithms of probabilities.
        return float(((one - other).std(1) / spread).square().mean().sqrt().nan_to_num(1e9, 1e9))

    trained = expected()
    spread, own = trained.std(1), trained.gather(1, tokens)
    comparison = Comparison(
        positions=len(places),
        same_tokens=int((trained.argmax(1) == tokens[:, 0]).sum()),
        worst_miss=float(((trained.amax(1) - own[:, 0]) / spread).max().nan_to_num(1e9, 1e9)),
        deviation=distance(exported, own),
        base_deviation=None,
        adapter_effect=None,
    )
    if hasattr(tuned, "disable_adapter"):
        with tuned.disable_adapter():
            base = expected().gather(1, tokens)
        comparison["base_deviation"] = distance(exported, base)
        comparison["adapter_effect"] = distance(own, base)
    return comparison
