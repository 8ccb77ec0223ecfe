"""Machines, plans and evidence, as people read them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING, TextIO

from trainready.cli.render import output
from trainready.core.text import download_size, listed, memory_size, some
from trainready.hardware.machine import GFX_OVERRIDE, MASKS, Gpu, Machine
from trainready.resolve.plan import FEATURE_NAMES, Candidate, Placement, Plan
from trainready_runtime.core.variables import users_own

if TYPE_CHECKING:
    from trainready.env.store.evidence import Evidence
    from trainready.packages.lock.lockfile import Lock

Row = tuple[str, str]
RUNTIME_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "Intel XPU", "mps": "Apple MPS", "cpu": "CPU"}


def _joined(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)


def _gpu(gpu: Gpu, selected: bool | None) -> str:
    memory = gpu.memory_bytes and f"{'at least ' * gpu.memory_is_floor}{memory_size(gpu.memory_bytes)}"
    return _joined(
        gpu.name,
        gpu.arch,
        memory and f"{memory}{' shared' * gpu.unified_memory}",
        gpu.driver and f"driver {gpu.driver}",
        gpu.hidden_by and f"hidden by {gpu.hidden_by}",
        gpu.fault and f"out of reach ({gpu.fault.code})",
        {True: "selected", False: "not used", None: ""}[selected],
    )


def machine_rows(machine: Machine, selected: tuple[int, ...] | None = None) -> Iterator[Row]:
    system, cpu = machine.system, machine.cpu
    where = (system.os == "wsl" and "under WSL", system.container and "in a container")
    yield "System", _joined(system.name, system.arch, system.libc, *where)
    memory = machine.memory_bytes and f"{memory_size(machine.memory_bytes)} of memory"
    yield "CPU", _joined(cpu.brand, cpu.cores and f"{cpu.cores} cores", memory) or "unknown"
    texts = [
        _gpu(gpu, None if selected is None else number in selected) for number, gpu in enumerate(machine.gpus)
    ]
    for text, run in groupby(enumerate(texts), key=lambda pair: pair[1]):
        first, *rest = (number for number, _ in run)
        yield f"GPU {first}{f'-{rest[-1]}' if rest else ''}", text
    if not machine.gpus:
        yield "GPU", "none"
    if machine.cuda_version:
        yield "CUDA", f"the driver supports {machine.cuda_version}"
    if machine.rocm_version:
        yield "ROCm", f"{machine.rocm_version} on the system; an environment brings its own"


def _runtime(candidate: Candidate) -> str:
    return f"{RUNTIME_NAMES[candidate.backend]} {candidate.runtime or ''}".strip()


def _setting(name: str, value: str) -> str:
    """One of the plan's variables, with the user's value where that takes its place."""
    theirs = users_own(os.environ).get(name, value)
    # The plan was made for the user's masks and override, and its findings speak of them.
    is_planned_for = name == GFX_OVERRIDE or any(name in names for names in MASKS.values())
    if theirs == value or is_planned_for:
        return f"{name}={value}"
    return f"{name}={theirs} (yours, in place of {value})"


def plan_rows(plan: Plan, lock: Lock | None = None) -> Iterator[Row]:
    best = plan.candidates[0]
    python = (
        lock.python
        if lock
        else f"{best.pythons[0]} or another that suits"
        if best.pythons[1:]
        else best.pythons[0]
    )
    yield (
        "Build",
        f"{best.title} for {_runtime(best)}, on Python {python}",
    )
    yield "Why", plan.reason
    triton = None if "triton" in best.disabled else best.triton  # it may be installed, and stay unused
    if lock:
        names = (*(["triton"] if triton else []), "bitsandbytes", "transformers", "peft")
        yield (
            "With",
            _joined(*(f"{f.name} {f.version}" for name in names for f in lock.files if name in f.name)),
        )
        yield "Size", f"{download_size(lock.download_bytes)} in {len(lock.files)} files"
    else:
        bitsandbytes = any(line.startswith("bitsandbytes") for line in best.requirements) and "bitsandbytes"
        yield (
            "With",
            _joined(triton and f"Triton {triton}", bitsandbytes, not best.bare and "transformers, PEFT"),
        )
        besides = ", besides the profiles" * bool(plan.profiles)
        yield "Size", f"about {download_size(best.download_bytes)} to download{besides}"
    if best.disabled:
        yield "Without", _joined(*(FEATURE_NAMES[part] for part in best.disabled))
    for number, line in enumerate(
        [*(_setting(n, v) for n, v in best.env.items()), *(f"no {n}" for n in best.unset_env)]
    ):
        yield "" if number else "Sets", line
    if fallbacks := [candidate.version for candidate in plan.candidates[1:]]:
        yield "Else", some(fallbacks)
    for placed in plan.profiles:
        yield placed.name, whereabouts(placed)
        yield from (("", line) for line in profile_lines(placed))


def whereabouts(placed: Placement) -> str:
    why = f": {placed.reason}" if placed.reason else ""
    if placed.place == "named" and placed.candidate:
        return f"in the environment `{placed.environment}`, on {placed.candidate.title}{why}"
    places = {"shared": "in the main environment", "container": "as a container"}
    return places.get(placed.place, "not here") + why


def profile_lines(placed: Placement) -> Iterator[str]:
    if build := placed.build:
        yield "compiled from source" if build.compiled else ", ".join(build.packages)
    if placed.place != "unavailable":  # its finding has them
        yield from placed.notes
    yield from placed.commands.values()


def show_plan(
    plan: Plan, lock: Lock | None = None, stream: TextIO | None = None, more: Iterable[Row] = ()
) -> None:
    rows = [*machine_rows(plan.machine, plan.selected), *(plan_rows(plan, lock) if plan.candidates else ())]
    output.table([*rows, *more], stream)
    output.show_findings(plan.findings, stream)


def variable_rows(plan: Plan) -> Iterator[Row]:
    """Each variable that the best candidate's processes get, with the reason."""
    best = plan.candidates[0]
    for name, value in best.env.items():
        yield _setting(name, value), best.env_reasons[name]
    for name in best.unset_env:
        if name not in best.env:
            yield f"no {name}", best.env_reasons[name]
    if plan.machine.system.os == "windows" and best.backend == "rocm" and best.triton:
        yield "CC", "Triton's own TinyCC, if Visual Studio is absent: ROCm's clang-cl needs its headers"
    yield "TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR", "a cache shared with another Python breaks Triton"
    yield "PIP_CONSTRAINT, UV_CONSTRAINT, UV_EXCLUDE", "added to yours, so that no install replaces torch"
    yield "PATH, VIRTUAL_ENV", "they activate the environment"


def show_ladder(plan: Plan) -> None:
    if plan.candidates:
        output.say("\nVariables (a value of your own takes the place of the plan's):")
        output.table((f"  {variable}", reason) for variable, reason in variable_rows(plan))
        output.say("\nThe ladder, best first:")
    output.table(
        (
            f"  {each.version}",
            each.index,
            f"about {download_size(each.download_bytes)}",
            _joined(each.status, *(f"no {FEATURE_NAMES[part]}" for part in each.disabled)),
        )
        for each in plan.candidates
    )
    output.say("\nRejected:" if plan.rejected else "\nNo build for this backend and system was rejected.")
    output.table((f"  {each.torch_version}", each.reason) for each in plan.rejected)


def show_evidence(evidence: Evidence) -> None:
    def measured(error: float | None, tolerance: float | None) -> str:
        return "" if error is None or tolerance is None else f"{error:.2g} (limit {tolerance:.3g})"

    output.table(
        (f"  {check.name}", check.status, _joined(measured(check.error, check.tolerance), check.detail))
        for check in evidence.checks
    )
    output.table(
        (f"  {trial.name}", "passed" if trial.passed else "failed", trial.detail)
        for trial in evidence.profiles
    )
    losses = [loss for loss in evidence.losses if loss is not None]
    model = _joined(evidence.model, evidence.model_revision and f"revision {evidence.model_revision[:8]}")
    kernels = {
        "interpreter": "PyTorch references; Triton's checked in its interpreter",
        "reference": "PyTorch references",
    }
    rows = {
        "Device": _joined(evidence.device, evidence.device_name, evidence.arch),
        "Versions": _joined(*(f"{name} {version}" for name, version in evidence.versions.items())),
        "Model": _joined(model, evidence.dtype, evidence.attention and f"{evidence.attention} attention"),
        "Kernels": kernels.get(evidence.kernels or "", evidence.kernels or ""),
        "Loss": f"{losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps" if losses else "",
        "Speed": _joined(
            evidence.tokens_per_second and f"{evidence.tokens_per_second:,.0f} tokens/s",
            evidence.peak_memory_bytes and f"{memory_size(evidence.peak_memory_bytes)} at peak",
        ),
    }
    output.say()
    output.table((name, text) for name, text in rows.items() if text)
    output.show_findings(evidence.findings())
    if evidence.passed and evidence.failed_checks:
        output.say(f"\nTraining works, but {listed(check.name for check in evidence.failed_checks)} failed.")
    elif evidence.passed:
        print(f"\n{output.styled('Verified', 'good', sys.stdout)} in {evidence.seconds:.0f} s.")
