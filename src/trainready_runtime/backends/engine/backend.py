"""The engine: trains the adapters of a known family, with its own stack in place of transformers' layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import Embedding, Module

from trainready_kernels import Operations
from trainready_kernels.adapters import LoraOps
from trainready_runtime.backends.base import Head, Sampling, head_losses
from trainready_runtime.backends.disk import Disk
from trainready_runtime.backends.engine import generation
from trainready_runtime.backends.engine.cuda_graphs import CapturedPass, GraphCache
from trainready_runtime.backends.engine.stack import Stack
from trainready_runtime.backends.engine.token_rows import TokenRows
from trainready_runtime.backends.images.encoder import ImageEncoder
from trainready_runtime.backends.images.inputs import ImageSource
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.core.devices import Compute, trim_host_memory
from trainready_runtime.data.examples import Row
from trainready_runtime.models import families
from trainready_runtime.models.blocks.parts import Loader
from trainready_runtime.models.mapped_pages import MappedPages
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.spec import Layer
from trainready_runtime.models.towers import VisionTowers
from trainready_runtime.models.vision import PlacedImages
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.batches import Batch, Images, packed_groups
from trainready_runtime.ops.context import Context, RopeTables


class Engine:
    """Takes over a PEFT model on the CPU, a layer at a time, so the model never has to fit in VRAM whole."""

    def __init__(
        self,
        model: Any,
        compute: Compute,
        operations: Operations,
        attention: Attention,
        plan: MemoryPlan,
        *,
        lora_ops: LoraOps | None = None,
        on_layer_loaded: Callable[[Layer], None] = lambda layer: None,
        quantize: bool = False,
        plain_experts: bool = False,
        disk: Disk | None = None,
        images: ImageSource | None = None,
    ) -> None:
        self.compute, self.operations, self.attention = compute, operations, attention
        self.lora_ops = lora_ops or LoraOps(operations.passes)
        spec = families.describe(model.get_base_model())
        self.token_rows = TokenRows(spec, compute.device) if TokenRows.are_trained(spec) else None
        self.spec = spec = self.token_rows.spec if self.token_rows else spec
        self.stack = Stack(compute.device, plan, disk)
        self.graphs = GraphCache(self.stack)

        # A checkpoint that bitsandbytes quantised has its experts in 16 bits.
        four_bit = quantize or stored_quantization(model.config) == "4-bit"
        quantize_experts = four_bit and not plain_experts
        loader = Loader(compute, operations.passes, quantize, quantize_experts, operations.experts)
        mapped = MappedPages(model.parameters())
        for layer in spec.layers:
            self.stack.add_layer(layer.blocks, loader)
            on_layer_loaded(layer)
            if plan.disk_layers:
                _unmap_small_weights(layer.module)
                trim_host_memory()
            mapped.release()
        for part in spec.outer_parts:
            part.load(loader)
        if spec.rope:
            spec.rope.module.to(compute.device)
        tables = {spec.head.weight} if plan.embedding_on_host else {spec.head.weight, spec.embedding.weight}
        for table in tables:
            table.data = table.data.to(compute.device, compute.dtype, copy=True)
        spec.embedding.to(spec.embedding.weight.device)  # its buffers
        self.encoder: ImageEncoder | None = None
        if images:
            assert spec.vision
            towers = VisionTowers(model.get_base_model())
            towers.load(compute)
            towers.prepare()
            self.encoder = ImageEncoder(spec.vision, towers, images, compute, operations)
        mapped.release()

    @property
    def plan(self) -> MemoryPlan:
        return self.stack.plan

    def arrange(self, plan: MemoryPlan) -> None:
        self.graphs.clear()
        self.stack.arrange(plan)

    def updated(self) -> None:
        self.stack.mark_stale()
        for part in self.spec.outer_parts:
            part.mark_stale()
        if self.graphs.captured:
            self.graphs.captured.stale = True

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        groups = packed_groups(rows, self.plan.tokens)
        if self.encoder:
            self.encoder.expect(groups)
        return groups

    def expect_next(self, rows: Sequence[Row]) -> None:
        if self.encoder:
            self.encoder.expect(packed_groups(rows, self.plan.tokens), afterwards=True)

    def losses(
        self,
        batch: Batch,
        *,
        per_token: bool = False,
        adapters: bool = True,
        temperature: float = 1.0,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """`inputs_embeds` [tokens, dim] replaces the embedding's output, and gets a gradient if it asks."""
        hidden = self.hidden_states(batch, adapters=adapters, inputs_embeds=inputs_embeds)
        targets = batch.targets.to(hidden.device, non_blocking=hidden.is_cuda)
        head = Head.of(self.spec)
        token_rows = self.token_rows if adapters and torch.is_grad_enabled() else None
        losses = head_losses(
            head,
            self.operations,
            hidden,
            targets,
            per_token=per_token or token_rows is not None,
            temperature=temperature,
            chunk_rows=self.plan.loss_rows,
        )
        if not token_rows:
            return losses
        losses = token_rows.attach_gradient(losses, head, hidden, targets, temperature)
        return losses if per_token else losses.sum()

    def hidden_states(
        self, batch: Batch, *, adapters: bool = True, inputs_embeds: Tensor | None = None
    ) -> Tensor:
        """Returns the head's input for each token that `batch.predicting` names."""
        images = self.place_images(batch, adapters=adapters)
        tokens = images.tokens if images else batch.tokens
        if self.token_rows:
            self.token_rows.write_head(adapters=adapters)
        if inputs_embeds is None:
            embeds = self.embed(tokens, adapters=adapters)
        else:
            embeds = inputs_embeds.to(self.compute.dtype, copy=True)  # the stack may offload its input
        batch = batch.to(self.compute.device)
        rope = self.rope_tables(images.rope_positions if images else batch.positions)
        context = self.context(batch, batch.positions, rope)
        context.adapters, context.chunk_tokens = adapters, self.plan.chunk_tokens
        hidden = self.spec.first_hidden(tokens, embeds, context, images)
        # A CUDA graph keeps the RoPE tables and the attention of its capture, which depend on all of this.
        shape = batch.lengths, adapters, images.layout if images else None
        del embeds, images
        if torch.is_grad_enabled():
            runner = self.graphs.runner(shape, hidden, context)
            anchor = torch.empty(0, requires_grad=True)  # makes autograd call the backward pass
            hidden = _Pass.apply(anchor, runner, context, hidden, *context.side.values())  # type: ignore[no-untyped-call]
        else:
            self.graphs.clear()
            hidden = self.stack.infer(hidden, context)
        if len(batch.predicting) < len(hidden):
            hidden = hidden.index_select(0, batch.predicting)
        return self.spec.norm(hidden, context)

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, images: Sequence[Images] = ()
    ) -> list[list[int]]:
        if self.token_rows:
            self.token_rows.write_head()
        return generation.generate(self, prompts, sampling, images)

    def place_images(self, batch: Batch, *, adapters: bool = True) -> PlacedImages | None:
        """Encodes the images of a batch that is on the host, if it has any."""
        if not batch.images:
            return None
        assert self.encoder
        with nullcontext() if adapters else self.encoder.towers.without_adapters():
            return self.encoder.place(batch)

    def embed(self, tokens: Tensor, *, adapters: bool = True) -> Tensor:
        """Looks the tokens up, wherever the table is, and returns their embeddings on the device."""
        embedding, device = self.spec.embedding, self.compute.device
        table = embedding.weight.data
        if table.device != device and self.stack.activation_streams.pinned and type(embedding) is Embedding:
            # A copy from pageable memory would make the host wait for all of the GPU's queued work.
            embeds = torch.empty(len(tokens), table.shape[1], dtype=table.dtype, pin_memory=True)
            torch.index_select(table, 0, tokens.cpu(), out=embeds)
        else:
            embeds = embedding(tokens.to(table.device, non_blocking=table.is_cuda))
        embeds = embeds.to(device, self.compute.dtype, non_blocking=device.type == "cuda")
        return self.token_rows.embed(tokens, embeds) if self.token_rows and adapters else embeds

    def rope_tables(self, positions: Tensor) -> dict[str, RopeTables]:
        like = torch.empty(0, dtype=self.compute.dtype, device=self.compute.device)
        return self.spec.rope_tables(positions, like)

    def context(self, batch: Batch | None, positions: Tensor, rope: dict[str, RopeTables]) -> Context:
        return Context(self.operations, self.lora_ops, self.attention, batch, positions, rope)


def _unmap_small_weights(layer: Module) -> None:
    """Copies a loaded layer's norms and biases, which would keep their whole file mapped."""
    for parameter in layer.parameters():
        if parameter.is_cpu and parameter.ndim == 1:
            parameter.data = parameter.data.clone()


class _Pass(torch.autograd.Function):
    """The whole stack as one autograd node. Its backward pass adds to the adapters' gradients by itself."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, stack: Stack | CapturedPass, context: Context, hidden: Tensor, *side: Tensor
    ) -> Tensor:
        ctx.stack, ctx.context, ctx.side_names = stack, context, list(context.side)
        hidden, ctx.pending = stack.forward(hidden, context)
        return hidden.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, side_grads = ctx.stack.backward(ctx.pending, ctx.context, grad)
        ctx.context = None  # frees the side tensors, even if the caller keeps the loss
        grads = [None, None, None, grad_hidden, *map(side_grads.get, ctx.side_names)]
        # Copies, since a captured pass reuses its memory.
        return tuple(
            each.clone() if needed and each is not None else None
            for each, needed in zip(grads, ctx.needs_input_grad, strict=True)
        )
