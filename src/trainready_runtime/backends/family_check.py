"""Checks a family against the installed transformers, so that a change upstream cannot go unnoticed.

It compares the two on the family's tiny configurations, in fp32 on the CPU. That is exact enough to show a
small change of formula, and takes the same fraction of a second whatever the real model's size.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from trainready_kernels import reference_operations
from trainready_runtime.backends.hf import PatchedHFBackend
from trainready_runtime.backends.images.inputs import ImageSource
from trainready_runtime.core.devices import Compute
from trainready_runtime.core.errors import describe
from trainready_runtime.data.examples import Example
from trainready_runtime.data.images import StoredImage
from trainready_runtime.models import families, tiny
from trainready_runtime.models.vision import rows_of
from trainready_runtime.ops.attention import Attention
from trainready_runtime.ops.batches import continued, pack

_EXAMPLES = [1, *range(3, 22)], [7, 3, 9, 3, 7], [*range(40, 28, -1)]  # longer and shorter than tiny windows
_TOLERANCE = 1e-3  # of the spread of the tokens' losses; fp32's rounding stays below a tenth of this
_ROUNDING = 1e-5
_IMAGE_TOKEN = 63  # the last of the tiny vocabulary, which no example above has


class CannotCheck(Exception):
    """transformers' own model does not run on the CPU here."""


@dataclass(frozen=True)
class _OneImage:
    """Stands in for a processor, whose images would be far too large for a tiny tower."""

    inputs: dict[str, Tensor]
    token_type_key: str | None
    image_token_id: int = _IMAGE_TOKEN

    def model_inputs(self, images: Sequence[Any]) -> dict[str, Tensor]:
        return self.inputs


class _Case(NamedTuple):
    """A tiny model, some examples, and transformers' own losses on them."""

    model: Any
    examples: list[Example]
    images: ImageSource | None
    losses: Tensor


def find_mismatch(config: Any) -> str | None:
    """Says how the family of this model disagrees with transformers on text, if it does."""
    return _find_mismatch(config, images=False)


def find_image_mismatch(config: Any) -> str | None:
    """Does the same with an image in one of the packed examples."""
    return _find_mismatch(config, images=True)


def _find_mismatch(config: Any, *, images: bool) -> str | None:
    family = families.family_of(config.model_type)
    assert family
    for values in family.tiny.values():
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            case = _reference(config, values, family.tiny_image if images else None)
            try:
                actual = _our_losses(case)
            except Exception as error:
                return f"its fast path fails with this release of transformers ({describe(error)})"
        difference = float((actual - case.losses).abs().max())
        if not difference <= _TOLERANCE * float(case.losses.std()) + _ROUNDING:
            return f"its fast path disagrees with this release of transformers, by {difference:.2g} in a loss"
    return None


def _reference(config: Any, values: Any, tiny_image: Callable[[], dict[str, Tensor]] | None) -> _Case:
    """Runs a tiny model. It has the real model's options, where they suit its sizes."""
    if tiny_image:
        values = {**values, "image_token_id": _IMAGE_TOKEN}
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
        return _run(tiny.tiny_config(config.model_type, values, options), tiny_image)
    try:
        return _run(tiny.tiny_config(config.model_type, values, {}), tiny_image)
    except Exception as error:
        raise CannotCheck(describe(error)) from error


def _run(config: Any, tiny_image: Callable[[], dict[str, Tensor]] | None) -> _Case:
    torch.default_generator.manual_seed(0)
    model = tiny.build(config)
    tiny.randomize(model)
    examples, source = [continued(tokens[:1], tokens[1:]) for tokens in _EXAMPLES], None
    if tiny_image:
        arguments = inspect.signature(model.forward).parameters
        type_key = next((key for key in ("mm_token_type_ids", "token_type_ids") if key in arguments), None)
        pixels = tiny_image()
        source = ImageSource(_OneImage(pixels, type_key))
        examples.insert(1, _example_with_image(model, pixels))
    losses = []
    for example in examples:
        tokens, inputs = torch.from_numpy(example.tokens), {}
        if source and example.images:
            inputs = source.forward_inputs(model, tokens, pixels)
        logits = model(input_ids=tokens[None], use_cache=False, **inputs).logits[0, :-1]
        losses.append(
            cross_entropy(logits, tokens[1:], reduction="none")[torch.from_numpy(example.trained[1:])]
        )
    return _Case(model, examples, source, torch.cat(losses))


def _example_with_image(model: Any, pixels: dict[str, Tensor]) -> Example:
    before = [1, 3, 4]
    count = len(rows_of(model.model.get_image_features(**pixels, return_dict=True).pooler_output))
    example = continued([*before, *[_IMAGE_TOKEN] * count, 5], range(6, 18))
    image = StoredImage("random", Path(), "random", 0, 0)
    return replace(example, images=(image,), image_spans=((len(before), len(before) + count),))


def _our_losses(case: _Case) -> Tensor:
    compute = Compute(torch.device("cpu"), torch.float32, fused_attention=True)
    backend = PatchedHFBackend(case.model, compute, reference_operations(), Attention(), case.images)
    return backend.losses(pack(case.examples), per_token=True)
