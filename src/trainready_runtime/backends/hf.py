"""The backends that keep transformers' model, and let autograd compute the gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from trainready_kernels import Operations
from trainready_kernels.adapters import LoraOps
from trainready_runtime.backends.base import Head, Sampling, head_losses
from trainready_runtime.backends.images.encoder import ImageEncoder
from trainready_runtime.backends.images.inputs import ForwardInputs, ImageSource
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.backends.opaque_head import OpaqueHead, Run, probe_head
from trainready_runtime.backends.opaque_layers import OpaqueLayers, WeightUsedOutsideItsLayer
from trainready_runtime.core.devices import Compute
from trainready_runtime.data.examples import Row
from trainready_runtime.models import families
from trainready_runtime.models.blocks.base import Block
from trainready_runtime.models.structure import structure_of
from trainready_runtime.models.towers import VisionTowers
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.batches import Batch, Images, packed_groups, padded_groups
from trainready_runtime.ops.context import Context

_PROBE_TOKENS = 8


class HFBackend(torch.nn.Module):
    """Runs any causal model through its own forward pass, with our chunked loss.

    Not every model can keep packed examples apart, so rows of similar length are padded instead.
    Models differ in how they batch images, so in a micro-batch with images each example runs by itself.
    """

    def __init__(
        self, model: Any, compute: Compute, operations: Operations, images: ImageSource | None = None
    ) -> None:
        super().__init__()
        self.model, self.compute, self.operations, self.plan = (
            model.train(),
            compute,
            operations,
            MemoryPlan(),
        )
        self.layers = OpaqueLayers(self.base, self._decoder_layers(), compute.device)
        self.head: OpaqueHead | None = None  # until `probe` has found it, the logits are computed whole
        self._can_offload_weights = True
        self.towers = VisionTowers(self.base) if images else None
        self.image_inputs = ForwardInputs(self.base, images, compute) if images else None
        if self.towers:
            self.towers.prepare()

    @property
    def base(self) -> Any:
        return self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model

    def arrange(self, plan: MemoryPlan) -> None:
        if not self._can_offload_weights:
            plan = replace(plan, offloaded_layers=frozenset())
        if plan.checkpointed_blocks and not self.plan.checkpointed_blocks and not self.layers.layers:
            self.base.gradient_checkpointing_enable({"use_reentrant": False})
        self.layers.arrange(plan)
        self.plan = plan

    def probe(self) -> list[str]:
        """Runs a few tokens, to learn what the model does around its layers and its head.

        Returns a notice for each way in which the run will take more memory than was planned.
        """
        rows = torch.arange(_PROBE_TOKENS, device=self.compute.device)[None]
        find_head = partial(probe_head, self.base.get_output_embeddings(), self._logits, rows)

        def guarded() -> OpaqueHead | None:
            with self.layers.guarding_weights():
                return find_head()

        notices = []
        with torch.no_grad(), self._autocast():
            try:
                self.head = self(guarded)
            except WeightUsedOutsideItsLayer:
                if self.plan.offloaded_layers:
                    notices.append(
                        "this model uses weights outside of their layer, so they cannot be offloaded"
                    )
                self._can_offload_weights = False
                self.arrange(self.plan)
                self.head = self(find_head)
        if not self.head:
            notices.append(
                "this model computes its logits in an unusual way, so they take more memory than planned"
            )
        return notices

    def updated(self) -> None:
        """Does nothing, since this backend keeps no copies of the parameters."""

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        groups = padded_groups(rows, self.plan.tokens)
        if self.image_inputs:
            self.image_inputs.expect(groups)
        return groups

    def expect_next(self, rows: Sequence[Row]) -> None:
        if self.image_inputs:
            self.image_inputs.expect(padded_groups(rows, self.plan.tokens), afterwards=True)

    def losses(
        self, batch: Batch, *, per_token: bool = False, adapters: bool = True, temperature: float = 1.0
    ) -> Tensor:
        with self._autocast(), nullcontext() if adapters else self.model.disable_adapter():
            losses: Tensor = self(partial(self._losses, batch, per_token, temperature))
        return losses

    def forward(self, work: Callable[[], Any]) -> Any:
        """Runs `work`. Whatever uses the weights goes through this module's call, which FSDP hooks."""
        return work()

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, images: Sequence[Images] = ()
    ) -> list[list[int]]:
        if not any(images):
            return self._generate(prompts, sampling, {})
        assert self.image_inputs
        completions = []
        for prompt, own in zip(prompts, images, strict=True):
            completions += self._generate([prompt], sampling, self.image_inputs.of(torch.tensor(prompt), own))
        return completions

    def _generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, image_inputs: dict[str, Any]
    ) -> list[list[int]]:
        def padded(rows: list[Tensor]) -> Tensor:
            return pad_sequence(rows, batch_first=True, padding_side="left").to(self.compute.device)

        rows = [torch.tensor(prompt) for prompt in prompts]
        ends = list(sampling.end_tokens)
        # The model's own defaults, such as a top-k, would sample from another distribution than is trained.
        original = self.base.generation_config
        randomness: dict[str, Any] = {"do_sample": False}
        if sampling.temperature:
            randomness = {"do_sample": True, "top_k": 0, "temperature": sampling.temperature}
        self.base.generation_config = GenerationConfig(
            **randomness,
            use_cache=True,
            max_new_tokens=sampling.max_new_tokens,
            eos_token_id=ends,
            pad_token_id=ends[0],
        )
        try:
            with self._autocast():
                inputs, mask = padded(rows), padded([torch.ones_like(row) for row in rows])
                sampled = self.base.eval().generate(input_ids=inputs, attention_mask=mask, **image_inputs)
        finally:
            self.base.train().generation_config = original
            if self.towers:
                self.towers.turn_dropout_off()
        return [sampling.cut(row) for row in sampled[:, inputs.shape[1] :].tolist()]

    def _decoder_layers(self) -> list[Any]:
        return [self.base.get_submodule(name) for name in structure_of(self.base).layers]

    def _logits(self, rows: Tensor, **image_inputs: Any) -> Tensor:
        logits: Tensor = self.model(input_ids=rows, use_cache=False, **image_inputs).logits
        return logits

    def _outputs(self, rows: Tensor, **image_inputs: Any) -> Tensor:
        """Returns the head's input [rows, length, dim], or the logits if the head is not known."""
        run: Run = partial(self._logits, **image_inputs)
        return self.head.inputs(run, rows) if self.head else run(rows)

    def _predicting_outputs(self, batch: Batch) -> Tensor:
        # The padding follows the tokens, so a causal model needs no mask to hide it.
        rows = pad_sequence(list(torch.split(batch.tokens, list(batch.lengths))), batch_first=True)
        example = torch.bucketize(batch.predicting, batch.boundaries[1:].long(), right=True)
        return self._outputs(rows)[example, batch.positions[batch.predicting]]

    def _predicting_outputs_with_images(self, batch: Batch, host_tokens: Tensor) -> Tensor:
        assert self.image_inputs
        outputs, lengths = [], list(batch.lengths)
        for tokens, on_host, images in zip(
            torch.split(batch.tokens, lengths), torch.split(host_tokens, lengths), batch.images, strict=True
        ):
            outputs.append(self._outputs(tokens[None], **self.image_inputs.of(on_host, images))[0])
        return torch.cat(outputs)[batch.predicting]

    def _losses(self, host_batch: Batch, per_token: bool, temperature: float) -> Tensor:
        batch = host_batch.to(self.compute.device)
        if batch.images:
            outputs = self._predicting_outputs_with_images(batch, host_batch.tokens)
        else:
            outputs = self._predicting_outputs(batch)
        if not self.head:
            logits = outputs.float() / temperature
            del outputs
            return cross_entropy(logits, batch.targets, reduction="none" if per_token else "sum")
        return self.head.losses(
            self.operations, outputs, batch.targets, per_token=per_token, temperature=temperature
        )

    def _autocast(self) -> torch.autocast:
        dtype = self.compute.dtype
        return torch.autocast(self.compute.device.type, dtype, enabled=dtype != torch.float32)


class PatchedHFBackend(HFBackend):
    """Computes a known family's blocks with our kernels on packed examples, under autograd.

    It serves what the engine cannot: full fine-tuning, dropout, FSDP and Apple's GPUs. Each decoder
    layer is still called as a module, so checkpointing, offloading and FSDP's hooks apply.
    """

    def __init__(
        self,
        model: Any,
        compute: Compute,
        operations: Operations,
        attention: Attention,
        images: ImageSource | None = None,
    ) -> None:
        self.spec = families.describe(model.get_base_model() if isinstance(model, PeftModel) else model)
        super().__init__(model, compute, operations, images)
        self.attention = attention
        self.encoder: ImageEncoder | None = None
        if images:
            assert self.spec.vision and self.towers
            self.encoder = ImageEncoder(self.spec.vision, self.towers, images, compute, operations)

    def probe(self) -> list[str]:
        """Does nothing, since the spec says it all."""
        return []

    def groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        groups = packed_groups(rows, self.plan.tokens)
        if self.encoder:
            self.encoder.expect(groups)
        return groups

    def expect_next(self, rows: Sequence[Row]) -> None:
        if self.encoder:
            self.encoder.expect(packed_groups(rows, self.plan.tokens), afterwards=True)

    def _decoder_layers(self) -> list[Any]:
        return [layer.module for layer in self.spec.layers]

    def _losses(self, host_batch: Batch, per_token: bool, temperature: float) -> Tensor:
        spec, operations, images = self.spec, self.operations, None
        if host_batch.images:
            assert self.encoder
            images = self.encoder.place(host_batch)
            host_batch = replace(host_batch, tokens=images.tokens)
        batch = host_batch.to(self.compute.device)
        embeds = spec.embedding(batch.tokens)
        rope = spec.rope_tables(images.rope_positions if images else batch.positions, embeds)
        context = Context(
            operations, LoraOps(operations.passes), self.attention, batch, batch.positions, rope
        )
        hidden = spec.first_hidden(batch.tokens, embeds, context, images)
        for layer in spec.layers:
            hidden, side = layer.module(hidden, run_instead=partial(_run_blocks, layer.blocks, context))
            context = replace(context, side=side)
        return head_losses(
            Head.of(spec),
            operations,
            spec.norm(hidden[batch.predicting], context),
            batch.targets,
            per_token=per_token,
            temperature=temperature,
            chunk_rows=self.plan.loss_rows,
        )


def _run_blocks(
    blocks: Sequence[Block], context: Context, hidden: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the output and all side tensors so far. It may run twice, so it leaves `context` alone."""
    context = replace(context, side=dict(context.side))
    for block in blocks:
        hidden = block.compute(hidden, context)
    return hidden, context.side
