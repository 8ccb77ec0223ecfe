"""Lists the ways to checkpoint the engine's blocks, with what each saves and recomputes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from trainready_runtime.backends import schedule
from trainready_runtime.models.blocks.base import Block, Chunking, Keepable
from trainready_runtime.models.blocks.cost import Cost, Sizing

Kept = Mapping[int, frozenset[Keepable]]
"""Maps the index of each checkpointed block to the activations that it keeps nevertheless."""

_USUALLY_KEPT: frozenset[Keepable] = frozenset({"branch"})


class BlockKind(NamedTuple):
    """What blocks of one kind need, once it is settled whether they are checkpointed."""

    chunked_by: Chunking
    longest_chunk: int | None
    checkpointed: bool
    not_kept: int  # how many of its keepable activations it recomputes
    saved_bytes: int  # for each token of the micro-batch
    working_bytes: int  # for each token of a chunk
    temporary_bytes: int

    def chunk_tokens(self, tokens: int, wanted: int, longest: int) -> int:
        """Returns how many of a micro-batch's `tokens` the block takes at a time, at most."""
        most = {"tokens": wanted, "examples": max(wanted, longest), None: tokens}[self.chunked_by]
        return min(tokens, most, self.longest_chunk or tokens)


@dataclass(frozen=True)
class Checkpointing:
    """One choice of blocks to checkpoint, with its consequences for each token."""

    blocks: frozenset[int]
    kept: Kept
    saved_bytes: int  # over all blocks
    largest_saved_bytes: int  # of one block
    recompute_flops: int
    kinds: Counter[BlockKind]


class CheckpointingChoices:
    def __init__(self, costs: Mapping[Block, Cost], sizing: Sizing) -> None:
        self.blocks, self.costs = list(costs), list(costs.values())
        self.keepable = [block.keepable(sizing) for block in self.blocks]

    def for_counts(self, counts: list[int], *, with_whole_kinds: bool) -> list[Checkpointing]:
        """Lists the ways to checkpoint each of these numbers of blocks.

        It begins either with the blocks that save the most, or with those that are cheapest to recompute.
        `with_whole_kinds` adds the counts at which the last block of one kind has been taken.
        """
        usual = [_USUALLY_KEPT.intersection(own) for own in self.keepable]
        recomputed = [self._recomputed(index, kept) for index, kept in enumerate(usual)]
        sizes = [cost.saved_bytes for cost in recomputed]
        per_flop = [cost.saved_bytes / max(cost.recompute_flops, 1) for cost in recomputed]
        block_sets = []
        for gains in sizes, per_flop:
            whole_kinds = accumulate(count for _, count in sorted(Counter(gains).items(), reverse=True))
            own_counts = sorted({*counts, *whole_kinds}) if with_whole_kinds else counts
            block_sets += [schedule.checkpointed_blocks(gains, count) for count in own_counts]
        choices: list[Kept] = [{index: usual[index] for index in each} for each in dict.fromkeys(block_sets)]
        if len(self.blocks) in counts:
            choices += [kept for kept in self._with_all_checkpointed() if kept not in choices]
        return [self.of(kept) for kept in choices]

    def of(self, kept: Kept) -> Checkpointing:
        kinds, flops = [], 0
        for index, (block, cost) in enumerate(zip(self.blocks, self.costs, strict=True)):
            recomputed, not_kept = Cost(), 0
            if index in kept:
                recomputed = self._recomputed(index, kept[index])
                not_kept = len(self.keepable[index]) - len(kept[index])
            flops += recomputed.recompute_flops
            kind = BlockKind(
                chunked_by=block.chunked_by,
                longest_chunk=block.longest_chunk,
                checkpointed=index in kept,
                not_kept=not_kept,
                saved_bytes=cost.input_bytes + cost.saved_bytes - recomputed.saved_bytes,
                working_bytes=cost.working_bytes + recomputed.saved_bytes,
                temporary_bytes=cost.temporary_bytes,
            )
            kinds.append(kind)
        sizes = [kind.saved_bytes for kind in kinds]
        return Checkpointing(frozenset(kept), kept, sum(sizes), max(sizes), flops, Counter(kinds))

    def _with_all_checkpointed(self) -> list[Kept]:
        """Lists what the blocks can then keep, from nothing to all, by the FLOPs spared for each byte."""
        rates = {_flops_a_byte(cost) for own in self.keepable for cost in own.values()}
        return [
            {
                index: frozenset(name for name, cost in own.items() if _flops_a_byte(cost) > least)
                for index, own in enumerate(self.keepable)
            }
            for least in [*sorted(rates, reverse=True), 0]
        ]

    def _recomputed(self, index: int, kept: frozenset[Keepable]) -> Cost:
        """Returns the bytes that checkpointing a block frees, and the FLOPs that it adds."""
        cost, shares = self.costs[index], [self.keepable[index][name] for name in kept]
        return Cost(
            saved_bytes=cost.saved_bytes - sum(share.saved_bytes for share in shares),
            recompute_flops=cost.recompute_flops - sum(share.recompute_flops for share in shares),
        )


def _flops_a_byte(cost: Cost) -> float:
    return cost.recompute_flops / cost.saved_bytes
