"""Every build of one backend, judged for a set of GPUs and put in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath

from msgspec import Struct

from trainready.core.text import listed
from trainready.core.versions import at_least, numbers, within
from trainready.hardware.machine import GFX_OVERRIDE, Backend, Gpu, Machine, gfx_numbers
from trainready.hardware.manifests import Build, Manifests, Quirk, Release, matches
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


def telling_reasons(rejected: Iterable[Rejection]) -> list[str]:
    """Newest build first. That one lacks the GPU's code says least, so it counts only alone."""
    newest_first = sorted(rejected, key=lambda each: numbers(each.torch_version), reverse=True)
    reasons = list(dict.fromkeys(each.reason for each in newest_first))
    return [reason for reason in reasons if not reason.startswith(NO_CODE)] or reasons


class Unfit(Exception):
    """Carries the reason for rejecting a build."""


def rank_builds(
    backend: Backend, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests
) -> Candidates:
    candidates, rejected = [], []
    for build in manifests.build:
        if build.backend != backend or machine.system.platform not in build.platforms:
            continue
        for release in manifests.release:
            if not within(release.id, build.torch):
                continue
            try:
                candidates.append(_candidate(build, release, gpus, machine, manifests))
            except Unfit as reason:
                version = f"{release.id}+{build.label}" if build.label else release.id
                rejected.append(Rejection(build.id, version, str(reason)))
    candidates.sort(key=lambda candidate: _rank(candidate, machine))
    return Candidates(tuple(candidates), tuple(rejected))


def _rank(candidate: Candidate, machine: Machine) -> tuple[object, ...]:
    """The GPU's own code, then the whole stack, then the newest torch, then the smallest download."""
    # Such a build runs, but the driver cannot compile the PTX in it.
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
    system = machine.system
    name, floor = ("macOS", release.macos) if system.os == "macos" else ("glibc", build.glibc)
    if system.libc and system.os != "macos" and not system.abi_version:
        raise Unfit(f"torch is built for glibc, and this system has {system.libc}")
    if system.abi_version and not at_least(system.abi_version, floor):
        raise Unfit(f"it needs {name} {floor}, and this system has {system.abi_version}")


def _quirks(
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


def _code(build: Build, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests) -> list[str]:
    code = {gpu: code_for(gpu, build, machine.system, manifests) for gpu in gpus}
    if missing := [gpu.arch or gpu.name for gpu, target in code.items() if target is None]:
        raise Unfit(f"{NO_CODE} for {listed(missing)}")
    return sorted({target for target in code.values() if target})


def _override(build: Build, code: list[str], archs: list[str]) -> dict[str, str]:
    if build.backend != "rocm" or set(archs) <= set(code):
        return {}
    if len(code) > 1:
        raise Unfit(f"it needs {GFX_OVERRIDE} for one GPU, and that would change the others too")
    return {GFX_OVERRIDE: ".".join(map(str, gfx_numbers(code[0])))}


def _candidate(
    build: Build, release: Release, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests
) -> Candidate:
    system, base = machine.system, manifests.base
    archs = sorted({gpu.arch for gpu in gpus if gpu.arch})
    code = _code(build, gpus, machine, manifests)
    _check_system(build, release, machine)
    env = _override(build, code, archs)
    triton_version = build.triton or release.triton
    triton = companions.triton_for(build, triton_version, system, manifests)
    quirks = list(_quirks(build, release.id, triton_version if triton else "", archs, system.os, manifests))
    no_triton = f"no Triton {triton_version} is known for {system.platform}"
    refusal = next((quirk for quirk in quirks if quirk.reject), None)
    if refusal and triton and triton.optional:  # the objection may be to that Triton alone
        triton, no_triton = None, refusal.reason
        quirks = list(_quirks(build, release.id, "", archs, system.os, manifests))
    if fatal := next((quirk for quirk in quirks if quirk.reject), None):
        raise Unfit(fatal.reason)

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

    devices = () if not build.per_device else ("all",) if "*" in code else tuple(code)
    targets = build.targets if devices in ((), ("all",)) else devices
    if devices == ("all",) and system.os == "windows":  # WSL takes Linux's wheels, and so all of them
        targets = tuple(target for target in targets if _is_built_for(target, system.os, manifests))
    pythons = tuple(p for p in base.pythons if within(p, release.python) and within(p, build.python))
    if not pythons:
        raise Unfit("it supports none of the Python versions that its companions do")
    megabytes = build.download_mb + base.download_mb + (triton.download_mb if triton else 0)
    megabytes += sum(mb for t in targets for pattern, mb in build.device_mb.items() if matches(t, [pattern]))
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
        download_bytes=megabytes * 10**6,
    )


def _beyond_driver(
    candidate: Candidate, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests
) -> str | None:
    if floor := needed_driver(gpus, candidate.runtime, machine.system, manifests):
        return f"it needs {machine.system.driver_name} {floor}, and this machine has {gpus[0].driver}"
    if candidate.backend == "cuda" and beyond_cuda(candidate.runtime, machine):
        return f"it needs CUDA {candidate.runtime}, and the driver stops at {machine.cuda_version}"
    return None


def runnable(ladder: Candidates, gpus: tuple[Gpu, ...], machine: Machine, manifests: Manifests) -> Candidates:
    """Without the builds that the driver cannot run, unless that is all: then the driver must change."""
    judged = [(each, _beyond_driver(each, gpus, machine, manifests)) for each in ladder.candidates]
    kept = tuple(each for each, reason in judged if not reason)
    rejected = (Rejection(each.build, each.version, reason) for each, reason in judged if reason)
    return Candidates(kept, (*rejected, *ladder.rejected)) if kept else ladder
