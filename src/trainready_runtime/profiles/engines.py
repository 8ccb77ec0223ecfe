"""Checks inference engines: each generates greedily, and transformers must agree with its tokens."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from trainready_runtime.core.errors import Failure
from trainready_runtime.profiles.judging import tiny_model
from trainready_runtime.profiles.vllm_worker import open_engine

PROMPT, NEW_TOKENS = list(range(2, 14)), 8
LOGIT_TOLERANCE = 0.05  # allows ties in 16 bits; a random token is about 3 below the best
CACHE_BYTES = 2**28


def _require_agreement(model: Any, answer: Sequence[int]) -> str:
    if len(answer) != NEW_TOKENS:
        raise Failure(f"it generated {len(answer)} tokens for {NEW_TOKENS}")
    with torch.no_grad():
        logits = model(torch.tensor([[*PROMPT, *answer]])).logits[0, len(PROMPT) - 1 : -1]
    gap = float((logits.amax(1) - logits[range(NEW_TOKENS), list(answer)]).max())
    if not gap <= LOGIT_TOLERANCE:
        raise Failure(f"it chose a token whose logit is {gap:.2g} short of transformers' choice")
    return f"it generated {NEW_TOKENS} tokens, and transformers agrees with each"


def vllm(device: torch.device) -> str:
    model = tiny_model(Path("model"))
    engine = open_engine(
        model="model",
        dtype="float16",
        max_model_len=64,
        enforce_eager=True,
        kv_cache_memory_bytes=CACHE_BYTES,
    )
    greedy = import_module("vllm").SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False
    )
    (result,) = engine.generate([{"prompt_token_ids": PROMPT}], greedy, use_tqdm=False)
    return _require_agreement(model, result.outputs[0].token_ids)


def sglang(device: torch.device) -> str:
    os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
    model = tiny_model(Path("model"))
    engine = import_module("sglang").Engine(
        model_path="model",
        dtype="float16",
        skip_tokenizer_init=True,
        disable_cuda_graph=True,
        mem_fraction_static=0.5,
        max_total_tokens=1024,
    )
    try:
        greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        answer = engine.generate(input_ids=PROMPT, sampling_params=greedy)["output_ids"]
    finally:
        engine.shutdown()
    return _require_agreement(model, answer[-NEW_TOKENS:])
