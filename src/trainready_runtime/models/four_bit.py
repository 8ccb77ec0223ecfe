"""Dequantizes bitsandbytes' 4-bit weights on a CPU, where its own code is wrong if a block spans two rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Parameter

from trainready_runtime.models.structure import is_within


def dequantize(packed: Tensor, state: Any) -> Tensor:
    """Like bitsandbytes' `dequantize_4bit`, for a weight of any shape. It overwrites `state.shape`."""
    from bitsandbytes.functional import dequantize_4bit

    shape = state.shape
    blocks, remainder = divmod(shape.numel(), state.blocksize)
    # No block spans two rows if each block is a row, or if there is only one row.
    if remainder == 0:
        state.shape = torch.Size([blocks, state.blocksize])
    else:
        state.shape = torch.Size([1, shape.numel()])
    values: Tensor = dequantize_4bit(packed, state)
    return values.reshape(shape)


def dequantize_unaligned_layers(model: Any, within: list[str] | None = None) -> None:
    """Replaces each 4-bit layer whose rows are not a whole number of blocks by a plain linear layer.

    `within` limits this to the modules of those names.
    """
    for name, layer in list(model.named_modules()):
        state = getattr(getattr(layer, "weight", None), "quant_state", None)
        if state is None or layer.in_features % state.blocksize == 0:
            continue
        if within is not None and not is_within(name, within):
            continue
        plain = Linear(layer.in_features, layer.out_features, bias=False, device="meta")
        plain.weight = Parameter(dequantize(layer.weight.data, state).to(model.dtype), requires_grad=False)
        plain.bias = layer.bias
        model.set_submodule(name, plain)
