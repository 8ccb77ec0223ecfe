"""What leaks in from the user's shell and system. Little of it is ours to repair."""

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
# Below the environment's folder. A licence in AMD's torch takes 197; a separator and the final NUL count too.
LONGEST_INNER_PATH = 199


def shadows(case: Case) -> Iterator[Diagnosis]:
    around = case.seen.surroundings
    # `run` and `env` drop these, and an editor does not.
    also = ", except under `trainready run`" if case.is_ours else ""
    if around.module_shadows:
        message = (
            f"{listed(around.module_shadows)} holds packages that come before the environment's own{also}"
        )
        advice = "take it out of PYTHONPATH; for the user's site folder, set PYTHONNOUSERSITE=1"
        yield Diagnosis(Finding("packages-shadowed", "warning", message, advice))
    if around.python_home:
        message = f"PYTHONHOME={around.python_home} gives Python another standard library{also}"
        yield Diagnosis(Finding("packages-shadowed", "warning", message, "remove it", "unset PYTHONHOME"))
    if around.library_shadows:
        message = (
            f"{listed(around.library_shadows)} holds libraries that load in place of the wheels' own{also}"
        )
        yield Diagnosis(Finding("libraries-shadowed", "warning", message, "take it out of LD_LIBRARY_PATH"))
    if around.installer_variables:
        message = f"{listed(around.installer_variables)} can make pip or uv choose another torch, or fail"
        advice = "trainready's own installs are not swayed; unset it for yours"
        yield Diagnosis(Finding("installer-settings", "info", message, advice))


def overrides(case: Case) -> Iterator[Diagnosis]:
    """The user's variables stay as they are, so this says where one may do harm."""
    if (candidate := case.candidate) is None:
        return
    machine = case.plan.machine
    for name, value in case.seen.surroundings.overrides.items():
        if name != GFX_OVERRIDE:
            message = f"your {name}={value} takes the place of the plan's {candidate.env[name]}"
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
        message = f"Triton's cache in {cache} holds modules that were built for another Python"
        if case.is_ours and Path(cache).is_relative_to(case.seen.path):
            yield case.mendable("triton-cache-stale", "warning", message, "clear it", "clear-cache")
        else:  # that cache serves other environments too
            advice = "if Triton fails to load, give this environment its own TRITON_CACHE_DIR"
            yield Diagnosis(Finding("triton-cache-stale", "info", message, advice))


def system(case: Case) -> Iterator[Diagnosis]:
    around, machine = case.seen.surroundings, case.plan.machine
    if around.free_bytes is not None and around.free_bytes < LOW_DISK_BYTES:
        message = f"only {download_size(around.free_bytes)} is free on the drive of {case.seen.path}"
        yield Diagnosis(Finding("disk-low", "warning", message, "free some space", Command("clean")))
    for row in case.manifests.firmware:
        if row.id == around.firmware and any(matches(gpu.arch, row.archs) for gpu in case.plan.gpus):
            message = f"linux-firmware {row.id} stops {case.plan.gpus[0].title} from computing"
            advice = "install another version of that package, rebuild the initramfs and restart"
            yield Diagnosis(Finding("firmware-broken", "error", message, advice))
    if around.long_paths is False and len(case.seen.path) + LONGEST_INNER_PATH > WINDOWS_PATH_LIMIT:
        message = f"paths under {case.seen.path} can pass Windows' limit of {WINDOWS_PATH_LIMIT} characters"
        command = (
            r"reg add HKLM\SYSTEM\CurrentControlSet\Control\FileSystem /v LongPathsEnabled /t REG_DWORD /d 1"
        )
        yield Diagnosis(
            Finding(
                "path-too-long", "warning", message, "use a shorter folder or, as an administrator", command
            )
        )
    if around.has_vc_runtime is False:
        flavour = "arm64" if machine.system.arch == "aarch64" else "x64"
        advice = f"install https://aka.ms/vs/17/release/vc_redist.{flavour}.exe"
        yield Diagnosis(
            Finding(
                "vc-runtime-missing", "error", "torch needs the Visual C++ runtime, which is absent", advice
            )
        )
