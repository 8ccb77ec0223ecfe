"""Compares attention libraries, and the video stacks' attention layers, with a plain softmax on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module

import torch
from torch import Tensor

from trainready_runtime.profiles.judging import require_close

HEAD_DIM = 64


def _check_attention(
    what: str, attend: Callable[[Tensor, Tensor, Tensor], Tensor], device: torch.device
) -> str:
    """Compares `attend` with plain causal attention, on tensors of (batch, position, head, head_dim)."""
    dtype, tolerance = (torch.float32, 1e-4) if device.type == "cpu" else (torch.float16, 2.0**-8)
    q, k, v = torch.randn(3, 1, 96, 4, HEAD_DIM, generator=torch.Generator().manual_seed(0)).to(dtype)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / HEAD_DIM**0.5
    scores += torch.full((96, 96), -torch.inf).triu(1)
    expected = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.float())
    return require_close(what, attend(q.to(device), k.to(device), v.to(device)), expected, tolerance)


def flash_attn(device: torch.device) -> str:
    attend = import_module("flash_attn").flash_attn_func
    return _check_attention("causal attention", lambda q, k, v: attend(q, k, v, causal=True), device)


def flashinfer(device: torch.device) -> str:
    attend = import_module("flashinfer").single_prefill_with_kv_cache
    return _check_attention(
        "a causal prefill", lambda q, k, v: attend(q[0], k[0], v[0], causal=True)[None], device
    )


def xformers(device: torch.device) -> str:
    ops = import_module("xformers.ops")
    mask = ops.LowerTriangularMask()
    return _check_attention(
        "causal attention", lambda *qkv: ops.memory_efficient_attention(*qkv, mask), device
    )


def xdit(device: torch.device) -> str:
    attention = import_module("xfuser.model_executor.layers.usp").attention
    backend = import_module("xfuser.core.distributed.attention_backend").AttentionBackendType.SDPA

    def attend(*qkv: Tensor) -> Tensor:
        heads_first: Tensor = attention(*(x.transpose(1, 2) for x in qkv), is_causal=True, backend=backend)
        return heads_first.transpose(1, 2)

    return _check_attention("xDiT's attention layer", attend, device)


def fastvideo(device: torch.device) -> str:
    layer = import_module("fastvideo.attention.backends.sdpa").SDPAImpl(4, HEAD_DIM, True, HEAD_DIM**-0.5)
    return _check_attention("FastVideo's attention layer", lambda *qkv: layer.forward(*qkv, None), device)
