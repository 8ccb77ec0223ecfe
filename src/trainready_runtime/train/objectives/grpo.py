"""GRPO: draw several answers to a prompt, and move towards those that beat their fellows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainready_runtime.backends.base import Backend, Sampling
from trainready_runtime.backends.memory import MemoryPlan
from trainready_runtime.data.examples import Row
from trainready_runtime.data.replies import ReplyReader
from trainready_runtime.ops.batches import continued
from trainready_runtime.train.objectives.base import SFT, Work, batch_of, token_figures
from trainready_runtime.train.objectives.rewards import Reward


@dataclass(frozen=True)
class Grpo(SFT):
    """Each draw serves one update, so the policy is never stale and its ratio needs no clipping."""

    tokenizer: Any
    rewards: Sequence[Reward]
    generations: int
    sampling: Sampling
    beta: float
    draw: Callable[[list[list[int]], Sampling], list[list[int]] | None] | None = None  # before the network

    @cached_property
    def _reader(self) -> ReplyReader:
        return ReplyReader(self.tokenizer)

    def prepare(self, network: Backend, rows: Sequence[Row], plan: MemoryPlan) -> Work:
        if not rows:
            return Work([], 0, {})
        asked = [row for row in rows for _ in range(self.generations)]
        prompts = [row.examples[0].tokens.tolist() for row in asked]
        answers = (self.draw and self.draw(prompts, self.sampling)) or [
            answer
            for start in range(0, len(prompts), plan.generated_rows)
            for answer in network.generate(prompts[start : start + plan.generated_rows], self.sampling)
        ]
        texts = self.tokenizer.batch_decode(answers, skip_special_tokens=True)
        replies = list(map(self._reader.read, prompts, answers))
        fields = [row.fields for row in asked]
        scores = {reward.name: reward.scores(fields, texts, replies) for reward in self.rewards}
        totals = np.sum(list(scores.values()), 0).reshape(len(rows), -1)
        advantages = (totals - totals.mean(1, keepdims=True)) / (totals.std(1, ddof=1, keepdims=True) + 1e-4)
        advantages[np.ptp(totals, axis=1) == 0] = 0
        drawn = [
            Row((continued(prompt, answer),), {"advantage": advantage})
            for prompt, answer, advantage in zip(prompts, answers, advantages.flat, strict=True)
        ]
        per_answer = {
            "reward": totals.sum(),
            **{f"reward/{name}": sum(each) for name, each in scores.items() if len(scores) > 1},
            "answer_tokens": sum(map(len, answers)),
            "unfinished": sum(answer[-1] not in self.sampling.end_tokens for answer in answers),
            "tied": self.generations * (np.ptp(totals, axis=1) == 0).sum(),
        }
        figures = token_figures(drawn) | {name: float(x) / self.generations for name, x in per_answer.items()}
        teaching = [row for row in drawn if self.beta or row.fields["advantage"]]  # the rest have no gradient
        return Work(teaching, int(figures["trained_tokens"]), figures)

    def sums(self, network: Backend, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch, temperature = batch_of(rows), self.sampling.temperature
        if self.beta:
            with torch.no_grad():
                reference = network.losses(batch, per_token=True, adapters=False, temperature=temperature)
        losses = network.losses(batch, per_token=True, temperature=temperature)
        advantages = np.repeat([row.fields["advantage"] for row in rows], batch.target_counts).astype(
            np.float32
        )
        loss = (losses * torch.from_numpy(advantages).to(losses.device, non_blocking=losses.is_cuda)).sum()
        if not self.beta:
            return {"loss": loss}
        divergence = (torch.expm1(losses - reference) - (losses - reference)).sum()
        return {"loss": loss + self.beta * divergence, "kl": divergence}
