"""Checks the user's shell and system. Most of these problems are the user's to fix."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from trainready.core.errors import Command
from trainready.core.findings import Finding
from trainready.core.text import download_size, listed
from trainready.doctor.diagnosis import Case, Diagnosis
from trainready.hardware.machine import GFX_OVERRIDE
from trainready.hardware.manifests import matches
from trainready.resolve.variables import override_is_harmful

LOW_DISK_BYTES = 10**9
WINDOWS_PATH_LIMIT = 260
# The longest path inside an environment: 197 for a licence in AMD's torch, plus a separator and a NUL.
LONGEST_INNER_PATH = 199


def shadows(case: Case) -> Iterator[Diagnosis]:
    """Reports packages, libraries and settings that take precedence over the environment's own."""
    host = case.seen.surroundings
    # `run` and `env` drop these, and an editor does not.
    also = ", except under `trainready run`" if case.is_ours else ""
    if host.module_shadows:
        message = (
            f"{listed(host.module_shadows)} contains packages that come before the environment's own{also}"
        )
        advice = "take it out of PYTHONPATH; for the user's site folder, set PYTHONNOUSERSITE=1"
        yield Diagnosis(Finding("packages-shadowed", "warning", message, advice))
    if host.python_home:
        message = f"PYTHONHOME={host.python_home} gives Python another standard library{also}"
        yield Diagnosis(Finding("packages-shadowed", "warning", message, "remove it", "unset PYTHONHOME"))
    if host.library_shadows:
        message = (
            f"{listed(host.library_shadows)} contains libraries that load in place of the wheels' own{also}"
        )
        yield Diagnosis(Finding("libraries-shadowed", "warning", message, "take it out of LD_LIBRARY_PATH"))
    if host.installer_variables:
        message = f"{listed(host.installer_variables)} can make pip or uv choose another torch, or fail"
        advice = "trainready's own installs ignore it; unset it for yours"
        yield Diagnosis(Finding("installer-settings", "info", message, advice))


def overrides(case: Case) -> Iterator[Diagnosis]:
    """Reports the user's variables that may be harmful. trainready never changes them."""
    candidate = case.candidate
    if candidate is None:
        return
    machine = case.plan.machine
    for name, value in case.seen.surroundings.overrides.items():
        if name != GFX_OVERRIDE:
            message = f"your {name}={value} overrides the plan's {candidate.env[name]}"
            if reason := candidate.env_reasons.get(name):
                message += f", which is set because {reason}"
            advice = "unset it, unless you chose it for this GPU"
            yield Diagnosis(Finding("variable-overridden", "warning", message, advice, f"unset {name}"))
        elif override_is_harmful(candidate, machine, case.plan.gpus):
            message = f"your {name}={value} makes the GPU run another GPU's code, so training may crash"
            advice = "remove it from your shell profile, and run"
            yield Diagnosis(Finding("gfx-override-harmful", "error", message, advice, f"unset {name}"))
    if candidate.backend == "rocm":
        for name in ("ROCM_PATH", "HIP_PATH"):
            if machine.env.get(name):
                message = (
                    f"{name}={machine.env[name]} can lead torch's ROCm to the system's compiler or libraries"
                )
                advice = "if a kernel fails to compile or load, unset it"
                yield Diagnosis(Finding("libraries-shadowed", "info", message, advice))


def toolchain(case: Case) -> Iterator[Diagnosis]:
    seen = case.seen
    wants_triton = case.plan.gpus and seen.damage.triton_owners and case.plan.request.kernels
    if not wants_triton or not seen.interpreter:
        return
    if not seen.surroundings.has_compiler:
        message = "Triton needs a C compiler, and finds none; training is slower without Triton"
        advice = "install gcc, then run `trainready verify`; on Debian or Ubuntu"
        command: Command | str = "sudo apt install gcc"
        if remedy := seen.surroundings.compiler_remedy:
            advice, command = f"{remedy}. Then", Command("verify")
        yield Diagnosis(Finding("compiler-missing", "warning", message, advice, command))
    if not seen.interpreter.has_headers:
        minor = ".".join(seen.interpreter.version.split(".")[:2])
        message = "Triton needs Python.h, which this Python lacks; training is slower without Triton"
        advice = "install Python's headers, then run `trainready verify`; on Debian or Ubuntu"
        yield Diagnosis(
            Finding(
                "python-headers-missing", "warning", message, advice, f"sudo apt install python{minor}-dev"
            )
        )


def triton_cache(case: Case) -> Iterator[Diagnosis]:
    if cache := case.seen.surroundings.stale_triton_cache:
        message = f"Triton's cache in {cache} contains modules that were built for another Python"
        if case.is_ours and Path(cache).is_relative_to(case.seen.path):
            yield case.repairable("triton-cache-stale", "warning", message, "clear it", "clear-cache")
        else:  # that cache serves other environments too
            advice = "if Triton fails to load, give this environment its own TRITON_CACHE_DIR"
            yield Diagnosis(Finding("triton-cache-stale", "info", message, advice))


def system(case: Case) -> Iterator[Diagnosis]:
    host, machine = case.seen.surroundings, case.plan.machine
    if host.free_bytes is not None and host.free_bytes < LOW_DISK_BYTES:
        message = f"only {download_size(host.free_bytes)} is free on the drive of {case.seen.path}"
        yield Diagnosis(Finding("disk-low", "warning", message, "free some space", Command("clean")))
    for row in case.manifests.firmware:
        if row.id == host.firmware and any(matches(gpu.arch, row.archs) for gpu in case.plan.gpus):
            message = f"linux-firmware {row.id} stops {case.plan.gpus[0].title} from computing"
            advice = "install another version of that package, rebuild the initramfs and restart"
            yield Diagnosis(Finding("firmware-broken", "error", message, advice))
    if host.long_paths is False and len(case.seen.path) + LONGEST_INNER_PATH > WINDOWS_PATH_LIMIT:
        message = f"paths under {case.seen.path} can pass Windows' limit of {WINDOWS_PATH_LIMIT} characters"
        command = (
            r"reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1"
        )
        yield Diagnosis(
            Finding(
                "path-too-long", "warning", message, "use a shorter folder or, as an administrator", command
            )
        )
    if host.has_vc_runtime is False:
        flavour = "arm64" if machine.system.arch == "aarch64" else "x64"
        advice = f"install https://aka.ms/vs/17/release/vc_redist.{flavour}.exe"
        yield Diagnosis(
            Finding(
                "vc-runtime-missing", "error", "torch needs the Visual C++ runtime, which is absent", advice
            )
        )
