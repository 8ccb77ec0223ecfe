"""Turns the padded or flattened arguments of transformers' `forward` into the engine's packed batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainready_kernels.chunked_loss import IGNORED_LABEL
from trainready_runtime.ops.batches import Batch

_READ = ("input_ids", "attention_mask", "position_ids")
_FOR_THE_HEAD = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
_FOR_IMAGES = ("vision_feature_layer", "vision_feature_select_strategy")  # idle without `pixel_values`
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # zero for text
_CONFIGURABLE = ("output_hidden_states", "output_attentions", "output_router_logits")


class NeedsTransformers(Exception):
    """The engine cannot compute this call, so transformers' own code does. The message says why."""


@dataclass(frozen=True)
class PackedInputs:
    """A call's tokens without their padding."""

    input_ids: Tensor  # [rows, length], as they were given
    real: Tensor  # the index in the flattened `input_ids` of each of the batch's tokens
    batch: Batch  # predicts from every token, and has no targets, until `with_labels`

    @property
    def outputs(self) -> Tensor:
        """Returns the flattened index of each token whose hidden state the engine returns."""
        return self.real[self.batch.predicting]

    def with_labels(self, labels: Tensor) -> PackedInputs:
        """Returns inputs that predict only from the tokens whose next token has a label."""
        following = torch.nn.functional.pad(labels.cpu()[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()
        of_real = following[self.real]
        predicting = (of_real != IGNORED_LABEL).nonzero().flatten()
        if len(predicting) < int((following != IGNORED_LABEL).sum()):
            raise NeedsTransformers("a token that follows padding has a label; pad on the right")
        return replace(self, batch=replace(self.batch, predicting=predicting, targets=of_real[predicting]))

    def unpacked(self, values: Tensor) -> Tensor:
        """Scatters one value for each of `outputs` into [rows, length, ...], with zeros elsewhere."""
        index = self.outputs.to(values.device, non_blocking=values.is_cuda)
        zeros = values.new_zeros(self.input_ids.numel(), *values.shape[1:])
        return zeros.index_copy(0, index, values).view(*self.input_ids.shape, *values.shape[1:])


def pack_inputs(arguments: Mapping[str, Any], config: Any) -> PackedInputs:
    """Packs the arguments of a call. Raises `NeedsTransformers` if any of them needs more than that."""
    _require_plain(arguments, config)
    input_ids, mask, positions = map(arguments.get, _READ)
    if input_ids is None or input_ids.ndim != 2:
        raise NeedsTransformers("it has no two-dimensional `input_ids`")
    if mask is not None and getattr(mask, "shape", None) != input_ids.shape:
        raise NeedsTransformers("`attention_mask` does not have the shape of `input_ids`")
    if positions is not None and positions.ndim != 2:
        raise NeedsTransformers("`position_ids` is not two-dimensional")

    is_real = np.ones(input_ids.shape, bool) if mask is None else mask.bool().cpu().numpy()
    starts = _example_starts(is_real, None if positions is None else positions.expand_as(input_ids))
    if mask is not None and (starts.sum(1) > 1).any():  # transformers would attend across the break
        raise NeedsTransformers("a row has a gap in its `attention_mask` or its `position_ids`")
    real = np.flatnonzero(is_real)
    if not len(real):
        raise NeedsTransformers("`attention_mask` hides every token")

    boundaries = np.append(np.flatnonzero(starts.flatten()[real]), len(real))
    lengths = np.diff(boundaries)
    batch = Batch(
        tokens=input_ids.cpu().flatten()[real],
        positions=torch.from_numpy(np.arange(len(real)) - np.repeat(boundaries[:-1], lengths)),
        boundaries=torch.tensor(boundaries, dtype=torch.int32),
        predicting=torch.arange(len(real)),
        targets=torch.empty(0, dtype=torch.int64),
        lengths=tuple(lengths.tolist()),
        target_counts=(),
    )
    return PackedInputs(input_ids, torch.from_numpy(real), batch)


def _example_starts(is_real: NDArray[np.bool_], positions: Tensor | None) -> NDArray[np.bool_]:
    """Marks each token that starts a row, follows padding, or does not continue the positions before it."""
    continues = np.zeros_like(is_real)
    continues[:, 1:] = is_real[:, :-1]
    if positions is not None:
        continues[:, 1:] &= np.diff(positions.cpu().numpy(), axis=1) == 1
    return is_real & ~continues


def _require_plain(arguments: Mapping[str, Any], config: Any) -> None:
    given = {name: getattr(config, name, None) for name in _CONFIGURABLE}
    given |= {name: value for name, value in arguments.items() if value is not None}
    if given.pop("return_dict", True) is False:
        raise NeedsTransformers("it passes `return_dict=False`")
    for name, value in given.items():
        if value is None or value is False or name in (*_READ, *_FOR_THE_HEAD, *_FOR_IMAGES):
            continue
        if name in _BOUNDARIES and "position_ids" in given:  # which say the same
            continue
        if name in _TOKEN_TYPES and not value.any():
            continue
        raise NeedsTransformers(f"it uses `{name}`")
