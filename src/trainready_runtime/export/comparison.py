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
    return replies_from(logits_of(model, rows), rows)


def replies_from(logits: Tensor, rows: list[list[int]]) -> list[Reply]:
    best = logits.topk(TOP_K)
    return [
        Reply(
            tokens=row,
            best={str(n + 1): list(zip(tokens[n], values[n], strict=True)) for n in range(len(row))},
        )
        for row, tokens, values in zip(rows, best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def compare(tuned: Any, replies: list[Reply]) -> Comparison:
    """Runs the trained model on the export's replies, with and without its adapter, and compares them."""
    rows = [reply["tokens"] for reply in replies]
    trained, base = _at_positions(logits_of(tuned, rows), replies), None
    if hasattr(tuned, "disable_adapter"):
        with tuned.disable_adapter():
            base = _at_positions(logits_of(tuned, rows), replies)
    return measure(replies, trained, base)


def _at_positions(logits: Tensor, replies: list[Reply]) -> Tensor:
    positions = [(row, int(read) - 1) for row, reply in enumerate(replies) for read in reply["best"]]
    return torch.stack([logits[position] for position in positions])


def measure(replies: list[Reply], trained: Tensor, base: Tensor | None = None) -> Comparison:
    """Compares the export's logits with the reference's, on the export's top tokens at each position.

    `trained` and `base` have one row of logits for each position of the replies.
    """
    candidates = [best[:TOP_K] for reply in replies for best in reply["best"].values()]
    tokens = torch.tensor([[token for token, _ in best] for best in candidates])
    exported = torch.tensor([[logit for _, logit in best] for best in candidates])
    spread, reference = trained.std(1), trained.gather(1, tokens)

    def distance(one: Tensor, other: Tensor) -> float:
        # The standard deviation ignores a constant offset, since llama.cpp gives log-probabilities.
        return float(((one - other).std(1) / spread).square().mean().sqrt().nan_to_num(1e9, 1e9))

    return Comparison(
        positions=len(candidates),
        same_tokens=int((trained.argmax(1) == tokens[:, 0]).sum()),
        worst_miss=float(((trained.amax(1) - reference[:, 0]) / spread).max().nan_to_num(1e9, 1e9)),
        deviation=distance(exported, reference),
        base_deviation=None if base is None else distance(exported, base.gather(1, tokens)),
        adapter_effect=None if base is None else distance(reference, base.gather(1, tokens)),
    )
