"""A model as transformers runs it. In a known family our operations stand in for its own."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from trainready_kernels import Operations
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import Compute
from trainready_runtime.data.examples import Row
from trainready_runtime.models import families
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.batches import Batch, packed_groups, padded_groups


class HFBackend(torch.nn.Module):
    """Any causal model. Not all can keep packed examples apart, so here rows of like length are padded."""

    def __init__(self, model: Any, compute: Compute) -> None:
        super().__init__()
        self.model, self.compute, self.plan = model.train(), compute, MemoryPlan()

    @property
    def base(self) -> Any:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def arrange(self, plan: MemoryPlan) -> None:
        if plan.recomputed and not self.plan.recomputed:
            self.base.gradient_checkpointing_enable({"use_reentrant": False})
        self.plan = plan

    def updated(self) -> None:
        """It computes on the parameters themselves."""

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        return padded_groups(rows, self.plan.tokens)

    def losses(
        self, batch: Batch, *, per_token: bool = False, adapters: bool = True, temperature: float = 1.0
    ) -> Tensor:
        with self._autocast(), nullcontext() if adapters else self.model.disable_adapter():
            losses: Tensor = self(
                batch.to(self.compute.device), per_token, temperature
            )  # FSDP hooks the call
        return losses

    def forward(self, batch: Batch, per_token: bool, temperature: float) -> Tensor:
        # The padding follows the tokens, so a causal model needs no mask to hide it.
        rows = pad_sequence(list(torch.split(batch.tokens, list(batch.lengths))), batch_first=True)
        logits = self.model(input_ids=rows, use_cache=False).logits
        example = torch.bucketize(batch.predicting, batch.boundaries[1:].long(), right=True)
        chosen = logits[example, batch.positions[batch.predicting]].float()
        chosen = chosen if temperature == 1 else chosen / temperature
        return cross_entropy(chosen, batch.targets, reduction="none" if per_token else "sum")

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
        def padded(rows: list[Tensor]) -> Tensor:
            return pad_sequence(rows, batch_first=True, padding_side="left").to(self.compute.device)

        rows = [torch.tensor(prompt) for prompt in prompts]
        ends = list(sampling.end_tokens)
        # The model's own defaults, such as a top-k, would draw from another distribution than is trained.
        own, self.base.generation_config = self.base.generation_config, GenerationConfig(
            do_sample=True, top_k=0, temperature=sampling.temperature, use_cache=True,
            max_new_tokens=sampling.max_new_tokens, eos_token_id=ends, pad_token_id=ends[0],
        )  # fmt: skip
        try:
            with self._autocast():
                inputs, mask = padded(rows), padded([torch.ones_like(row) for row in rows])
                drawn = self.base.eval().generate(input_ids=inputs, attention_mask=mask)
        finally:
            self.base.train().generation_config = own
        return [sampling.cut(row) for row in drawn[:, inputs.shape[1] :].tolist()]

    def _autocast(self) -> torch.autocast:
        dtype = self.compute.dtype
        return torch.autocast(self.compute.device.type, dtype, enabled=dtype != torch.float32)


class PatchedHFBackend(HFBackend):
    """For what the engine does not do. Only this model's own modules change, and no class."""

    def __init__(self, model: Any, compute: Compute, operations: Operations, attention: Attention) -> None:
        super().__init__(model, compute)
        self.operations, self.attention = operations, attention
        decoder = self.base.get_decoder()
        for layer in decoder.layers:
            layer.self_attn.forward = partial(_attention, layer.self_attn, operations)
            layer.mlp.forward = partial(_mlp, layer.mlp, operations, families.activation(decoder.config))
        for module in decoder.modules():
            if isinstance(module, type(decoder.norm)):
                module.forward = partial(_norm, module, operations)

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        return packed_groups(rows, self.plan.tokens)

    def forward(self, batch: Batch, per_token: bool, temperature: float) -> Tensor:
        decoder = self.base.get_decoder()
        hidden = decoder(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            attention_mask=batch.tokens.new_empty(1, 1, 0, 0),  # given four dimensions, it builds no mask
            use_cache=False,
            attend=partial(self.attention, batch),
        ).last_hidden_state[0, batch.predicting]
        return head_losses(
            self, decoder.config, hidden, self.base.lm_head.weight, batch, per_token, temperature
        )


def head_losses(
    network: Any, config: Any, hidden: Tensor, head: Tensor, batch: Batch, per_token: bool, temperature: float
) -> Tensor:
    softcap = families.final_softcap(config)
    if temperature != 1:  # the same as dividing the logits, which never exist whole
        hidden, softcap = hidden / temperature, softcap and softcap / temperature
    operations: Operations = network.operations
    return operations.linear_cross_entropy(
        hidden, head, batch.targets, softcap=softcap, per_row=per_token, chunk_rows=network.plan.loss_rows
    )


def _norm(norm: Any, operations: Operations, x: Tensor) -> Tensor:
    return operations.rms_norm(x, *families.norm_factors(norm))


def _mlp(mlp: Any, operations: Operations, activation: Any, x: Tensor) -> Any:
    return mlp.down_proj(operations.swiglu(mlp.gate_proj(x), mlp.up_proj(x), activation))


def _attention(
    attention: Any, operations: Operations, *, attend: families.Attend | None = None, **given: Any
) -> Any:
    if attend is None:  # generation is left to transformers
        return type(attention).forward(attention, **given)
    x = given["hidden_states"].squeeze(0)
    projected = (projection(x) for projection in (attention.q_proj, attention.k_proj, attention.v_proj))
    mixed = families.mix(attention, operations, given["position_embeddings"], attend, *projected)
    return attention.o_proj(mixed)[None], None
