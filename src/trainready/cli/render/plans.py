"""Prints an install plan, and the candidates that were considered for it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, TextIO

from trainready.cli.render import output
from trainready.cli.render.machines import machine_rows
from trainready.core.text import download_size, joined, some
from trainready.hardware.machine import GFX_OVERRIDE, MASKS
from trainready.resolve.llamacpp import NONE, LlamaCandidates
from trainready.resolve.plan import FEATURE_NAMES, Candidate, Placement, Plan
from trainready_runtime.core.variables import users_own

if TYPE_CHECKING:
    from trainready.packages.lock.lockfile import Lock

Row = tuple[str, str]
RUNTIME_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "Intel XPU", "mps": "Apple MPS", "cpu": "CPU"}
PLACES = {"shared": "in the main environment", "container": "as a container"}


def show_plan(
    plan: Plan, lock: Lock | None, llama: LlamaCandidates | None, stream: TextIO | None = None
) -> None:
    rows = list(machine_rows(plan.machine, plan.selected))
    if plan.candidates:
        rows += plan_rows(plan, lock)
    if llama:
        rows += _llama_rows(llama)
    output.table(rows, stream)
    output.show_findings(plan.findings, stream, plan.request.name)


def plan_rows(plan: Plan, lock: Lock | None = None) -> Iterator[Row]:
    """Yields the description of the best candidate, with exact versions if there is a lock."""
    best = plan.candidates[0]
    runtime = f"{RUNTIME_NAMES[best.backend]} {best.runtime or ''}".strip()
    yield "Build", f"{best.title} for {runtime}, on Python {_python(best, lock)}"
    yield "Why", plan.reason
    yield "With", _main_packages(best, lock)
    if lock:
        yield "Size", f"{download_size(lock.download_bytes)} in {len(lock.files)} files"
    else:
        besides = ", besides the profiles" if plan.profiles else ""
        yield "Size", f"about {download_size(best.download_bytes)} to download{besides}"
    if best.disabled:
        yield "Without", joined(*(FEATURE_NAMES[feature] for feature in best.disabled))
    variables = [_assignment(name, value) for name, value in best.env.items()]
    variables += [f"no {name}" for name in best.unset_env]
    for index, line in enumerate(variables):
        yield ("Sets" if index == 0 else ""), line
    if fallbacks := [candidate.version for candidate in plan.candidates[1:]]:
        yield "Fallbacks", some(fallbacks)
    for placement in plan.profiles:
        yield from _profile_rows(placement)


def _python(best: Candidate, lock: Lock | None) -> str:
    if lock:
        return lock.python
    preferred, *others = best.pythons
    return f"{preferred} or another supported one" if others else preferred


def _main_packages(best: Candidate, lock: Lock | None) -> str:
    """Returns the main packages that are installed with torch."""
    has_triton = best.triton and "triton" not in best.disabled  # it may be installed and stay unused
    if lock:
        names = ["triton"] if has_triton else []
        names += ["bitsandbytes", "transformers", "peft"]
        files = [file for name in names for file in lock.files if name in file.name]
        return joined(*(f"{file.name} {file.version}" for file in files))
    packages = [f"Triton {best.triton}"] if has_triton else []
    if any(line.startswith("bitsandbytes") for line in best.requirements):
        packages.append("bitsandbytes")
    if not best.bare:
        packages += ["transformers", "PEFT"]
    return joined(*packages)


def _assignment(name: str, value: str) -> str:
    """Describes one of the plan's variables, with the user's value if that overrides it."""
    users_value = users_own(os.environ).get(name, value)
    # The plan already accounts for the user's GPU masks and override, and its findings mention them.
    is_planned_for = name == GFX_OVERRIDE or any(name in names for names in MASKS.values())
    if users_value == value or is_planned_for:
        return f"{name}={value}"
    return f"{name}={users_value} (yours, instead of {value})"


def _profile_rows(placement: Placement) -> Iterator[Row]:
    if placement.place == "named" and placement.candidate:
        where = f"in the environment `{placement.environment}`, on {placement.candidate.title}"
    else:
        where = PLACES.get(placement.place, "not here")
    yield placement.name, (f"{where}: {placement.reason}" if placement.reason else where)
    if build := placement.build:
        yield "", ("compiled from source" if build.compiled else ", ".join(build.packages))
    if placement.place != "unavailable":  # otherwise a finding shows the notes
        for note in placement.notes:
            yield "", note
    for command in placement.commands.values():
        yield "", command


def _llama_rows(llama: LlamaCandidates) -> Iterator[Row]:
    if llama.wanted == NONE:
        yield "llama.cpp", "left out"
    elif llama.is_unmet:
        yield "llama.cpp", f"none: `--llama-cpp {llama.wanted}` does not work on this machine; use `auto`"
    elif llama.candidates:
        best, *fallbacks = dict.fromkeys(candidate.title for candidate in llama.candidates)
        size = llama.candidates[0].download_bytes
        yield "llama.cpp", (f"{llama.tag}: {best}, about {download_size(size)}" if size else best)
        if fallbacks:
            yield "", f"fallbacks: {some(fallbacks, 3)}"


def variable_rows(plan: Plan) -> Iterator[Row]:
    """Yields each variable that the environment's processes get, with the reason."""
    best = plan.candidates[0]
    for name, value in best.env.items():
        yield _assignment(name, value), best.env_reasons[name]
    for name in best.unset_env:
        if name not in best.env:
            yield f"no {name}", best.env_reasons[name]
    if plan.machine.system.os == "windows" and best.backend == "rocm" and best.triton:
        yield "CC", "Triton's own TinyCC, if Visual Studio is absent: ROCm's clang-cl needs its headers"
    yield "TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR", "a cache shared with another Python breaks Triton"
    yield "PIP_CONSTRAINT, UV_CONSTRAINT, UV_EXCLUDE", "added to yours, so that no install replaces torch"
    yield "PATH, VIRTUAL_ENV", "they activate the environment"


def show_explanation(plan: Plan, llama: LlamaCandidates) -> None:
    """Prints what `--explain` adds: the variables, every candidate, and why the others were rejected."""
    if plan.candidates:
        output.say("\nVariables (your own values override the plan's):")
        output.table((f"  {variable}", reason) for variable, reason in variable_rows(plan))
        output.say("\nCandidates, best first:")
        output.table(map(_candidate_row, plan.candidates))
    output.say("\nRejected:" if plan.rejected else "\nNo build for this backend and system was rejected.")
    output.table((f"  {each.torch_version}", each.reason) for each in plan.rejected)
    if llama.candidates or llama.rejected:
        output.say(f"\nllama.cpp {llama.tag}, best first:")
        rows = [(f"  {candidate.id}", candidate.title) for candidate in llama.candidates]
        rows += [(f"  {name}", f"rejected: {reason}") for name, reason in llama.rejected.items()]
        output.table(rows)


def _candidate_row(candidate: Candidate) -> tuple[str, ...]:
    limits = [f"no {FEATURE_NAMES[feature]}" for feature in candidate.disabled]
    size = f"about {download_size(candidate.download_bytes)}"
    return f"  {candidate.version}", candidate.index, size, joined(candidate.status, *limits)
