"""Relates the tensors in a model's files to the weights of transformers' model.

They differ, since transformers converts as it loads: it renames Gemma 3's prefixes, and stacks Qwen3-MoE's
experts. This applies transformers' own conversion mapping, but lazily and to one weight at a time.
"""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from trainready_runtime.models.weights import Weights


class Checkpoint:
    """The `stored` tensors of `model`, which may be on the meta device."""

    def __init__(self, stored: Weights, model: Any) -> None:
        self.stored, self._model = stored, model
        self.stored_names: dict[str, str] = {}  # of the weights that are at most renamed, by the model's name
        self.unused: list[str] = []  # stored tensors that the model has no place for
        self._conversions: dict[str, _Conversion] = {}

        expected = model.state_dict()
        transforms = get_model_conversion_mapping(model)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if name not in expected and key in expected:  # it is stored under the model's own name
                name, pattern = key, None
            if name not in expected:
                self.unused.append(key)
            elif pattern is None:
                self.stored_names[name] = key
            else:
                conversion = self._conversions.setdefault(name, _Conversion(name, by_pattern[pattern], model))
                conversion.patterns[key] = pattern

        self.weights: Weights = {name: stored[key] for name, key in self.stored_names.items()}
        for conversion in self._conversions.values():
            first = stored[next(iter(conversion.patterns))]
            for name in expected.keys() & conversion.names:
                load = partial(conversion.load, stored, name)
                self.weights[name] = first.computed_by(load, tuple(expected[name].shape))

    @property
    def unknown(self) -> list[str]:
        """Lists the unused tensors, except those that transformers expects and skips."""
        skipped = [r"rotary_emb\.inv_freq", *(self._model._keys_to_ignore_on_load_unexpected or ())]
        return [key for key in self.unused if not any(re.search(pattern, key) for pattern in skipped)]

    def as_stored(self, weights: Weights) -> Weights:
        """Returns new values of the model's `weights` in the layout of the files, with the unused tensors."""
        result = {key: self.stored[key] for key in self.unused}
        converted = {name for conversion in self._conversions.values() for name in conversion.names}
        for name, weight in weights.items():
            if name not in converted:
                result[self.stored_names.get(name, name)] = weight

        @lru_cache(maxsize=1)  # the tensors of one conversion are written one after the other
        def reverted(first_name: str) -> dict[str, Tensor]:
            return self._conversions[first_name].revert(weights)

        def load(first_name: str, key: str) -> Tensor:
            return reverted(first_name)[key].clone()

        for first_name, conversion in self._conversions.items():
            unchanged = all(weights[name] is self.weights[name] for name in conversion.names)
            for key in conversion.patterns:
                stored = self.stored[key]
                result[key] = stored if unchanged else replace(stored, load=partial(load, first_name, key))
        return result


@dataclass
class _Conversion:
    """Some stored tensors that transformers turns into one weight, or into several."""

    first_name: str  # of those weights
    converter: Any
    model: Any
    patterns: dict[str, str] = field(default_factory=dict)  # the pattern that each stored tensor matched

    @property
    def names(self) -> list[str]:
        targets = self.converter.target_patterns
        return [self.first_name.replace(targets[0], target) for target in targets]

    def load(self, stored: Weights, name: str) -> Tensor:
        converter = copy.deepcopy(self.converter)  # a converter collects its inputs
        for key, pattern in self.patterns.items():
            # The copy releases the memory map, of which there would be one for each expert.
            converter.add_tensor(self.first_name, key, pattern, stored[key].load().clone())
        tensor: Tensor = converter.convert(self.first_name, model=self.model, config=self.model.config)[name]
        return tensor

    def revert(self, weights: Weights) -> dict[str, Tensor]:
        """Returns the stored tensors that would load as `weights`."""
        converter = self.converter.reverse_transform()
        for name in self.names:
            target, pattern = converter.rename_source_key(name)
            converter.add_tensor(target, name, pattern, weights[name].load())
        tensors = converter.convert(target, model=self.model, config=self.model.config)
        # These names may have another prefix than the stored ones, but they sort alike.
        in_order = [tensors[name] for name in sorted(tensors, key=dot_natural_key)]
        return dict(zip(self.patterns, in_order, strict=True))
