"""The model families of the fast path. Each is one file here, named after its `model_type`.

Only these files name the attributes of transformers' models. docs/dev/add-a-model.md says how to add one.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import Any

from trainready_runtime.models.blocks.experts import Experts
from trainready_runtime.models.blocks.parts import Unsupported
from trainready_runtime.models.quantization import stored_quantization
from trainready_runtime.models.spec import Family, ModelSpec
from trainready_runtime.models.structure import is_within, structure_of


@cache
def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def family_of(model_type: str) -> Family | None:
    name = model_type.replace("-", "_")
    if name not in model_types():
        return None
    family: Family = importlib.import_module(f"{__name__}.{name}").FAMILY
    return family


def all_families() -> dict[str, Family]:
    """Returns every family, by `model_type`."""
    return {name: family for name in model_types() if (family := family_of(name))}


def describe(model: Any) -> ModelSpec:
    """Returns the spec of transformers' model, which may have adapters. Raises `Unsupported`."""
    family = family_of(model.config.model_type)
    if not family:
        raise Unsupported(f"we have no kernels for `{model.config.model_type}`")
    if "AutoModelForCausalLM" in getattr(model.config, "auto_map", {}):
        raise Unsupported("the model brings code of its own")
    return family.describe(model)


def find_spec(model: Any) -> tuple[ModelSpec | None, str | None]:
    """Returns the spec of a model without adapters, or else the reason why it takes the generic path."""
    try:
        spec = describe(model)
    except Unsupported as reason:
        return None, str(reason)
    except AttributeError as error:
        return None, f"this release of transformers builds the model differently ({error})"
    stored = stored_quantization(model.config)
    # FP8 is unpacked to 16 bits as it loads.
    keeps_mxfp4 = any(isinstance(part, Experts) and part.mxfp4 for part in spec.parts)
    if stored not in (None, "4-bit", "fp8") and not keeps_mxfp4:
        return None, f"its weights are quantised with {stored}"
    claimed, towers = spec.parameters(), structure_of(model).towers
    for name, parameter in model.named_parameters():
        if parameter not in claimed and not is_within(name, towers):
            return None, f"the fast path does not know the weight `{name}`"
    return spec, None
