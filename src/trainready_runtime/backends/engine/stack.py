"""The blocks in a row, and where their weights and activations are at each moment."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainready_runtime.backends.engine.blocks import Block, Context, Kept
from trainready_runtime.backends.engine.offload import CopyStreams, OffloadedTensors
from trainready_runtime.backends.engine.projection import Projection
from trainready_runtime.backends.memory import MemoryPlan, recompute_split

_SLACK = 1.02  # kernels keep a little that no plan counts, and a copy that starts late stalls the pass
_STREAMED_AT_A_TIME = 3  # blocks


def spread(count: int, among: int) -> set[int]:
    """So many of the numbers below `among`, evenly apart."""
    return {place * among // count for place in range(count)}


@dataclass
class Passed:
    """A block that awaits its backward pass."""

    hidden: Tensor
    kept: list[Kept]
    parcel: OffloadedTensors | None


class Stack:
    """Blocks alternate: attention, then the MLP."""

    def __init__(self, device: torch.device, layers: int) -> None:
        self.layers = layers
        self.blocks: list[Block] = []
        self.activation_lane, self.weight_lane = CopyStreams(device), CopyStreams(device)
        self.streamed: dict[int, OffloadedTensors] = {}
        self.arrange(MemoryPlan())

    def arrange(self, plan: MemoryPlan) -> None:
        self.plan = plan
        mlps, attentions = (
            spread(count, self.layers) for count in recompute_split(plan.recomputed, self.layers)
        )
        self.recomputed = {2 * layer + 1 for layer in mlps} | {2 * layer for layer in attentions}
        self.place_weights()

    def place_weights(self) -> None:
        # The first layer stays if any does, so that a pass can start while the next one's weights travel.
        layers = set(range(self.layers)) - spread(self.layers - self.plan.streamed, self.layers)
        for number, block in enumerate(self.blocks):
            if number // 2 in layers:
                if number not in self.streamed:
                    self.streamed[number] = OffloadedTensors(
                        [*block.first.frozen, *block.second.frozen], self.weight_lane
                    )
                self.streamed[number].release()
        for number in [number for number in self.streamed if number // 2 not in layers]:
            self.streamed.pop(number).unwrap()

    def outdate(self) -> None:
        for block in self.blocks:
            block.first.stale = block.second.stale = True

    @property
    def resident(self) -> list[Projection]:
        """Those whose matrix stays on the device between passes."""
        blocks = (block for number, block in enumerate(self.blocks) if number not in self.streamed)
        return [each for block in blocks for each in (block.first, block.second) if not each.parts]

    def quantize_fp8(self) -> None:
        for number, block in enumerate(self.blocks):
            if parcel := self.streamed.pop(number, None):
                parcel.unwrap()
            block.first.quantize_fp8()
            block.second.quantize_fp8()
            del parcel
            self.place_weights()

    def infer(self, hidden: Tensor, context: Context) -> Tensor:
        for number in self._with_weights(range(len(self.blocks))):
            hidden = self.blocks[number].forward(hidden, context, keep_inner=False)[0]
        return hidden

    def forward(self, hidden: Tensor, context: Context) -> tuple[Tensor, list[Passed]]:
        passed: list[Passed] = []
        room = self.plan.kept_bytes
        # Memory peaks at the end, so the first blocks' activations have the whole pass to leave.
        to_send = 0 if room is None else _SLACK * self.plan.kept_token_bytes * len(hidden) - room
        held: list[OffloadedTensors] = []
        for number in self._with_weights(range(len(self.blocks))):
            out, kept = self.blocks[number].forward(hidden, context, keep_inner=number not in self.recomputed)
            passed.append(Passed(hidden, kept, None))
            if room is not None:
                parcel = OffloadedTensors(
                    [hidden, *(x for piece in kept for x in piece.tensors)], self.activation_lane
                )
                passed[-1].parcel = parcel
                held.append(parcel)
                if to_send > 0:
                    parcel.send()
                    to_send -= parcel.bytes
                while sum(each.bytes for each in held) > room:
                    held.pop(0).release()
            hidden = out
        for parcel in held:  # a recorded pass may leave no copy running
            parcel.wait()
        return hidden, passed

    def backward(self, passed: list[Passed], context: Context, grad: Tensor) -> None:
        spare = max(projection.spare for block in self.blocks for projection in (block.first, block.second))
        grad = torch.nn.functional.pad(grad, (0, spare))
        for number in self._with_weights(range(len(self.blocks))[::-1]):
            own = passed.pop()
            if own.parcel:
                own.parcel.fetch()
                self._fetch_ahead([each.parcel for each in reversed(passed) if each.parcel])
                own.parcel.unwrap()
                own.parcel = None
            self.blocks[number].backward(own.hidden, context, own.kept, grad)

    def _fetch_ahead(self, parcels: list[OffloadedTensors]) -> None:
        """Less far as the pass goes on. At full speed they would hold up weights that are needed sooner."""
        most = self.plan.kept_bytes or 0
        least = min(most, 2 * max((parcel.bytes for parcel in parcels), default=0))
        room = least + (most - least) * len(parcels) // len(self.blocks)
        for parcel in parcels:
            if (room := room - parcel.bytes) < 0:
                break
            parcel.fetch()

    def _with_weights(self, order: Sequence[int]) -> Iterator[int]:
        """Has each block's weights on the device in its turn, and the next two that wait on their way."""
        coming = [number for number in order if number in self.streamed]
        for number in coming[_STREAMED_AT_A_TIME:]:
            self.streamed[number].release()
        coming += coming[::-1]  # the next pass is likely to turn back, so the last ones stay for it
        for number in order:
            for ahead in coming[:_STREAMED_AT_A_TIME]:
                self.streamed[ahead].fetch()
            if parcel := self.streamed.get(number):
                parcel.wait()
                self.blocks[number].first.stale = self.blocks[number].second.stale = True
            yield number
            if parcel and coming.pop(0) not in coming[:_STREAMED_AT_A_TIME]:
                parcel.release()
