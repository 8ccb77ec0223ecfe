"""Chooses the weights that get LoRA adapters, and turns that choice into PEFT's options.

By default a known family adapts what its spec lists, and any other model every linear layer of its language
model and its experts. Routers never get an adapter, and the vision tower only with `--train-vision`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from trainready_runtime.core.errors import Failure
from trainready_runtime.models.families import find_spec
from trainready_runtime.models.structure import Structure, is_within, vision_weights

ALL_LINEAR = "all-linear"

# What other architectures call the usual projections, or the matrix that they are fused into.
_OTHER_NAMES = {
    "q_proj": ("qkv_proj", "q_a_proj", "q_b_proj"),
    "k_proj": ("qkv_proj", "kv_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
    "v_proj": ("qkv_proj", "kv_proj", "kv_a_proj_with_mqa", "kv_b_proj"),
    "o_proj": ("self_attn.out_proj",),
    "gate_proj": ("gate_up_proj", "input_linear", "w1"),
    "up_proj": ("gate_up_proj", "input_linear", "w3"),
    "down_proj": ("output_linear", "w2"),
}


def choose_targets(model: Any, parts: Structure, targets: Sequence[str]) -> set[str]:
    """Returns the full names of the modules and expert weights that `--targets` selects."""
    in_layers = [*parts.linears, *parts.experts]
    spec, _ = find_spec(model)
    default = spec.lora_targets(model) if spec else in_layers
    adaptable = [*in_layers, *parts.embeddings, *([parts.head] if parts.head else [])]
    chosen: set[str] = set()
    for target in targets or (ALL_LINEAR,):
        selected = default if target == ALL_LINEAR else _selected(target, adaptable)
        ungated = target == "gate_proj" and "up_proj" in targets  # some MLPs have only up and down
        if not selected and not ungated:
            raise _refusal(target, model, parts, adaptable)
        chosen.update(selected)
    return chosen


def vision_targets(model: Any, parts: Structure, *, dropout: bool) -> set[str]:
    """Returns the full names of what `--train-vision` adapts. PEFT has no dropout for a bare matrix."""
    linears, matrices = vision_weights(model, parts)
    return set(linears) if dropout else {*linears, *matrices}


def refuse_dropout_on_experts(parts: Structure, chosen: Collection[str]) -> None:
    """Refuses dropout on experts. PEFT adds their adapters to the weights, so no input can be dropped."""
    if not any(name in parts.experts for name in chosen):
        return
    names = dict.fromkeys(_short(name) for name in parts.linears)
    others = [name for name in names if not _selected(name, parts.experts)]
    raise Failure(
        "`--dropout` cannot apply to the adapters of a mixture of experts",
        blame="input",
        hint=f"give `--dropout 0`, or leave the experts out with `--targets {','.join(others)}`",
    )


def peft_options(model: Any, parts: Structure, chosen: Collection[str]) -> dict[str, Any]:
    """Returns PEFT's target options. They use short names, so that they also match a text-only class."""
    # Beside experts, PEFT would take a bare `down_proj` to mean theirs too, and change their rank.
    ambiguous = ("gate_proj", "up_proj", "down_proj", "gate_up_proj") if parts.experts else ()
    all_modules = dict(model.named_modules())
    modules = {
        _ending(name, 2 if name.endswith(ambiguous) or is_within(name, parts.towers) else 1)
        for name in chosen
        if name in all_modules
    }
    parameters = {_ending(name, 2) for name in chosen if name not in all_modules}

    endings = tuple(f".{name}" for name in modules)
    unwanted = [name for name in all_modules if name.endswith(endings) and name not in chosen]
    frozen = [tower for tower in parts.towers if not any(is_within(name, [tower]) for name in chosen)]
    towers = [tower for tower in frozen if any(is_within(name, [tower]) for name in unwanted)]
    patterns = [rf"{re.escape(tower)}(\..*)?" for tower in towers]
    patterns += [re.escape(name) for name in unwanted if not is_within(name, towers)]
    return {
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
        "exclude_modules": "|".join(patterns) or None,
    }


def _selected(target: str, names: Iterable[str]) -> list[str]:
    endings = tuple(f".{each}" for each in (target, *_OTHER_NAMES.get(target, ())))
    return [name for name in names if f".{name.removesuffix('.weight')}".endswith(endings)]


def _ending(name: str, words: int) -> str:
    """Returns the last `words` components of a name, or more if the first would be a layer's number."""
    parts = name.split(".")
    while words < len(parts) and parts[-words].isdigit():
        words += 1
    return ".".join(parts[-words:])


def _short(name: str) -> str:
    return _ending(name.removesuffix(".weight"), 1)


def _refusal(target: str, model: Any, parts: Structure, adaptable: Iterable[str]) -> Failure:
    named = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{target}")]
    cause = f"the model has no layer named `{target}`"
    if any(is_within(name, parts.routers) for name in named):
        cause = f"`{target}` is the router of a mixture of experts, which is never trained"
    elif any(is_within(name, parts.read_directly) for name in named):
        cause = f"the model reads the weight of `{target}` directly, so an adapter there would have no effect"
    elif named and all(is_within(name, parts.towers) for name in named):
        cause = f"`{target}` is only in the vision or audio tower, which `--targets` does not reach"
        if any(is_within(name, parts.vision_towers) for name in named):
            cause += "; `--train-vision` adapts the whole vision tower"
    names = ", ".join(sorted({_short(name) for name in adaptable}))
    return Failure(cause, blame="input", hint=f"`--targets` takes `{ALL_LINEAR}` and these: {names}")
