"""Settings that cannot hold together. Pure, and checked before anything starts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trainready.core.text import listed
from trainready.train.options import SPECS, Values, flag, shown
from trainready_runtime.core.settings import ADAPTER, Settings

Conflict = tuple[str, str]
"""What is wrong, and what to do."""

METHODS_OF = {
    "beta": ("dpo", "grpo"),
    **dict.fromkeys(("reward", "generations", "max_new_tokens", "temperature", "vllm"), ("grpo",)),
    **{
        name: ("lora", "qlora", "dpo", "grpo")
        for name, spec in SPECS.items()
        if spec.option.group == ADAPTER or name == "four_bit"
    },
}


def address(rendezvous: str) -> tuple[str, int] | None:
    found = re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\]):(\d{1,5})", rendezvous, re.ASCII)
    return (found[1], int(found[2])) if found and 0 < int(found[2]) < 2**16 else None


def conflicts(settings: Settings, given: Values) -> Iterator[Conflict]:
    yield from _of_method(settings, given)
    yield from _of_rivals(settings)
    yield from _of_data(settings)
    yield from _of_machines(settings)
    if (
        settings.output
        and Path(settings.model).is_absolute()
        and Path(settings.output).is_relative_to(settings.model)
    ):
        yield "the output would lie in the model's own folder", "name another folder with `--output`"


def _of_method(settings: Settings, given: Values) -> Iterator[Conflict]:
    method = settings.method
    if idle := [name for name, methods in METHODS_OF.items() if given.get(name) and method not in methods]:
        hint = f"leave that out, or pass `--method {METHODS_OF[idle[0]][0]}`"
        yield f"`--method {method}` has no use for {listed(f'`{flag(name)}`' for name in idle)}", hint
    if method == "grpo" and not settings.reward:
        yield "`--method grpo` needs a reward", "add `--reward FILE.py`, or the name of a built-in one"


def _of_rivals(settings: Settings) -> Iterator[Conflict]:
    against_fsdp = {
        "--four-bit": settings.four_bit,
        f"--method {settings.method}": settings.method in ("qlora", "grpo"),
        "--optimizer adamw-8bit": settings.optimizer == "adamw-8bit",
    }
    against_fp8 = {
        "--four-bit": settings.four_bit,
        f"--method {settings.method}": settings.method in ("qlora", "full"),
        "--dropout": settings.dropout > 0,
        f"--precision {settings.precision}": settings.precision in ("fp16", "fp32"),
        "--parallel fsdp": settings.parallel == "fsdp",
    }
    for option, chosen, rivals, hint in (
        ("--parallel fsdp", settings.parallel == "fsdp", against_fsdp, "pass `--parallel ddp`"),
        ("--fp8", settings.fp8, against_fp8, "pass `--no-fp8`"),
    ):
        if chosen and (met := [f"`{rival}`" for rival, present in rivals.items() if present]):
            yield f"`{option}` does not go with {listed(met)}", hint


def _of_data(settings: Settings) -> Iterator[Conflict]:
    if settings.validation and settings.validation_data:
        yield "`--validation` does not go with `--validation-data`", "leave one of them out"
    if settings.validate_every and not (settings.validation or settings.validation_data):
        yield (
            "`--validate-every` has nothing to validate on",
            "add `--validation 0.05`, or `--validation-data FILE`",
        )
    for name in ("validation", "warmup"):
        if (value := getattr(settings, name)) > 1 and value % 1:
            yield (
                f"`{flag(name)} {value:g}` is neither a share nor a count",
                "give a share below 1, or a whole number",
            )
    roles = [role for role in _given_twice(settings.columns) if role not in ("input", "ignore")]
    if roles and isinstance(settings.data, str):  # several sources may each have their own name for a role
        yield f"`--columns` names two columns for `{roles[0]}`", "leave one of them out"
    if names := _given_twice(settings.template_option):
        yield f"`--template-option` gives `{names[0]}` two values", "leave one of them out"
    if settings.encoding and not _is_text_encoding(settings.encoding):
        hint = "give one of Python's names for an encoding, such as cp1252, gbk, shift_jis or utf-16-le"
        yield f"`--encoding {shown(settings.encoding)}` is no text encoding", hint


def _given_twice(entries: tuple[str, ...]) -> list[str]:
    counts = Counter(entry.partition("=")[0] for entry in entries)
    return [name for name, count in counts.items() if count > 1]


def _is_text_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, UnicodeError):
        return False
    return True


def _of_machines(settings: Settings) -> Iterator[Conflict]:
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
    if (processes := settings.nodes * (settings.processes or 1)) > settings.batch_size:
        hint = f"pass `--batch-size {processes}`, or use fewer processes"
        yield f"{processes} processes cannot share a batch of {settings.batch_size}", hint


def changes_to_fixed(stored: Settings, wanted: Settings) -> list[str]:
    return [
        f"`{flag(name)}` was {shown(old) if old not in (None, ()) else 'not set'}"
        for name, spec in SPECS.items()
        if spec.option.fixed and (old := getattr(stored, name)) != getattr(wanted, name)
    ]
