"""Checks that torch is the planned build, suits the machine, and matches its compiled extensions."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainready.core.errors import Command
from trainready.core.findings import Finding
from trainready.core.text import listed
from trainready.core.versions import numbers
from trainready.doctor.diagnosis import Case, Diagnosis, Repair
from trainready.env.inspect import contents, dependencies
from trainready.env.variables import masks_in
from trainready.hardware.machine import GFX_OVERRIDE
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate
from trainready.resolve.torch_siblings import is_paired


def replacement(case: Case) -> str | None:
    """Returns how the installed torch differs from the planned one, if it does."""
    seen = case.seen
    versions = [package.version for package in seen.packages if package.name == "torch"]
    if len(versions) > 1:
        return f"torch {listed(versions)} are installed over each other"
    if case.candidate is None:
        return None
    return contents.torch_difference(seen.versions.get("torch"), seen.builds.get("torch"), case.candidate)


def replaced(case: Case) -> Iterator[Diagnosis]:
    if difference := replacement(case):
        yield case.repairable(
            "torch-replaced", "error", difference, "put the planned build back", "restore", "torch"
        )


def installed_candidate(case: Case) -> Candidate | None:
    """Returns the candidate in today's plan that matches the installed torch."""
    build = case.seen.builds.get("torch")
    version = case.candidate.version if case.candidate else build and build.version
    for candidate in case.plan.candidates:
        if version in (candidate.version, candidate.on_default_index and candidate.torch):
            return candidate
    return None


def suits_machine(case: Case) -> Iterator[Diagnosis]:
    is_examinable = case.candidate if case.is_ours else case.seen.interpreter
    if not case.plan.candidates or not is_examinable:
        return
    built = case.candidate or case.seen.builds.get("torch")
    if built is None:
        yield case.repairable(
            "torch-missing", "error", "torch is not installed", "install the right build", "replan"
        )
    elif reason := _why_unsuited(case, built):
        message = f"torch {built.version} does not suit this machine: {reason}"
        yield case.repairable("torch-unsuited", "error", message, "install a build that does", "replan")
    elif case.plan.gpus and not installed_candidate(case):
        gpus = listed(gpu.title for gpu in case.plan.gpus)
        message = (
            f"the manifests do not know torch {built.version}, so only a run can tell if it suits {gpus}"
        )
        yield Diagnosis(Finding("torch-unknown", "info", message, "try it", case.command.plus("--deep")))


def _why_unsuited(case: Case, built: Candidate | contents.Build) -> str | None:
    """Returns why the installed torch does not suit this machine, or None if nothing is known against it."""
    plan = case.plan
    if not plan.gpus:  # any build runs on a CPU
        if case.is_ours and built.backend != "cpu":
            return f"it was installed for a {built.backend} GPU, and none is here now"
        return None
    needed, gpus = plan.candidates[0].backend, listed(gpu.title for gpu in plan.gpus)
    if built.backend != needed and (built.backend, needed) != ("cpu", "mps"):
        return f"it is a {built.backend} build, and {gpus} needs one for {needed}"
    candidate = installed_candidate(case)
    if candidate is None:
        return next((each.reason for each in plan.rejected if each.torch_version == built.version), None)
    if lacking := [name for name in candidate.device_packages if name not in case.seen.versions]:
        return f"it lacks {listed(lacking)}, the code for {gpus}"
    if case.candidate and _gpu_choice(candidate) != _gpu_choice(case.candidate) and not _masks_differ(case):
        return "the GPUs have changed since it was installed"
    return None


def _gpu_choice(candidate: Candidate) -> tuple[dict[str, str], str | None]:
    """Returns the variables that depend only on the GPUs, and not on the manifests' version."""
    return masks_in(candidate.env), candidate.env.get(GFX_OVERRIDE)


def _masks_differ(case: Case) -> bool:
    record = case.seen.stored and case.seen.stored.record
    return bool(record and record.masks != masks_in(case.plan.machine.env))


def _mismatch(case: Case, name: str) -> str | None:
    """Returns why an extension does not match the installed torch, judging by its metadata."""
    seen, torch = case.seen, case.seen.builds["torch"]
    package = next(package for package in seen.packages if package.name == name)
    version = case.candidate.version if case.candidate else seen.versions.get("torch", torch.version)
    if objection := next(dependencies.objections([package], case.markers, "torch", version), None):
        return objection
    build = seen.builds.get(name)
    theirs, ours = build.label if build else package.version.partition("+")[2], _label(case)
    if name in TORCH_SIBLINGS and re.match("cpu|cu|rocm|xpu", theirs) and ours and theirs != ours:
        return f"{name} is a {theirs} build"
    if name == "torchvision" and not _names_its_torch(package):
        releases = case.manifests.torchvisions(version)
        if not is_paired(package.version, releases):
            return f"{package.title} was compiled for another torch (this one takes {releases[0]})"
    made_for = re.search(r"torch(\d+\.\d+)", theirs)
    if made_for and numbers(made_for[1]) != numbers(version)[:2]:
        return f"{package.title} was compiled for torch {made_for[1]}"
    return None


def _names_its_torch(package: contents.Package) -> bool:
    """Whether the package requires a particular torch version. AMD's torchvision accepts any."""
    needs = dependencies.requirements_of(package, {})
    return any(need.name == "torch" and need.specifier for need in needs)


def _label(case: Case) -> str:
    return case.candidate.label if case.candidate else case.seen.builds["torch"].label


def mismatched_extensions(case: Case) -> dict[str, str]:
    if "torch" not in case.seen.builds:
        return {}
    names = [name for row in case.manifests.extension for name in row.modules if name in case.seen.versions]
    failures = {name: f"{name} cannot be imported ({why})" for name, why in case.seen.failed_imports.items()}
    # Beside a replaced torch, one that fails may be right for the planned torch.
    found = {
        name: _mismatch(case, name) or (None if replacement(case) else failures.get(name)) for name in names
    }
    return {name: why for name, why in found.items() if why}


def extensions(case: Case) -> Iterator[Diagnosis]:
    for name, why in mismatched_extensions(case).items():
        version = case.candidate.version if case.candidate else case.seen.builds["torch"].version
        message = f"{why}, beside torch {version}; transformers imports it, so no model will load"
        advice = "remove it, which text training can do without"
        if name in case.locked:
            advice = "put the planned build back"
        elif name in TORCH_SIBLINGS and case.is_ours:
            add = Command("add", name).for_environment(case.plan.request.name)
            advice = f"remove it (`{add}` then installs the build for this torch)"
        elif name in TORCH_SIBLINGS:
            advice = "replace it with the build for this torch, or else remove it"
        repair: Repair = "restore" if name in case.locked else "drop"
        yield case.repairable("extension-mismatch", "error", message, advice, repair, name)


def imports(case: Case) -> Iterator[Diagnosis]:
    if replacement(case):  # that is the cause
        return
    compiled = {name for row in case.manifests.extension for name in row.modules}
    for name, why in case.seen.failed_imports.items():
        if name not in compiled:
            what = "NumPy does not work with torch" if name == "numpy" else f"{name} cannot be imported"
            message = f"{what}: {why}"
            yield case.repairable("import-failed", "error", message, "reinstall it", "restore", name)


def bitsandbytes(case: Case) -> Iterator[Diagnosis]:
    """Checks that bitsandbytes has a library for torch's runtime.

    It loads the nearest library of the same major version, and on ROCm a newer one crashes.
    """
    torch, version = case.seen.builds.get("torch"), case.seen.versions.get("bitsandbytes")
    if (
        not torch
        or not version
        or torch.backend not in ("cuda", "rocm")
        or not case.plan.gpus
        or replacement(case)
    ):
        return
    major, minor = (*numbers(torch.runtime or ""), 0, 0)[:2]
    names = " ".join(case.seen.bitsandbytes_libraries)
    minors = [int(digits) for digits in re.findall(rf"_{torch.backend}{major}(\d+)", names)]
    if not minors or (torch.backend == "rocm" and min(minors) > minor):
        message = f"bitsandbytes {version} has no library for {torch.backend} {major}.{minor}: no QLoRA"
        advice = "install one that has, or train without 4-bit"
        yield case.repairable("bitsandbytes-unsuited", "warning", message, advice, "restore", "bitsandbytes")
