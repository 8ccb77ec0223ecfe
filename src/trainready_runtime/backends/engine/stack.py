"""Runs the blocks in order, and moves their weights and activations as the memory plan says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainready_runtime.backends import schedule
from trainready_runtime.backends.disk import Disk, DiskTensors, read_ahead
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.backends.offload import CopyStreams, OffloadedTensors
from trainready_runtime.models.blocks.base import Block, Saved
from trainready_runtime.models.blocks.parts import Loader, Part
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.ops.context import Context

_SLACK = 1.02  # kernels save a little that no plan counts, and a copy that starts late stalls the pass


@dataclass
class Pending:
    """What one block needs for its backward pass."""

    hidden: Tensor
    saved: Sequence[Saved]
    offloaded: OffloadedTensors | None = None


class Stack:
    """The blocks of a model, from the input embeddings to the last hidden states."""

    def __init__(self, device: torch.device, plan: MemoryPlan, disk: Disk | None = None) -> None:
        self.plan, self.disk = plan, disk
        self.blocks: list[Block] = []
        self.activation_streams, self.weight_streams = CopyStreams(device), CopyStreams(device)
        self.offloaded_weights: dict[int, OffloadedTensors] = {}  # by block
        self._layers: list[range] = []  # the indices of each layer's blocks
        self._grad_padding = 0

    def add_layer(self, blocks: Sequence[Block], loader: Loader) -> None:
        """Loads a layer's weights, and offloads them at once if the plan says so."""
        for part in (part for block in blocks for part in block.parts):
            part.load(loader)
            if isinstance(part, Projection):
                self._grad_padding = max(self._grad_padding, part.padding)
        self._layers.append(range(len(self.blocks), len(self.blocks) + len(blocks)))
        self.blocks += blocks
        self.place_weights()

    def arrange(self, plan: MemoryPlan) -> None:
        self.plan = plan
        self.place_weights()

    def place_weights(self) -> None:
        """Offloads the weights of the plan's layers, and brings all others back."""
        on_disk = {  # by offloaded block
            index: layer in self.plan.disk_layers
            for layer, indices in enumerate(self._layers)
            if layer in self.plan.offloaded_layers
            for index in indices
        }
        # First what goes to disk, which frees host pages for the rest.
        for index in sorted(on_disk, key=lambda index: not on_disk[index]):
            weights = self.offloaded_weights.get(index)
            if weights and isinstance(weights, DiskTensors) != on_disk[index]:
                self.offloaded_weights.pop(index).restore()
            if index not in self.offloaded_weights:
                self.offloaded_weights[index] = self._offloadable(self.blocks[index], on_disk[index])
            self.offloaded_weights[index].release()
        for index in self.offloaded_weights.keys() - on_disk.keys():
            self.offloaded_weights.pop(index).restore()

    def mark_stale(self) -> None:
        for block in self.blocks:
            for part in block.parts:
                part.mark_stale()

    def parts_to_refresh(self) -> list[Part]:
        """Lists the parts whose copies of the adapters stay in VRAM from one pass to the next."""
        resident = [block for index, block in enumerate(self.blocks) if index not in self.offloaded_weights]
        return [part for block in resident for part in block.parts if part.keeps_adapter_copies()]

    def quantize_fp8(self) -> None:
        for index, block in enumerate(self.blocks):
            if index in self.offloaded_weights:
                self.offloaded_weights.pop(index).restore()
            for part in block.parts:
                part.quantize_fp8()
            self.place_weights()

    def infer(self, hidden: Tensor, context: Context) -> Tensor:
        """Runs forward, and saves nothing."""
        for index in self._with_weights(range(len(self.blocks))):
            hidden = self.blocks[index].forward(hidden, context, save=False)[0]
        return hidden

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, list[Pending]]:
        """Returns the output, and what `backward` needs. `hidden` itself may get offloaded."""
        pending: list[Pending] = []
        budget = self.plan.activation_budget
        # Memory peaks at the end, so the first blocks' activations have the whole pass in which to leave.
        to_send = 0 if budget is None else _SLACK * self.plan.saved_token_bytes * len(hidden) - budget
        on_device: list[OffloadedTensors] = []
        for index in self._with_weights(range(len(self.blocks))):
            block = self.blocks[index]
            save, keep = index not in self.plan.checkpointed_blocks, self.plan.kept.get(index, ())
            out, saved = block.forward(hidden, context, save=save, keep=keep)
            pending.append(Pending(hidden, saved))
            if budget is not None:
                activations = pending[-1].offloaded = self._activations(block, pending[-1], out, context)
                on_device.append(activations)
                if to_send > 0:
                    activations.send()
                    to_send -= activations.bytes
                while sum(each.bytes for each in on_device) > budget:
                    on_device.pop(0).release()
            hidden = out
        for activations in on_device:  # a CUDA graph must not end with a copy still running
            activations.wait()
        return hidden, pending

    def backward(
        self, pending: list[Pending], context: Context, grad: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Adds to the adapters' gradients. Returns the gradients of the input and of the side inputs."""
        dim, context.side_grads = grad.shape[1], {}
        grad = torch.nn.functional.pad(grad, (0, self._grad_padding))
        for index in self._with_weights(range(len(self.blocks))[::-1]):
            current = pending.pop()
            if current.offloaded:
                current.offloaded.fetch()
                self._prefetch([each.offloaded for each in reversed(pending) if each.offloaded])
                current.offloaded.restore()
                current.offloaded = None
            self.blocks[index].backward(current.hidden, context, current.saved, grad)
        return grad[:, :dim], context.side_grads

    def _activations(self, block: Block, pending: Pending, out: Tensor, context: Context) -> OffloadedTensors:
        """Gathers what the block saved, except for weights and for what other blocks still read."""
        tensors = [pending.hidden, *(tensor for saved in pending.saved for tensor in saved.tensors)]
        weights = [tensor for part in block.parts for tensor in part.device_tensors()]
        return OffloadedTensors(
            tensors, self.activation_streams, but=[out, *context.shared_tensors(), *weights]
        )

    def _prefetch(self, coming: list[OffloadedTensors]) -> None:
        sizes, budget = [each.bytes for each in coming], self.plan.activation_budget or 0
        for activations in coming[: schedule.prefetched_activations(sizes, budget, len(self.blocks))]:
            activations.fetch()

    def _offloadable(self, block: Block, on_disk: bool) -> OffloadedTensors:
        if on_disk:
            assert self.disk
            return self.disk.offload(block.parts)
        tensors = [tensor for part in block.parts for tensor in part.frozen_tensors()]
        return OffloadedTensors(tensors, self.weight_streams)

    def _read_ahead(self, coming: list[int]) -> None:
        if self.plan.disk_layers:
            read_ahead(map(self.offloaded_weights.__getitem__, coming), self.offloaded_weights.values())

    def _with_weights(self, order: Sequence[int]) -> Iterator[int]:
        """Yields each block's index when its weights are in VRAM, with the next ones on their way."""
        offloaded = self.offloaded_weights
        if not offloaded:
            yield from order
            return
        for index in [index for index in order if index in offloaded][schedule.STREAMED_BLOCKS :]:
            offloaded[index].release()  # an earlier pass may have left them
        for turn in schedule.weight_turns(order, offloaded):
            index = turn.block
            for ahead in turn.fetch:
                if not offloaded[ahead].on_device:
                    self._read_ahead(turn.coming)
                    offloaded[ahead].fetch()
            self._read_ahead(turn.coming)
            if index in offloaded:
                offloaded[index].wait()
                for part in self.blocks[index].parts:
                    part.mark_stale()  # the host's copy holds the adapters as they were at the start
            yield index
            if turn.release:
                offloaded[index].release()
