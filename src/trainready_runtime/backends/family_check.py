"""Checks a family against the installed transformers, so that a change upstream cannot go unnoticed.

It compares the two on the family's tiny configurations, in fp32 on the CPU. That is exact enough to show a
small change of formula, and takes the same fraction of a second whatever the real model's size.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainready_kernels import reference_operations
from trainready_runtime.backends.hf import PatchedHFBackend
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import describe
from trainready_runtime.models import families, tiny
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.batches import continued, pack

_EXAMPLES = [1, *range(3, 22)], [7, 3, 9, 3, 7], [*range(40, 28, -1)]  # longer and shorter than tiny windows
_TOLERANCE = 1e-3  # of the spread of the tokens' losses; fp32's rounding stays below a tenth of this
_ROUNDING = 1e-5


class CannotCheck(Exception):
    """transformers' own model does not run on the CPU here."""


def find_mismatch(config: Any) -> str | None:
    """Says how the family of this model disagrees with transformers, if it does."""
    family = families.family_of(config.model_type)
    assert family
    for values in family.tiny.values():
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model, expected = _reference(config, values)
            try:
                actual = _our_losses(model)
            except Exception as error:
                return f"its fast path fails with this release of transformers ({describe(error)})"
        difference = float((actual - expected).abs().max())
        if not difference <= _TOLERANCE * float(expected.std()) + _ROUNDING:
            return f"its fast path disagrees with this release of transformers, by {difference:.2g} in a loss"
    return None


def _reference(config: Any, values: Any) -> tuple[Any, Tensor]:
    """Returns a tiny model and its own losses. It has the real model's options, where they suit its sizes."""
    text = config.get_text_config()
    options = {
        name: value
        for name, value in text.to_dict().items()
        if isinstance(value, bool | float | str)
        and name not in values.get("text_config", values)
        and name not in ("model_type", "dtype")
        and not name.startswith("_")
    }
    with suppress(Exception):  # an option may need sizes that this configuration lacks
        return _model_and_losses(tiny.tiny_config(config.model_type, values, options))
    try:
        return _model_and_losses(tiny.tiny_config(config.model_type, values, {}))
    except Exception as error:
        raise CannotCheck(describe(error)) from error


def _model_and_losses(config: Any) -> tuple[Any, Tensor]:
    torch.default_generator.manual_seed(0)
    model = tiny.build(config)
    tiny.randomize(model)
    losses = []
    for tokens in map(torch.tensor, _EXAMPLES):
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        losses.append(cross_entropy(logits, tokens[1:], reduction="none"))
    return model, torch.cat(losses)


def _our_losses(model: Any) -> Tensor:
    compute = Compute(torch.device("cpu"), torch.float32, fused_attention=True)
    backend = PatchedHFBackend(model, compute, reference_operations(), Attention())
    return backend.losses(pack([continued(tokens[:1], tokens[1:]) for tokens in _EXAMPLES]), per_token=True)
