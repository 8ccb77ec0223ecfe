"""What all blocks share during one pass through a model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from trainready_kernels import Operations
from trainready_kernels.adapters import LoraOps
from trainready_runtime.ops.attention import Attention, Heads, HeadShape
from trainready_runtime.ops.batches import Batch, consecutive_groups
from trainready_runtime.ops.cache import Cache
from trainready_runtime.ops.image_attention import BidirectionalImages
from trainready_runtime.ops.kept_output import KeptOutput

CHUNK_TOKENS = 4096  # enough for a matmul to reach its full rate

RopeTables = tuple[Tensor, Tensor]  # cosines and sines, each [1, tokens, rotary_dim]


@dataclass
class Context:
    """A pass is one of three kinds.

    Training has a `batch` and no `cache`. Reading prompts has both. A decoding step has only the cache, and
    one token for each of its rows.
    """

    operations: Operations
    lora_ops: LoraOps
    attention: Attention
    batch: Batch | None
    positions: Tensor  # of each token within its example
    rope: dict[str, RopeTables]  # by the kind of layer
    cache: Cache | None = None
    adapters: bool = True  # False computes the base model
    side: dict[str, Tensor] = field(default_factory=dict)  # tensors that blocks pass on by name
    side_grads: dict[str, Tensor] = field(default_factory=dict)  # summed over the blocks that consume them
    bidirectional: BidirectionalImages | None = None
    chunk_tokens: int = CHUNK_TOKENS  # that a block takes at a time, which bounds its temporaries
    kept_attention: KeptOutput | None = None  # of the one checkpointed block that got this context

    @cached_property
    def example_chunks(self) -> list[tuple[slice, Context]]:
        """Lists the rows and the context of each chunk of whole examples. It is empty if one holds them all.

        A chunk has side tensors of its own, so a producer and its consumers must all work in chunks.
        """
        if not self.batch or self.cache:
            return []
        chunks = consecutive_groups(self.batch.lengths, self.chunk_tokens)
        return [self._chunk(examples) for examples in chunks] if len(chunks) > 1 else []

    def attend(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Computes attention in any of the three kinds of pass, and keeps the KV cache up to date."""
        if self.cache:
            keys, values = self.cache.store(heads, k, v)
            if not self.batch:
                return self.cache.attend(heads, q, keys, values, sinks, fused=self.attention.default.fused)
        assert self.batch
        out = self.attention(self.batch, heads, q, k, v, sinks, kept=self.kept_attention)
        if not self.bidirectional:
            return out
        fused = self.attention.kernels(HeadShape(q.shape[1], k.shape[1], q.shape[2])).fused
        return self.bidirectional.correct(out, heads, q, k, v, fused=fused)

    def shared_tensors(self) -> list[Tensor]:
        """Lists what several blocks read, and so must not be offloaded with one block's activations."""
        contexts = [self, *(own for _, own in self.example_chunks)]
        side = [tensor for context in contexts for tensor in context.side.values()]
        return [*(table for tables in self.rope.values() for table in tables), *side]

    def _chunk(self, examples: slice) -> tuple[slice, Context]:
        assert self.batch
        rows, batch = self.batch.rows_of(examples), self.batch.select(examples)
        return rows, replace(
            self,
            batch=batch,
            positions=batch.positions,
            rope={kind: (cos[:, rows], sin[:, rows]) for kind, (cos, sin) in self.rope.items()},
            side={},
            side_grads={},
            bidirectional=self.bidirectional.within(rows) if self.bidirectional else None,
        )
