"""Faster forward passes for two kinds of module in Qwen's vision tower. The family check covers both."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention

from trainready_kernels import Operations
from trainready_runtime.core.devices import Compute
from trainready_runtime.ops.attention_autotune import cudnn_suits_tower


def speed_up(tower: Any, operations: Operations, compute: Compute, usual_pixel_values: int) -> None:
    """Replaces the modules' `forward`. cuDNN may serve images of `usual_pixel_values`."""
    embedding = tower.patch_embed
    if isinstance(embedding.proj, torch.nn.Conv3d):  # and has no adapter
        embedding.proj.forward = partial(_convolve_whole_patches, embedding.proj)  # type: ignore[method-assign]
    if not compute.fused_attention:
        return
    first = tower.blocks[0].attn
    patch_values = embedding.in_channels * embedding.temporal_patch_size * embedding.patch_size**2
    patches = usual_pixel_values // patch_values
    use_cudnn = cudnn_suits_tower(compute, first.num_heads, first.head_dim, patches)
    for block in tower.blocks:
        block.attn.forward = partial(_attend, block.attn, operations, patches if use_cudnn else None)


def _convolve_whole_patches(convolution: Any, patches: Tensor) -> Tensor:
    """A kernel as large as its input is a matmul. Without cuDNN, Conv3d would loop over the patches."""
    return linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _attend(
    module: Any,
    operations: Operations,
    cudnn_patches: int | None,
    hidden_states: Tensor,
    *,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **options: Any,
) -> Any:
    """Lets every patch see all others. transformers' RoPE would take a quarter of the tower's time."""
    if len(cu_seqlens) > 2:  # several images, which must not see each other
        return type(module).forward(module, hidden_states, cu_seqlens, position_embeddings, **options)
    patches, (cos, sin) = len(hidden_states), position_embeddings
    qkv = module.qkv(hidden_states).view(1, patches, 3, module.num_heads, module.head_dim)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    q, k = operations.rope(q, k, cos[None].float(), sin[None].float())
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if patches == cudnn_patches else nullcontext():
        attended = scaled_dot_product_attention(q, k, v, scale=module.scaling)
    return module.proj(attended.transpose(1, 2).reshape(patches, -1))
