"""Builds the objective of a run's `--method`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainready_runtime.backends.base import Sampling
from trainready_runtime.core.settings import Settings
from trainready_runtime.train.objectives.base import Objective
from trainready_runtime.train.objectives.dpo import DEFAULT_BETA, DPO
from trainready_runtime.train.objectives.grpo import GRPO
from trainready_runtime.train.objectives.kto import KTO, label_weights
from trainready_runtime.train.objectives.orpo import ORPO
from trainready_runtime.train.objectives.rewards import Reward
from trainready_runtime.train.objectives.sft import SFT
from trainready_runtime.train.rows import Data


def make_objective(settings: Settings, tokenizer: Any, rewards: Sequence[Reward], data: Data) -> Objective:
    beta = DEFAULT_BETA if settings.beta is None else settings.beta
    if settings.method == "dpo":
        return DPO(beta)
    if settings.method == "orpo":
        return ORPO(beta)
    if settings.method == "kto":
        labels = data.training.labels
        if data.mix:
            labels = labels[data.mix.order(0)]
        longest = max(corpus.report["longest"] for corpus in data.corpora)  # what the memory plan allows for
        return KTO(beta, longest, *label_weights(labels, settings.undesirable_weight))
    if settings.method == "grpo":
        sampling = Sampling(settings.max_new_tokens, settings.temperature, data.training.corpus.end_tokens)
        return GRPO(tokenizer, rewards, settings.generations, sampling, settings.beta or 0.0)
    return SFT()
