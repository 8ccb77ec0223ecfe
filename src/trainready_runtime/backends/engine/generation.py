"""Samples completions through the blocks that train, with no second copy of the weights and no merging."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine.cuda_graphs import capture
from trainready_runtime.core.devices import allows_graphs
from trainready_runtime.ops.batches import Batch, continued, pack
from trainready_runtime.ops.cache import Cache, Prefill
from trainready_runtime.ops.context import Context

if TYPE_CHECKING:
    from trainready_runtime.backends.engine.backend import Engine

_TOKENS_BETWEEN_CHECKS = 8  # checking whether all completions have ended makes the host wait for the GPU


@torch.no_grad()
def generate(engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[list[int]]:
    device = engine.compute.device
    decoder = _Decoder(engine, prompts, sampling)
    ends = torch.tensor(sampling.end_tokens, device=device)
    step: Callable[[], object] = decoder.step
    sampled: list[Tensor] = []
    while len(sampled) < sampling.max_new_tokens:
        decoder.read_side_inputs()
        step()
        sampled.append(decoder.tokens.clone())
        if len(sampled) == 1 and allows_graphs(device) and decoder.capturable:
            step = _captured(decoder.step)
        check = device.type == "cpu" or len(sampled) % _TOKENS_BETWEEN_CHECKS == 0
        if check and torch.isin(torch.stack(sampled), ends).any(0).all():
            break
    return [sampling.cut(row) for row in torch.stack(sampled, 1).tolist()]


def _captured(step: Callable[[], None]) -> Callable[[], object]:
    """Turns a decoding step, which is hundreds of tiny kernels, into one CUDA graph."""
    try:
        return capture(step).replay
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # some library cannot be captured
        return step


class _Decoder:
    """Holds each row's last token, and the cache of all tokens before it."""

    def __init__(self, engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
        self.engine, self.temperature, device = engine, sampling.temperature, engine.compute.device
        longest = max(map(len, prompts))
        length = longest + sampling.max_new_tokens
        self.cache = Cache([len(prompt) - 1 for prompt in prompts], length, device)
        self.rope = {}  # for every position of the cache
        if engine.spec.rope:
            like = torch.empty(0, dtype=engine.compute.dtype, device=device)
            self.rope = engine.spec.rope.for_generation(length).tables(self.cache.all_positions, like)
        self.tokens = torch.tensor([prompt[-1] for prompt in prompts], device=device)
        self.side_inputs: dict[str, Tensor] = {}  # of `tokens`

        # Rows with the same prompt read it once.
        distinct = sorted({tuple(prompt) for prompt in prompts if len(prompt) > 1})
        count = max(1, engine.plan.tokens // longest)
        for start in range(0, len(distinct), count):
            self._read(distinct[start : start + count], prompts)
        self.cache.prefill = None

    @property
    def capturable(self) -> bool:
        stack = self.engine.stack
        return not stack.offloaded_weights and all(block.capturable for block in stack.blocks)

    def read_side_inputs(self) -> None:
        """Updates the side inputs in place. They may come from the host, so no CUDA graph includes this."""
        if not self.engine.spec.side_inputs:
            return
        context = self.engine.context(None, self.cache.positions, {})
        self._first_hidden(self.tokens, context)
        self.side_inputs = self.side_inputs or context.side
        for name, tensor in context.side.items():
            self.side_inputs[name].copy_(tensor)

    def step(self) -> None:
        """Samples the next token of every row."""
        spec, context = self.engine.spec, self._context(None, self.cache.positions)
        context.side.update(self.side_inputs)
        hidden = spec.scaled(self.engine.embed(self.tokens))
        hidden = spec.norm(self.engine.stack.infer(hidden, context), context)
        logits = (hidden @ spec.head.weight.T).float()
        if spec.logit_scale != 1:
            logits *= spec.logit_scale
        if spec.logit_softcap:
            logits = torch.tanh(logits / spec.logit_softcap) * spec.logit_softcap
        scores = logits
        if self.temperature:
            # Dividing by exponential noise samples as `multinomial` does, without its wait for the GPU.
            probabilities = logits.div_(self.temperature).softmax(1)
            scores = probabilities.div_(logits.exponential_().clamp_(min=1e-30))
        self.tokens.copy_(scores.argmax(1))
        self.cache.advance()

    def _read(self, some: list[tuple[int, ...]], prompts: Sequence[Sequence[int]]) -> None:
        """Fills the cache for the rows whose prompt is in `some`, up to each prompt's last token."""
        device = self.engine.compute.device
        batch = pack([continued(prompt[:-1], prompt[-1:]) for prompt in some])
        example_of = {prompt: example for example, prompt in enumerate(some)}
        starts = batch.boundaries.tolist()
        rows, tokens = [], []
        for row, prompt in enumerate(map(tuple, prompts)):
            if prompt in example_of:
                example = example_of[prompt]
                rows.append((row, example))
                tokens += [(row, position, starts[example] + position) for position in range(len(prompt) - 1)]
        self.cache.prefill = Prefill(*torch.tensor(rows).T.to(device), *torch.tensor(tokens).T.to(device))
        batch = batch.to(device)
        context = self._context(batch, batch.positions)
        self.engine.stack.infer(self._first_hidden(batch.tokens, context), context)

    def _context(self, batch: Batch | None, positions: Tensor) -> Context:
        rope = {kind: (cos[:, positions], sin[:, positions]) for kind, (cos, sin) in self.rope.items()}
        context = self.engine.context(batch, positions, rope)
        context.cache = self.cache
        return context

    def _first_hidden(self, tokens: Tensor, context: Context) -> Tensor:
        return self.engine.spec.first_hidden(tokens, self.engine.embed(tokens), context)
