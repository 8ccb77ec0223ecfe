"""Samples completions through the blocks that train, with no second copy of the weights and no merging."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from trainready_runtime.backends.base import Sampling
from trainready_runtime.backends.engine.cuda_graphs import capture
from trainready_runtime.core.devices import allows_graphs
from trainready_runtime.models.vision import PlacedImages
from trainready_runtime.ops.batches import Batch, Images, continued, pack
from trainready_runtime.ops.cache import Cache, Prefill
from trainready_runtime.ops.context import Context, RopeTables

if TYPE_CHECKING:
    from trainready_runtime.backends.engine.backend import Engine

_TOKENS_BETWEEN_CHECKS = 8  # checking whether all completions have ended makes the host wait for the GPU


@torch.no_grad()
def generate(
    engine: Engine, prompts: Sequence[Sequence[int]], sampling: Sampling, images: Sequence[Images] = ()
) -> list[list[int]]:
    device = engine.compute.device
    with_images = zip(prompts, images or [()] * len(prompts), strict=True)
    decoder = _Decoder(engine, [_Prompt(tuple(tokens), own) for tokens, own in with_images], sampling)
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


class _Prompt(NamedTuple):
    tokens: tuple[int, ...]
    images: Images


class _Decoder:
    """Holds each row's last token, and the cache of all tokens before it."""

    def __init__(self, engine: Engine, prompts: Sequence[_Prompt], sampling: Sampling) -> None:
        self.engine, self.temperature, device = engine, sampling.temperature, engine.compute.device
        longest = max(len(prompt.tokens) for prompt in prompts)
        length = longest + sampling.max_new_tokens
        self.cache = Cache([len(prompt.tokens) - 1 for prompt in prompts], length, device)
        self.rope = {}  # for every position of the cache
        if engine.spec.rope:
            like = torch.empty(0, dtype=engine.compute.dtype, device=device)
            self.rope = engine.spec.rope.for_generation(length).tables(self.cache.all_positions, like)
        self.tokens = torch.tensor([prompt.tokens[-1] for prompt in prompts], device=device)
        self.side_inputs: dict[str, Tensor] = {}  # of `tokens`
        # With multimodal RoPE an image takes fewer positions than tokens, so a row's positions lag behind.
        self.rope_lags = torch.zeros_like(self.tokens) if any(each.images for each in prompts) else None

        # Rows with the same prompt read it once.
        distinct = [prompt for prompt in dict.fromkeys(prompts) if len(prompt.tokens) > 1]
        distinct.sort(key=lambda prompt: prompt.tokens)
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
        spec, positions = self.engine.spec, self.cache.positions
        rope = self._rope_at(positions if self.rope_lags is None else positions - self.rope_lags)
        context = self._context(None, positions, rope)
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

    def _read(self, some: list[_Prompt], prompts: Sequence[_Prompt]) -> None:
        """Fills the cache for the rows whose prompt is in `some`, up to each prompt's last token."""
        device = self.engine.compute.device
        batch = pack([continued(prompt.tokens[:-1], prompt.tokens[-1:]) for prompt in some])
        if any(prompt.images for prompt in some):
            batch = replace(batch, images=tuple(prompt.images for prompt in some))
        example_of = {prompt: example for example, prompt in enumerate(some)}
        starts = batch.boundaries.tolist()
        rows, tokens = [], []
        for row, prompt in enumerate(prompts):
            if prompt in example_of:
                example = example_of[prompt]
                rows.append((row, example))
                tokens += [
                    (row, position, starts[example] + position) for position in range(batch.lengths[example])
                ]
        self.cache.prefill = Prefill(*torch.tensor(rows).T.to(device), *torch.tensor(tokens).T.to(device))
        images = self.engine.place_images(batch)
        batch = batch.to(device)
        if images:
            self._note_rope_lags(batch, images, self.cache.prefill)
        rope = self.engine.rope_tables(images.rope_positions) if images else self._rope_at(batch.positions)
        context = self._context(batch, batch.positions, rope)
        hidden = self._first_hidden(images.tokens if images else batch.tokens, context, images)
        self.engine.stack.infer(hidden, context)

    def _note_rope_lags(self, batch: Batch, images: PlacedImages, prefill: Prefill) -> None:
        assert self.rope_lags is not None
        by_example = torch.split(images.rope_positions, list(batch.lengths), -1)
        lags = torch.stack([own.shape[-1] - 1 - own.max() for own in by_example])
        self.rope_lags[prefill.rows] = lags[prefill.examples]

    def _rope_at(self, positions: Tensor) -> dict[str, RopeTables]:
        return {kind: (cos[:, positions], sin[:, positions]) for kind, (cos, sin) in self.rope.items()}

    def _context(self, batch: Batch | None, positions: Tensor, rope: dict[str, RopeTables]) -> Context:
        context = self.engine.context(batch, positions, rope)
        context.cache = self.cache
        return context

    def _first_hidden(self, tokens: Tensor, context: Context, images: PlacedImages | None = None) -> Tensor:
        return self.engine.spec.first_hidden(tokens, self.engine.embed(tokens), context, images)
