"""Compares PyTorch's fused attention, and our attention in slices, with the plain formula."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from trainready_runtime.core.errors import Failure
from trainready_runtime.ops.attention import Heads
from trainready_runtime.ops.batches import continued, pack
from trainready_runtime.ops.sliced_attention import sliced_attention
from trainready_runtime.verify.compare import compare, worst
from trainready_runtime.verify.grading import Deviation

_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE]
_TOKENS = 77


def check_attention(device: torch.device, dtype: torch.dtype) -> Deviation:
    """Checks that a fused kernel exists, then grouped-query and masked attention, which may use others."""
    causal = torch.ones(_TOKENS, _TOKENS, dtype=torch.bool).tril()
    sliding_window = causal.triu(-20)
    cases = [(_fused_only, 4, causal), (_grouped, 2, causal), (_masked, 4, sliding_window)]
    deviations = []
    for operation, kv_heads, mask in cases:
        heads = {"q": 4, "k": kv_heads, "v": kv_heads}
        inputs = {name: torch.randn(2, count, _TOKENS, 64) for name, count in heads.items()}
        deviations.append(compare(operation, _formula, inputs, [mask], device=device, dtype=dtype))
    return worst(deviations)


def check_sliced_attention(device: torch.device, dtype: torch.dtype) -> Deviation:
    """Checks the fallback for fused attention, on two examples with heads of 512, a window and sinks."""
    lengths, heads = (150, 41), Heads(0, 512**-0.5, window=100)
    batch = pack([continued([0], [0] * length) for length in lengths]).to(device)
    visible = torch.ones(sum(lengths), sum(lengths), dtype=torch.bool).tril().triu(-99)
    visible[lengths[0] :, : lengths[0]] = False

    def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        scores = (q.transpose(0, 1) @ k[:, 0].T * heads.scale).masked_fill(~visible, -torch.inf)
        with_sinks = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
        return (with_sinks.softmax(2)[..., :-1] @ v[:, 0]).transpose(0, 1)

    inputs = {name: torch.randn(sum(lengths), count, 512) for name, count in (("q", 4), ("k", 1), ("v", 1))}
    inputs["sinks"] = 3 + torch.randn(4)
    return compare(partial(sliced_attention, batch, heads), formula, inputs, device=device, dtype=dtype)


def _fused_only(q: Tensor, k: Tensor, v: Tensor, _mask: Tensor) -> Tensor:
    # Metal has one implementation, which torch counts as its math backend.
    with sdpa_kernel([SDPBackend.MATH] if q.device.type == "mps" else _FUSED):
        try:
            return scaled_dot_product_attention(q, k, v, is_causal=True)
        except RuntimeError as error:
            if "No available kernel" in str(error) or "No viable backend" in str(error):
                raise Failure("this torch has no fused attention kernel for this device") from error
            raise


def _grouped(q: Tensor, k: Tensor, v: Tensor, _mask: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, attn_mask=mask)


def _formula(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return torch.softmax(scores.masked_fill(~mask, -torch.inf), dim=-1) @ v
