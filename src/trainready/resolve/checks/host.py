"""Checks of what the machine must supply: drivers, the kernel and access to devices."""

from __future__ import annotations

import re
from collections.abc import Iterator

from msgspec.structs import replace

from trainready.core.errors import Command
from trainready.core.findings import Finding
from trainready.core.versions import at_least, numbers
from trainready.hardware.machine import DRIVER_PAGES, Gpu
from trainready.hardware.manifests import Kernel, matches
from trainready.resolve.drivers import beyond_cuda, jetpack_for, last_branch, needed_driver, unmet_floors
from trainready.resolve.plan import Candidate, Plan
from trainready.resolve.selection import Rankings


def _with_last_series(advice: str, gpu: Gpu, rankings: Rankings) -> str:
    """Prefixes the advice with the last driver series for a GPU that its vendor has dropped."""
    last = last_branch(gpu, rankings.manifests)
    return f"no driver after the {last} series supports this GPU; {advice}" if last else advice


def faults(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    """Reports what keeps a process from using a GPU: an error if it is selected, or else a warning."""
    if not plan.gpus:
        return
    for number, gpu in enumerate(plan.machine.gpus):
        if not (fault := gpu.fault):
            if gpu.doubt and number in plan.selected:
                yield gpu.doubt
            continue
        if fault.code == "driver-missing":
            fault = replace(fault, advice=_with_last_series(fault.advice, gpu, rankings))
        # A container is given some GPUs on purpose; a second card without its driver is an is_unintended.
        is_unintended = fault.code != "device-not-passed" and not gpu.unified_memory and not plan.request.gpus
        if number in plan.selected:
            yield fault
        elif is_unintended and rankings.trainable(gpu):
            yield replace(fault, severity="warning", message=f"a GPU is left out: {fault.message}")


def old_driver(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    """Reports a driver that runs no build, rules out the best one, or is older than AMD recommends."""
    if not plan.gpus:
        return
    gpu, system, chosen = plan.gpus[0], plan.machine.system, plan.candidates[0]
    installed = f"{system.driver_name} {gpu.driver}" if gpu.driver else "the driver"
    where = ""
    if system.os == "wsl":
        where = " on Windows"
    elif system.container:
        where = " on the host"
    update = _with_last_series(f"update the driver{where} ({DRIVER_PAGES.get(gpu.vendor)})", gpu, rankings)

    def needs(candidate: Candidate) -> str | None:
        if floor := needed_driver(plan.gpus, candidate.runtime, system, rankings.manifests):
            return floor
        beyond = candidate.backend == "cuda" and beyond_cuda(candidate.runtime, plan.machine)
        return f"one for CUDA {candidate.runtime}" if beyond else None

    def remedy(candidate: Candidate) -> str:
        jetpack = jetpack_for(gpu, candidate.runtime, system, rankings.manifests)
        return f"flash JetPack {jetpack} or newer" if jetpack else update

    best = rankings.ideal(*plan.gpus).candidates[0]
    if floor := needs(chosen):
        message = f"{installed} runs no build for {gpu.title}; {chosen.title} needs {floor}"
        advice = f"{remedy(chosen)}, restart, then run"
        yield Finding("driver-too-old", "error", message, advice, Command("install"))
    elif not plan.request.torch and (floor := needs(best)):
        message = f"{installed} rules out {best.title}, which needs {floor}"
        yield Finding("driver-too-old", "warning", message, f"{remedy(best)}, then run", Command("install"))
    for row, floor in unmet_floors(plan.gpus, chosen.runtime, system, rankings.manifests):
        if row.advisory:
            message = f"AMD lists {row.known_as or floor} for this build, and the driver is {gpu.driver}"
            advice = f"if verification fails, {update}" if row.severity == "info" else update
            yield Finding("driver-too-old", row.severity, message, advice)


def _is_new_enough(release: str, row: Kernel) -> bool:
    if at_least(release, row.minimum):
        return True
    series, abi = _ubuntu_kernel(release)
    return any(series == fixed and abi >= since for fixed, since in map(_ubuntu_kernel, row.ubuntu_backports))


def _ubuntu_kernel(release: str) -> tuple[str, int]:
    """Splits an Ubuntu kernel release into its series, flavour included, and its ABI number."""
    found = re.fullmatch(r"([\d.]+)-(\d{1,6})(-[a-z-]+)?", release)
    return (found[1] + (found[3] or "-generic"), int(found[2])) if found else (release, 0)


def old_kernel(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    system = plan.machine.system
    if system.os != "linux" or not numbers(system.release):
        return
    for row in rankings.manifests.kernel:
        for gpu in {gpu.title: gpu for gpu in plan.gpus}.values():
            if matches(gpu.arch, row.archs) and not _is_new_enough(system.release, row):
                message = f"kernel {system.release} lacks fixes that {gpu.title} needs to compute reliably"
                ubuntu = f" (on Ubuntu: {' or '.join(row.ubuntu_backports)})" if row.ubuntu_backports else ""
                yield Finding("driver-too-old", "warning", message, f"boot {row.minimum} or newer{ubuntu}")


def old_macos(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    system = plan.machine.system
    floor = max((release.macos for release in rankings.manifests.release), key=numbers)
    if system.os == "macos" and not at_least(system.abi_version or floor, floor):
        message = f"macOS {system.release} rules out every torch after {plan.candidates[0].torch}"
        yield Finding(
            "driver-too-old", "warning", message, f"update to macOS {floor}, then run", Command("install")
        )


def failed_probes(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    yield from plan.machine.failed_probes


def translation(plan: Plan, rankings: Rankings) -> Iterator[Finding]:
    """Reports an x86-64 process that is emulated on an Arm machine."""
    if plan.machine.cpu.translated and plan.machine.system.arch != "aarch64":
        message = "this whole system is x86-64 emulated on an Arm machine, so training is very slow"
        yield Finding("translated-process", "warning", message, "use an arm64 image or distribution")
    elif plan.machine.cpu.translated:
        message = "this process is an emulated x86-64 one on an Arm machine; the plan is for native Arm"
        advice = (
            "nothing for trainready, which takes an Arm Python; other tools are faster in a native terminal"
        )
        yield Finding("translated-process", "info", message, advice)
