"""A PEFT model of a known family, taken over for training."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Embedding

from trainready_kernels import Operations
from trainready_kernels.adapters import LoraOps
from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine import generation
from trainready_runtime.backends.engine.blocks import AttentionBlock, Context, MlpBlock
from trainready_runtime.backends.engine.cuda_graphs import CapturedPass, GraphCache
from trainready_runtime.backends.engine.projection import Projection
from trainready_runtime.backends.engine.stack import Stack
from trainready_runtime.backends.hf import head_losses
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import Compute
from trainready_runtime.data.examples import Row
from trainready_runtime.models import families
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.batches import Batch, packed_groups


class Engine:
    """The model comes on the CPU, and moves a layer at a time, so it need never fit on the device whole."""

    def __init__(
        self,
        model: Any,
        compute: Compute,
        operations: Operations,
        attention: Attention,
        plan: MemoryPlan,
        *,
        products: LoraOps | None = None,
        quantize: bool = False,
    ) -> None:
        self.compute, self.operations, self.attention = compute, operations, attention
        self.products = products or LoraOps(operations.passes)
        base = model.get_base_model()
        decoder = base.get_decoder()
        self.config, self.rotary = decoder.config, decoder.rotary_emb.to(compute.device)
        self.stack = Stack(compute.device, len(decoder.layers))
        self.stack.arrange(plan)
        self.recorder = GraphCache(self.stack)
        for layer in decoder.layers:
            self._add_layer(layer, quantize)
            self.stack.place_weights()
        self.norm = self._factors(decoder.norm)
        self.embedding = decoder.embed_tokens
        for weight in {base.lm_head.weight, *(() if plan.embedding_on_host else (self.embedding.weight,))}:
            weight.data = weight.data.to(compute.device, compute.dtype, copy=True)
        self.embedding.to(self.embedding.weight.device)
        self.head: Tensor = base.lm_head.weight.data

    @property
    def plan(self) -> MemoryPlan:
        return self.stack.plan

    def arrange(self, plan: MemoryPlan) -> None:
        self.recorder.forget()
        self.stack.arrange(plan)

    def updated(self) -> None:
        self.stack.outdate()
        if self.recorder.recording:
            self.recorder.recording.stale = True

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        return packed_groups(rows, self.plan.tokens)

    def losses(
        self, batch: Batch, *, per_token: bool = False, adapters: bool = True, temperature: float = 1.0
    ) -> Tensor:
        hidden, batch = self.embed(batch.tokens), batch.to(self.compute.device)
        context = Context(self.tables(batch.positions), partial(self.attention, batch), adapters)
        if torch.is_grad_enabled():
            anchor = torch.empty(0, requires_grad=True)
            runner = self.recorder.runner((batch.lengths, adapters), hidden, context)
            hidden = _Pass.apply(anchor, hidden, runner, context)  # type: ignore[no-untyped-call]
        else:
            self.recorder.forget()
            hidden = self.stack.infer(hidden, context)
        if len(batch.predicting) < len(hidden):
            hidden = hidden.index_select(0, batch.predicting)
        hidden = self.operations.rms_norm(hidden, *self.norm)
        return head_losses(self, self.config, hidden, self.head, batch, per_token, temperature)

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
        return generation.generate(self, prompts, sampling)

    def embed(self, tokens: Tensor) -> Tensor:
        device, table = self.compute.device, self.embedding.weight.device
        if table != device and self.stack.activation_lane.pinned and type(self.embedding) is Embedding:
            # From other memory the host would wait for all the GPU's work so far.
            weight = self.embedding.weight.data
            hidden = torch.empty(len(tokens), weight.shape[1], dtype=weight.dtype, pin_memory=True)
            torch.index_select(weight, 0, tokens.cpu(), out=hidden)
        else:
            hidden = self.embedding(tokens.to(table, non_blocking=table.type == "cuda"))
        return hidden.to(device, self.compute.dtype, non_blocking=device.type == "cuda")

    def tables(self, positions: Tensor) -> dict[str | None, families.Tables]:
        like = torch.empty(0, dtype=self.compute.dtype, device=self.compute.device)
        if self.config.model_type != "gemma3_text":
            return {None: self.rotary(like, positions[None])}
        return {kind: self.rotary(like, positions[None], kind) for kind in set(self.config.layer_types)}

    def _add_layer(self, layer: Any, quantize: bool) -> None:
        def project(*modules: Any) -> Projection:
            return Projection(modules, self.compute, self.operations.passes, quantize=quantize)

        attention, mlp = layer.self_attn, layer.mlp
        names = ["input_layernorm", None, "post_attention_layernorm", None]
        if hasattr(layer, "pre_feedforward_layernorm"):
            names[1:] = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
        norms: list[Any] = [name and self._factors(getattr(layer, name)) for name in names]
        for name in "q_norm", "k_norm":
            if hasattr(attention, name):
                getattr(attention, name).to(self.compute.device)
        qkv, out = project(attention.q_proj, attention.k_proj, attention.v_proj), project(attention.o_proj)
        gate_up, down = project(mlp.gate_proj, mlp.up_proj), project(mlp.down_proj)
        means = self.operations, self.products
        self.stack.blocks += [
            AttentionBlock(*means, norms[0], qkv, out, norms[1], attention),
            MlpBlock(*means, norms[2], gate_up, down, norms[3], families.activation(self.config)),
        ]

    def _factors(self, norm: Any) -> tuple[Tensor, float]:
        weight, eps = families.norm_factors(norm)
        return weight.detach().to(self.compute.device, copy=True), eps


class _Pass(torch.autograd.Function):
    """To autograd the stack is one node. Its backward adds to the adapters' gradients by itself."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, hidden: Tensor, stack: Stack | CapturedPass, context: Context
    ) -> Tensor:
        ctx.stack, ctx.context = stack, context
        hidden, ctx.passed = stack.forward(hidden, context)
        return hidden

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.stack.backward(ctx.passed, ctx.context, grad)
        return (None,) * 4
