"""Drawing answers through the blocks that train: no second copy of the weights, and nothing is merged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine.blocks import Context
from trainready_runtime.backends.engine.cuda_graphs import record
from trainready_runtime.core.devices import allows_graphs
from trainready_runtime.models import families
from trainready_runtime.ops.attention import Heads, masked
from trainready_runtime.ops.batches import Batch, continued, pack

if TYPE_CHECKING:
    from trainready_runtime.backends.engine.backend import Engine

_TOKENS_BETWEEN_LOOKS = 8  # asking whether all answers have ended makes the host wait for the GPU


@torch.no_grad()
def generate(engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
    device = engine.compute.device
    decoder = _Decoder(engine, prompts, sampling)
    ends = torch.tensor(sampling.end_tokens, device=device)
    step: Callable[[], object] = decoder.step
    drawn: list[Tensor] = []
    while len(drawn) < sampling.max_new_tokens:
        step()
        drawn.append(decoder.tokens.clone())
        if len(drawn) == 1 and allows_graphs(device) and not engine.stack.streamed:
            step = _recorded(decoder.step)
        looking = device.type == "cpu" or len(drawn) % _TOKENS_BETWEEN_LOOKS == 0
        if looking and torch.isin(torch.stack(drawn), ends).any(0).all():
            break
    return [sampling.cut(row) for row in torch.stack(drawn, 1).tolist()]


def _recorded(step: Callable[[], None]) -> Callable[[], object]:
    """One token is hundreds of tiny kernels, which a graph launches at once."""
    try:
        return record(step).replay
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # a library here cannot be recorded
        return step


class _Decoder:
    """Each row's last token and its position, and the keys and values of all before it."""

    def __init__(self, engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        self.engine, self.temperature, device = engine, sampling.temperature, engine.compute.device
        length = -(-(max(map(len, prompts)) + sampling.max_new_tokens) // 16) * 16  # masks want alignment
        self.places, self.rows = (
            torch.arange(length, device=device),
            torch.arange(len(prompts), device=device),
        )
        self.tables = engine.tables(self.places)
        self.tokens = torch.tensor([prompt[-1] for prompt in prompts], device=device)
        self.positions = torch.tensor([len(prompt) - 1 for prompt in prompts], device=device)
        self.cache: dict[int, Tensor] = {}  # by layer: [2, rows, heads, places, width]
        self.masks: dict[int | None, Tensor] = {}

        # Rows with the same prompt read it once.
        distinct = sorted({tuple(prompt) for prompt in prompts if len(prompt) > 1})
        count = max(1, engine.plan.tokens // max(map(len, prompts)))
        for start in range(0, len(distinct), count):
            self._read(distinct[start : start + count], prompts)

    def step(self) -> None:
        engine, self.masks = self.engine, {}
        tables = {
            kind: (cos[:, self.positions], sin[:, self.positions]) for kind, (cos, sin) in self.tables.items()
        }
        hidden = engine.stack.infer(engine.embed(self.tokens), Context(tables, self._attend_to_cache))
        logits = (engine.operations.rms_norm(hidden, *engine.norm) @ engine.head.T).float()
        if softcap := families.final_softcap(engine.config):
            logits = torch.tanh(logits / softcap) * softcap
        # The race of exponentials draws as `multinomial` does, without its wait for the GPU.
        chances = logits.div_(self.temperature).softmax(1)
        self.tokens.copy_(chances.div_(logits.exponential_().clamp_(min=1e-30)).argmax(1))
        self.positions += 1

    def _read(self, some: list[tuple[int, ...]], prompts: Sequence[Sequence[int]]) -> None:
        engine = self.engine
        batch = pack([continued(prompt[:-1], prompt[-1:]) for prompt in some])
        starts = dict(zip(some, batch.boundaries.tolist(), strict=False))
        copies = [
            (row, place, starts[tuple(prompt)] + place)
            for row, prompt in enumerate(prompts)
            if tuple(prompt) in starts
            for place in range(len(prompt) - 1)
        ]
        batch = batch.to(engine.compute.device)
        attend = partial(self._attend_and_store, batch, torch.tensor(copies).T.to(engine.compute.device))
        engine.stack.infer(engine.embed(batch.tokens), Context(engine.tables(batch.positions), attend))

    def _attend_and_store(
        self, batch: Batch, copies: Tensor, heads: Heads, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        rows, places, sources = copies
        keys, values = self._cache_of(heads, k)
        keys[rows, :, places], values[rows, :, places] = k[sources], v[sources]
        return self.engine.attention(batch, heads, q, k, v)

    def _attend_to_cache(self, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._cache_of(heads, k)
        keys[self.rows, :, self.positions], values[self.rows, :, self.positions] = k, v
        if heads.window not in self.masks:
            distance = self.positions[:, None, None, None] - self.places
            self.masks[heads.window] = (distance >= 0) & (distance < (heads.window or len(self.places)))
        # The heads that share a key act as so many queries.
        grouped, visible = q.reshape(len(q), k.shape[1], -1, q.shape[2]), self.masks[heads.window]
        if heads.softcap or not self.engine.attention.fused:
            return masked(grouped, keys, values, visible, heads).flatten(1, 2)
        return scaled_dot_product_attention(grouped, keys, values, visible, scale=heads.scale).flatten(1, 2)

    def _cache_of(self, heads: Heads, k: Tensor) -> Tensor:
        if heads.layer not in self.cache:
            self.cache[heads.layer] = k.new_zeros(2, len(self.rows), k.shape[1], len(self.places), k.shape[2])
        return self.cache[heads.layer]
