"""Trains a few rows of the embedding and the head, with no gradient for the rest of either table.

The rows are the parameters of PEFT's `trainable_token_indices`, and autograd delivers their gradients.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor

from trainready_runtime.backends.base import Head
from trainready_runtime.models.spec import ModelSpec


class TokenRows:
    """Takes the wrappers' place. `spec` is the given spec with the plain embedding and head."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        embedding, head = spec.embedding.token_adapter, spec.head.token_adapter
        self.spec = replace(spec, embedding=embedding.base_layer, head=head.base_layer)
        self.embedding_rows, self.head_rows = _adopt(embedding, device), _adopt(head, device)  # one, if tied
        tokens = embedding.token_indices["default"]
        self.tokens = torch.tensor(tokens, device=device)
        self.original_head_rows = head.base_layer.weight.data[tokens].to(device)
        padding = embedding.base_layer.padding_idx  # torch gives this token's embedding no gradient
        self.is_padding = torch.tensor([each == padding for each in tokens], device=device)
        scale = embedding._get_embed_scale()  # by which Gemma's embedding multiplies its output
        self.embedding_scale = 1.0 if scale is None else float(scale)

    @staticmethod
    def are_trained(spec: ModelSpec) -> bool:
        return isinstance(spec.embedding, TrainableTokensWrapper)

    def write_head(self, *, adapters: bool = True) -> None:
        """Puts the current rows into the head's weight, or without `adapters` the original ones."""
        weight = self.spec.head.weight.data
        weight[self.tokens] = (self.head_rows.detach() if adapters else self.original_head_rows).to(
            weight.dtype
        )

    def embed(self, tokens: Tensor, embeds: Tensor) -> Tensor:
        """Replaces the embeddings of the trained tokens."""
        rows = torch.where(self.is_padding[:, None], self.embedding_rows.detach(), self.embedding_rows)
        matches = tokens.to(embeds.device, non_blocking=embeds.is_cuda)[:, None] == self.tokens
        # As a matmul, the gradient is summed in fp32 and in a fixed order.
        trained = (matches.float() @ rows).to(embeds.dtype) * self.embedding_scale
        return torch.where(matches.any(1, keepdim=True), trained, embeds)

    def attach_gradient(
        self, losses: Tensor, head: Head, hidden: Tensor, targets: Tensor, temperature: float
    ) -> Tensor:
        """Returns each token's loss unchanged, but with a gradient for the head's rows.

        That gradient needs only these rows' probabilities. They follow from the losses, since a loss is the
        log-sum-exp of all logits minus the target's logit.
        """
        hidden, softcap = head.fold_scale(hidden.detach(), temperature)

        def capped(logits: Tensor) -> Tensor:
            return torch.tanh(logits.float() / softcap) * softcap if softcap else logits.float()

        with torch.no_grad():  # rounded to the compute dtype, as the loss's own logits were
            target_logits = capped((hidden[:, None] @ head.weight[targets][:, :, None]).flatten())
            row_logits = capped(hidden @ head.weight[self.tokens].T)
            is_target = targets[:, None] == self.tokens
            relative = (row_logits - target_logits[:, None]).masked_fill(is_target, 0)
            grad_logits = torch.exp(relative - losses[:, None]) - is_target.float()
        surrogate = (grad_logits * capped(hidden.float() @ self.head_rows.T)).sum(1)
        return losses + (surrogate - surrogate.detach())


def _adopt(layer: Any, device: torch.device) -> Tensor:
    rows: Tensor = layer.trainable_tokens_delta["default"]
    rows.data = rows.data.to(device, torch.float32)
    return rows
