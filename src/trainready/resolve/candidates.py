"""Ranks the torch builds of one backend for a set of GPUs, and records why the others are rejected."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from msgspec import Struct

from trainready.core.text import listed
from trainready.core.versions import at_least, numbers, within
from trainready.hardware.machine import GFX_OVERRIDE, Backend, Gpu, Machine, System, gfx_numbers
from trainready.hardware.manifests import Build, Manifests, Quirk, Release, Triton, matches
from trainready.resolve import companions
from trainready.resolve.coverage import code_for
from trainready.resolve.drivers import beyond_cuda, needed_driver
from trainready.resolve.plan import Candidate, Rejection
from trainready_runtime.core.protocol import Feature

NO_CODE = "it has no code"


class Candidates(Struct, frozen=True):
    """The builds that would work given a new enough driver, best first, and the rest."""

    candidates: tuple[Candidate, ...]
    rejected: tuple[Rejection, ...]


def rejection_reasons(rejected: Iterable[Rejection]) -> list[str]:
    """Returns the distinct reasons for rejection, those of the newest build first.

    "It has no code" is the least informative, so it is left out unless there is no other reason.
    """
    newest_first = sorted(rejected, key=lambda each: numbers(each.torch_version), reverse=True)
    reasons = list(dict.fromkeys(each.reason for each in newest_first))
    return [reason for reason in reasons if not reason.startswith(NO_CODE)] or reasons


class Rejected(Exception):
    """Raised with the reason why a build cannot work on this machine."""


def rank_builds(
    backend: Backend, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests
) -> Candidates:
    """Returns the builds that suit these GPUs, best first, regardless of the installed driver."""
    candidates, rejected = [], []
    for build in manifests.build:
        if build.backend != backend or machine.system.platform not in build.platforms:
            continue
        for release in manifests.release:
            if not within(release.id, build.torch):
                continue
            try:
                candidates.append(_candidate(build, release, gpus, machine, manifests))
            except Rejected as reason:
                version = f"{release.id}+{build.label}" if build.label else release.id
                rejected.append(Rejection(build.id, version, str(reason)))
    candidates.sort(key=lambda candidate: _sort_key(candidate, machine))
    return Candidates(tuple(candidates), tuple(rejected))


def _sort_key(candidate: Candidate, machine: Machine) -> tuple[object, ...]:
    """Prefers native GPU code, then more features, then a newer torch, then a smaller download."""
    # A build with a newer CUDA than the driver's runs, but the driver cannot compile its PTX.
    ahead_of_driver = candidate.backend == "cuda" and not at_least(
        machine.cuda_version or "999", candidate.runtime or ""
    )
    return (
        GFX_OVERRIDE in candidate.env,
        len(candidate.disabled) + (candidate.optional_triton is not None),
        # A build for every AMD GPU at once is five times the download: not worth a newer patch release.
        candidate.backend == "rocm" and not candidate.devices,
        [-part for part in numbers(candidate.torch)],
        ahead_of_driver,
        candidate.download_bytes,
    )


def _check_system(build: Build, release: Release, machine: Machine) -> None:
    """Rejects a build that needs a newer glibc or macOS."""
    system = machine.system
    name, floor = ("macOS", release.macos) if system.os == "macos" else ("glibc", build.glibc)
    if system.libc and system.os != "macos" and not system.abi_version:
        raise Rejected(f"torch is built for glibc, and this system has {system.libc}")
    if system.abi_version and not at_least(system.abi_version, floor):
        raise Rejected(f"it needs {name} {floor}, and this system has {system.abi_version}")


def _matching_quirks(
    build: Build, torch: str, triton: str, archs: list[str], os: str, rows: Manifests
) -> Iterator[Quirk]:
    for quirk in rows.quirk:
        if (
            (not quirk.archs or any(matches(arch, quirk.archs) for arch in archs))
            and (not quirk.systems or os in quirk.systems)
            and matches(build.id, quirk.builds)
            and within(build.runtime or "", quirk.runtime)
            and within(torch, quirk.torch)
            and within(triton, quirk.triton)
        ):
            yield quirk


def _is_built_for(target: str, os: str, manifests: Manifests) -> bool:
    return not any(row.reject and os in row.systems and matches(target, row.archs) for row in manifests.quirk)


def _targets_to_run(build: Build, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests) -> list[str]:
    """Returns the build's compile targets that these GPUs would run."""
    code = {gpu: code_for(gpu, build, machine.system, manifests) for gpu in gpus}
    if missing := [gpu.arch or gpu.name for gpu, target in code.items() if target is None]:
        raise Rejected(f"{NO_CODE} for {listed(missing)}")
    return sorted({target for target in code.values() if target})


def _gfx_override(build: Build, code: list[str], archs: list[str]) -> dict[str, str]:
    """Returns the variable that makes an AMD GPU run a similar GPU's code, if the build lacks its own."""
    if build.backend != "rocm" or set(archs) <= set(code):
        return {}
    if len(code) > 1:
        raise Rejected(f"it needs {GFX_OVERRIDE} for one GPU, and that would change the others too")
    return {GFX_OVERRIDE: ".".join(map(str, gfx_numbers(code[0])))}


def _triton_and_quirks(
    build: Build, release: Release, archs: list[str], system: System, manifests: Manifests
) -> tuple[Triton | None, str, list[Quirk]]:
    """Returns the Triton to install, the reason to give if there is none, and the quirks that apply."""
    version = build.triton or release.triton
    triton = companions.triton_for(build, version, system, manifests)
    no_triton = f"no Triton {version} is known for {system.platform}"
    quirks = list(_matching_quirks(build, release.id, version if triton else "", archs, system.os, manifests))
    refusal = next((quirk for quirk in quirks if quirk.reject), None)
    if refusal and triton and triton.optional:  # the build may work without that Triton
        triton, no_triton = None, refusal.reason
        quirks = list(_matching_quirks(build, release.id, "", archs, system.os, manifests))
    for quirk in quirks:
        if quirk.reject:
            raise Rejected(quirk.reason)
    return triton, no_triton, quirks


def _devices_and_targets(
    build: Build, code: list[str], system: System, manifests: Manifests
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the `device-` extras to install, and the GPU targets that torch then has code for."""
    if not build.per_device or not code:
        return (), build.targets
    if "*" not in code:
        return tuple(code), tuple(code)
    if system.os == "windows":  # not WSL, which takes Linux's wheels
        return ("all",), tuple(each for each in build.targets if _is_built_for(each, system.os, manifests))
    return ("all",), build.targets


def _download_bytes(build: Build, targets: Iterable[str], triton: Triton | None, manifests: Manifests) -> int:
    megabytes = build.download_mb + manifests.base.download_mb + (triton.download_mb if triton else 0)
    for target in targets:
        megabytes += sum(size for pattern, size in build.device_mb.items() if matches(target, [pattern]))
    return megabytes * 10**6


def _candidate(
    build: Build, release: Release, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests
) -> Candidate:
    """Combines a build and a torch release with the packages and variables that these GPUs need."""
    system, base = machine.system, manifests.base
    archs = sorted({gpu.arch for gpu in gpus if gpu.arch})
    code = _targets_to_run(build, gpus, machine, manifests)
    _check_system(build, release, machine)
    env = _gfx_override(build, code, archs)
    triton_version = build.triton or release.triton
    triton, no_triton, quirks = _triton_and_quirks(build, release, archs, system, manifests)

    disabled: dict[Feature, str] = {part: quirk.reason for quirk in quirks for part in quirk.disable}
    requirements = [*base.packages, *(package for quirk in quirks for package in quirk.packages)]
    optional_triton = None
    if not triton:
        disabled.setdefault("triton", no_triton)
    elif triton.package:
        requirements.append(companions.triton_requirement(triton.package, triton_version))
        optional_triton = requirements[-1] if triton.optional else None
    if companions.bitsandbytes_for(build, code if env else archs, system, manifests):
        requirements.append(base.bitsandbytes)
    else:
        disabled["four_bit"] = f"bitsandbytes has no library for {listed(archs or [system.platform])} here"

    devices, targets = _devices_and_targets(build, code, system, manifests)
    pythons = tuple(p for p in base.pythons if within(p, release.python) and within(p, build.python))
    if not pythons:
        raise Rejected("it shares no Python version with the libraries that are installed with it")
    on_default = next((span for name, span in build.default_index.items() if name == system.platform), None)
    bridge = PurePosixPath(build.wsl_bridge) if build.wsl_bridge and system.os == "wsl" else None
    reasons = {name: quirk.reason for quirk in quirks for name in quirk.env}
    if env:
        reasons[GFX_OVERRIDE] = f"this build has no code for {listed(archs)}, which can run {code[0]}'s"
    return Candidate(
        build=build.id,
        backend=build.backend,
        torch=release.id,
        label=build.label,
        runtime=build.runtime,
        index=build.index,
        on_default_index=on_default is not None and within(release.id, on_default),
        status=build.status,
        targets=targets,
        devices=devices,
        device_packages=tuple(f"{build.device_package}{device}" for device in devices if device != "all"),
        own_packages=build.own_packages,
        triton=triton_version if triton else None,
        torchvision=release.torchvision,
        requirements=tuple(requirements),
        optional_triton=optional_triton,
        tested={python: manifests.tested_versions(python) for python in pythons},
        pythons=pythons,
        bad_pythons=base.bad_pythons,
        env={name: value for quirk in quirks for name, value in quirk.env.items()} | env,
        env_reasons=reasons,
        # The wheel has `librocdxg.so.1`, and its runtime opens `librocdxg.so`.
        links={str(bridge.with_suffix("")): bridge.name} if bridge else {},
        disabled=disabled,
        cautions=tuple(quirk.reason for quirk in quirks if quirk.caution),
        download_bytes=_download_bytes(build, targets, triton, manifests),
    )


def _why_driver_is_too_old(
    candidate: Candidate, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests
) -> str | None:
    if floor := needed_driver(gpus, candidate.runtime, machine.system, manifests):
        return f"it needs {machine.system.driver_name} {floor}, and this machine has {gpus[0].driver}"
    if candidate.backend == "cuda" and beyond_cuda(candidate.runtime, machine):
        return f"it needs CUDA {candidate.runtime}, and the driver stops at {machine.cuda_version}"
    return None


def runnable(ranked: Candidates, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests) -> Candidates:
    """Drops the builds that the driver is too old for.

    If that would drop them all, it keeps them all, and the plan asks for a driver update.
    """
    judged = [(each, _why_driver_is_too_old(each, gpus, machine, manifests)) for each in ranked.candidates]
    kept = tuple(each for each, reason in judged if not reason)
    rejected = (Rejection(each.build, each.version, reason) for each, reason in judged if reason)
    return Candidates(kept, (*rejected, *ranked.rejected)) if kept else ranked
