"""Finds combinations of settings that cannot work, before a run starts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainready.core.text import listed, plural
from trainready.train.options import SPECS, Values, flag, shown
from trainready_runtime.core.settings import ADAPTER, SFT_METHODS, Settings, each_source

Conflict = tuple[str, str]
"""What is wrong, and what to do."""

ADAPTER_METHODS = ("lora", "qlora", "dpo", "kto", "orpo", "grpo")
GRPO_OPTIONS = ("reward", "generations", "max_new_tokens", "temperature", "vllm")
IMAGE_OPTIONS = ("image_size", "fetch_images", "train_vision")
ADAPTER_OPTIONS = (*(name for name, spec in SPECS.items() if spec.option.group == ADAPTER), "four_bit")
_REPEATED_ROLES = ("input", "image", "images", "ignore")
METHODS_OF = {  # the options that only some methods use
    "beta": ("dpo", "kto", "orpo", "grpo"),
    "undesirable_weight": ("kto",),
    "add_tokens": (*SFT_METHODS, "orpo"),  # the others only rank what the model can already write
    **dict.fromkeys(GRPO_OPTIONS, ("grpo",)),
    **dict.fromkeys(ADAPTER_OPTIONS, ADAPTER_METHODS),
}


def address(rendezvous: str) -> tuple[str, int] | None:
    """Returns the host and port of HOST:PORT, or None if it is malformed."""
    found = re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\]):(\d{1,5})", rendezvous, re.ASCII)
    return (found[1], int(found[2])) if found and 0 < int(found[2]) < 2**16 else None


def conflicts(settings: Settings, given: Values) -> Iterator[Conflict]:
    yield from _method_conflicts(settings, given)
    yield from _fsdp_conflicts(settings)
    yield from _fp8_conflicts(settings)
    yield from _data_conflicts(settings)
    yield from _distributed_conflicts(settings)
    is_local_model = Path(settings.model).is_absolute()
    if settings.output and is_local_model and Path(settings.output).is_relative_to(settings.model):
        yield "the output would be inside the model's own folder", "name another folder with `--output`"


def _method_conflicts(settings: Settings, given: Values) -> Iterator[Conflict]:
    method = settings.method
    unused = [name for name, methods in METHODS_OF.items() if given.get(name) and method not in methods]
    if unused:
        hint = f"leave that out, or pass `--method {METHODS_OF[unused[0]][0]}`"
        yield f"`--method {method}` does not use {listed(f'`{flag(name)}`' for name in unused)}", hint
    if method == "grpo" and not settings.reward:
        yield "`--method grpo` needs a reward", "add `--reward FILE.py`, or the name of a built-in one"
    image_options = [f"`{flag(name)}`" for name in IMAGE_OPTIONS if given.get(name)]
    if method == "grpo" and image_options:
        hint = f"leave out {listed(image_options)}, or take another method, such as dpo"
        yield "`--method grpo` cannot train on images", hint
    if method == "kto" and settings.batch_size < 2:
        yield "`--method kto` compares the rows of a step with each other", "pass `--batch-size 2` or more"
    if settings.add_tokens and settings.from_adapter and method != "full":
        hint = (
            "add them in the first stage; or give `--model` the result of `trainready export --format merged`"
        )
        yield "`--add-tokens` cannot add rows to an earlier stage's adapter", hint


def _fsdp_conflicts(settings: Settings) -> Iterator[Conflict]:
    unsupported = {
        "--four-bit": settings.four_bit,
        f"--method {settings.method}": settings.method in ("qlora", "grpo"),
        "--optimizer adamw-8bit": settings.optimizer == "adamw-8bit",
    }
    if settings.parallel == "fsdp" and any(unsupported.values()):
        yield _incompatible("--parallel fsdp", unsupported), "pass `--parallel ddp`"


def _fp8_conflicts(settings: Settings) -> Iterator[Conflict]:
    unsupported = {
        "--four-bit": settings.four_bit,
        f"--method {settings.method}": settings.method in ("qlora", "full"),
        "--dropout": settings.dropout > 0,
        f"--precision {settings.precision}": settings.precision in ("fp16", "fp32"),
        "--parallel fsdp": settings.parallel == "fsdp",
    }
    if settings.fp8 and any(unsupported.values()):
        yield _incompatible("--fp8", unsupported), "pass `--no-fp8`"


def _incompatible(option: str, others: dict[str, bool]) -> str:
    given = [f"`{other}`" for other, is_given in others.items() if is_given]
    return f"`{option}` cannot be combined with {listed(given)}"


def _data_conflicts(settings: Settings) -> Iterator[Conflict]:
    weights, sources = len(settings.data_weights), len(each_source(settings.data))
    if weights and weights != sources:
        yield (
            f"`--data-weights` has {plural(weights, 'weight')} for {plural(sources, 'source')}",
            "give one for each, in order, as in `--data-weights 3,1` for two sources",
        )
    if settings.validation and settings.validation_data:
        yield "`--validation` cannot be combined with `--validation-data`", "leave one of them out"
    if settings.validate_every and not (settings.validation or settings.validation_data):
        yield (
            "`--validate-every` has nothing to validate on",
            "add `--validation 0.05`, or `--validation-data FILE`",
        )
    for name in ("validation", "warmup"):
        value = getattr(settings, name)
        if value > 1 and value % 1:
            yield (
                f"`{flag(name)} {value:g}` is neither a fraction nor a count",
                "give a fraction below 1, or a whole number",
            )
    roles = [role for role in _given_twice(settings.columns) if role not in _REPEATED_ROLES]
    if roles and isinstance(settings.data, str):  # several sources may each have their own name for a role
        yield f"`--columns` names two columns for `{roles[0]}`", "leave one of them out"
    if names := _given_twice(settings.template_option):
        yield f"`--template-option` gives `{names[0]}` two values", "leave one of them out"
    if settings.encoding and not _is_text_encoding(settings.encoding):
        hint = "give one of Python's names for an encoding, such as cp1252, gbk, shift_jis or utf-16-le"
        yield f"`--encoding {shown(settings.encoding)}` is not a text encoding", hint


def _given_twice(entries: tuple[str, ...]) -> list[str]:
    counts = Counter(entry.partition("=")[0] for entry in entries)
    return [name for name, count in counts.items() if count > 1]


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        return False
    return True


def _distributed_conflicts(settings: Settings) -> Iterator[Conflict]:
    if settings.nodes > 1 and not settings.rendezvous:
        hint = "add `--rendezvous HOST:PORT`, with machine 0's address, on every machine"
        yield f"`--nodes {settings.nodes}` needs a rendezvous", hint
    if settings.rendezvous and not address(settings.rendezvous):
        yield (
            f"`--rendezvous` takes HOST:PORT, not `{shown(settings.rendezvous)}`",
            "add a free port, as in `node0:29500`",
        )
    if settings.node_rank >= settings.nodes:
        hint = "machines count from 0, and `--nodes` says how many there are"
        yield f"`--node-rank {settings.node_rank}` is not below `--nodes {settings.nodes}`", hint
    processes = settings.nodes * (settings.processes or 1)
    if processes > settings.batch_size:
        hint = f"pass `--batch-size {processes}`, or use fewer processes"
        yield f"{processes} processes cannot share a batch of {settings.batch_size}", hint


def changes_to_fixed(stored: Settings, wanted: Settings) -> list[str]:
    """Returns a line for each changed setting that a resumed run must keep."""
    changes = []
    for name, spec in SPECS.items():
        if not spec.option.fixed:
            continue
        old = getattr(stored, name)
        if old != getattr(wanted, name):
            changes.append(f"`{flag(name)}` was {'not set' if old in (None, ()) else shown(old)}")
    return changes
