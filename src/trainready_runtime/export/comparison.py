"""Compares an export's logits with those that transformers and PEFT compute for the trained model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainready_runtime.core.protocol import Comparison, Reply

TOP_K = 16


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
