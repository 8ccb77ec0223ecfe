"""GRPO: sample a group of completions for each prompt, and reinforce those that beat the group's mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainready_runtime.backends.base import Backend, Sampling
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.data.replies import ReplyReader
from trainready_runtime.ops.batches import continued
from trainready_runtime.train.objectives.base import LocalBatch, batch_of, token_counts
from trainready_runtime.train.objectives.rewards import Reward

Sampler = Callable[[list[list[int]], Sampling], list[list[int]] | None]
"""Generates a completion for each prompt, or returns None to leave that to the backend."""


@dataclass(frozen=True)
class GRPO:
    """Each sample is used for one update, so training is on-policy and the ratio needs no clipping."""

    tokenizer: Any
    rewards: Sequence[Reward]
    generations: int
    sampling: Sampling
    beta: float
    sampler: Sampler | None = None

    @cached_property
    def _reader(self) -> ReplyReader:
        return ReplyReader(self.tokenizer)

    def prepare(self, backend: Backend, rows: Sequence[Row], plan: MemoryPlan) -> LocalBatch:
        if not rows:
            return LocalBatch([], 0, {})
        repeated = [row for row in rows for _ in range(self.generations)]
        prompts = [row.examples[0].tokens.tolist() for row in repeated]
        completions = self._sample(backend, prompts, plan.generated_rows)
        scores = self._score(repeated, prompts, completions)

        rewards = np.sum(list(scores.values()), 0).reshape(len(rows), self.generations)
        sampled = [
            Row((continued(prompt, completion),), {"advantage": advantage})
            for prompt, completion, advantage in zip(
                prompts, completions, _advantages(rewards).flat, strict=True
            )
        ]
        metrics = token_counts(sampled) | self._metrics(rewards, scores, completions)
        # Without a KL term, a completion with no advantage has no gradient.
        trained = [row for row in sampled if self.beta or row.fields["advantage"]]
        return LocalBatch(trained, int(metrics["trained_tokens"]), metrics)

    def sums(self, backend: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch, temperature = batch_of(rows), self.sampling.temperature
        if self.beta:
            with torch.no_grad():
                reference = backend.losses(batch, per_token=True, adapters=False, temperature=temperature)
        losses = backend.losses(batch, per_token=True, temperature=temperature)
        per_token = np.repeat([row.fields["advantage"] for row in rows], batch.target_counts)
        advantages = torch.from_numpy(per_token.astype(np.float32))
        loss = (losses * advantages.to(losses.device, non_blocking=losses.is_cuda)).sum()
        if not self.beta:
            return {"loss": loss}
        log_ratio = losses - reference
        kl = (torch.expm1(log_ratio) - log_ratio).sum()
        return {"loss": loss + self.beta * kl, "kl": kl}

    def _sample(self, backend: Backend, prompts: list[list[int]], batch_size: int) -> list[list[int]]:
        if self.sampler and (sampled := self.sampler(prompts, self.sampling)):
            return sampled
        completions = []
        for start in range(0, len(prompts), batch_size):
            completions += backend.generate(prompts[start : start + batch_size], self.sampling)
        return completions

    def _score(
        self, rows: Sequence[Row], prompts: list[list[int]], completions: list[list[int]]
    ) -> dict[str, list[float]]:
        """Returns each reward function's scores, by its name."""
        texts = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        replies = list(map(self._reader.read, prompts, completions))
        columns = [row.fields for row in rows]
        return {reward.name: reward.scores(columns, texts, replies) for reward in self.rewards}

    def _metrics(
        self, rewards: NDArray[Any], scores: dict[str, list[float]], completions: list[list[int]]
    ) -> dict[str, float]:
        """Returns each metric averaged within a group, and summed over the groups."""
        sums = {"reward": rewards.sum()}
        if len(scores) > 1:
            sums |= {f"reward/{name}": sum(values) for name, values in scores.items()}
        sums["answer_tokens"] = sum(map(len, completions))
        sums["unfinished"] = sum(tokens[-1] not in self.sampling.end_tokens for tokens in completions)
        sums["tied"] = self.generations * (np.ptp(rewards, axis=1) == 0).sum()
        return {name: float(total) / self.generations for name, total in sums.items()}


def _advantages(rewards: NDArray[Any]) -> NDArray[Any]:
    """Standardizes each row of `rewards`, which holds one group."""
    mean, std = rewards.mean(1, keepdims=True), rewards.std(1, ddof=1, keepdims=True)
    advantages: NDArray[Any] = (rewards - mean) / (std + 1e-4)
    advantages[np.ptp(rewards, axis=1) == 0] = 0  # exactly, whatever the mean's rounding
    return advantages
