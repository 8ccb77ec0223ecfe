"""Choosing attention kernels by trying them: a kernel that exists may still be wrong or slow here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainready_runtime.core.devices import Compute, seconds_of
from trainready_runtime.ops.attention import Attention, Heads
from trainready_runtime.ops.batches import Batch, continued, pack

_TOLERANCE = 2.0**-5  # both sides round to 16 bits; attention to a wrong token is off by over 0.1
_TIMED_TOKENS = 4096


def choose_attention(compute: Compute, config: Any, common_length: int | None = None) -> Attention:
    chosen = Attention(compute.fused_attention)
    if not chosen.fused or compute.device.type != "cuda" or compute.dtype == torch.float32:
        return chosen
    text = config.get_text_config()
    heads, kv_heads = text.num_attention_heads, text.num_key_value_heads
    width = getattr(text, "head_dim", None) or text.hidden_size // heads

    def runner(lengths: Sequence[int], window: int | None = None) -> _Trial:
        batch = pack([continued([0], [0] * length) for length in lengths]).to(compute.device)
        generator = torch.Generator(compute.device).manual_seed(0)
        qkv, upstream = (
            torch.randn(
                sum(lengths), count, width, generator=generator, device=compute.device, dtype=compute.dtype
            )
            for count in (heads + 2 * kv_heads, heads)
        )
        inputs = list(torch.split(qkv, [heads, kv_heads, kv_heads], 1))  # side by side, as in the engine
        return _Trial(batch, Heads(0, width**-0.5, window), inputs, upstream)

    if runner([77, 3, 150]).agrees(packed := replace(chosen, packed=True), Attention(fused=False)):
        chosen = packed
        if runner([77, 3, 150], 20).agrees(
            windows := replace(chosen, packed_windows=True), Attention(fused=False)
        ):
            chosen = windows
    if common_length and not torch.version.hip:
        trial = runner([length := min(common_length, _TIMED_TOKENS)])
        cudnn = replace(chosen, cudnn_length=length)
        if trial.agrees(cudnn, chosen) and trial.seconds(cudnn) < trial.seconds(chosen):
            chosen = replace(chosen, cudnn_length=common_length)
    return chosen


class _Trial:
    def __init__(self, batch: Batch, heads: Heads, inputs: list[Tensor], upstream: Tensor) -> None:
        self.batch, self.heads, self.upstream = batch, heads, upstream
        self.inputs = [x.requires_grad_() for x in inputs]

    def run(self, attention: Attention) -> list[Tensor]:
        mixed = attention(self.batch, self.heads, *self.inputs)
        return [mixed.detach(), *torch.autograd.grad(mixed, self.inputs, self.upstream)]

    def agrees(self, tried: Attention, trusted: Attention) -> bool:
        try:
            pairs = list(zip(self.run(tried), self.run(trusted), strict=True))
        except RuntimeError:
            return False
        return all((a - b).float().norm() <= _TOLERANCE * b.float().norm() for a, b in pairs)

    def seconds(self, attention: Attention) -> float:
        return seconds_of(lambda: self.run(attention), self.upstream.device)
