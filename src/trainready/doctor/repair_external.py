"""Repairs an external environment in place, changing only the packages that are at fault."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement

from trainready.core.errors import BuildFault, Command, TrainreadyError
from trainready.core.text import listed
from trainready.doctor.checks.torch import installed_candidate
from trainready.doctor.diagnosis import Case, Diagnosis, packages_to
from trainready.env.build.constraints import Conflict, ConstrainedInstaller, is_pinned, write_constraints
from trainready.env.build.context import MAX_FAILED_LOCKS, InstallContext
from trainready.env.build.unpack import unpack
from trainready.env.inspect import contents, dependencies
from trainready.hardware.manifests import matches
from trainready.packages.lock.locker import NotOffered
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate

TORCH_FAMILY = ("torch", "*triton*", "nvidia-*", "cuda-*", "rocm*", "amd-torch*")


def _family(diagnoses: Sequence[Diagnosis]) -> list[str]:
    return [name for name in packages_to("restore", diagnoses) if matches(name, TORCH_FAMILY)]


def _needs_torch(diagnoses: Sequence[Diagnosis]) -> bool:
    return any(each.repair == "replan" for each in diagnoses) or bool(_family(diagnoses))


def _siblings(case: Case) -> list[str]:
    return [name for name in TORCH_SIBLINGS if name in case.seen.versions]


def steps(case: Case, diagnoses: Sequence[Diagnosis]) -> Iterator[str]:
    """Yields a description of each step that `repair` will take."""
    if _needs_torch(diagnoses):
        yield f"replace torch, its Triton and runtime in {case.seen.path}, if possible at the same version"
    if others := [name for name in packages_to("restore", diagnoses) if not matches(name, TORCH_FAMILY)]:
        yield f"reinstall {listed(others)}, with torch pinned"
    for name in sorted(
        {*packages_to("drop", diagnoses), *(_siblings(case) if _needs_torch(diagnoses) else ())}
    ):
        if name in TORCH_SIBLINGS:
            yield f"replace {name} with the build for this torch, or else remove it"
        else:
            yield f"remove {name}"
    yield "check it again, with the smoke fine-tune if transformers and PEFT are installed"


def repair(context: InstallContext, python: Path, case: Case, diagnoses: Sequence[Diagnosis]) -> None:
    interpreter = case.seen.interpreter
    if not interpreter or not interpreter.is_isolated or not case.plan.candidates:
        message = f"{python} is the system's own Python, or cannot have torch; trainready does not change it"
        raise TrainreadyError(
            message, hint=(Command("install", "--venv", "PATH"), " makes an environment beside it")
        )
    candidate = installed_candidate(case) or case.plan.candidates[0]
    siblings = [name for name in TORCH_SIBLINGS if name in packages_to("drop", diagnoses)]
    if _needs_torch(diagnoses):
        candidate, lock = _lock(context, case, ".".join(interpreter.version.split(".")[:2]))
        _replace_torch(context, python, case, candidate, lock, _family(diagnoses))
        siblings = _siblings(case)
    site = Path(interpreter.site)
    context.home.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=context.home.scratch) as folder:
        write_constraints(Path(folder), contents.installed_versions(site), candidate)
        installer = ConstrainedInstaller(context, python, Path(folder), candidate)
        dropped = [name for name in packages_to("drop", diagnoses) if name not in TORCH_SIBLINGS]
        _uninstall(context, python, [*dropped, *siblings])
        for name in siblings:
            try:
                installer.install_sibling(name)
            except Conflict as conflict:
                context.reporter.warn(f"{name} stays removed: {conflict.message}")
        _restore_others(installer, case, diagnoses)


def _uninstall(context: InstallContext, python: Path, names: Sequence[str]) -> None:
    if names:
        context.uv.run("pip", "uninstall", "--python", python, *names)


def _lock(context: InstallContext, case: Case, python: str) -> tuple[Candidate, Lock]:
    """Locks the least disruptive build: one that the other packages allow, preferably the same version."""
    seen, present = case.seen, case.seen.versions.get("torch", "").partition("+")[0]
    others = [package for package in seen.packages if package.name not in TORCH_SIBLINGS]
    fitting = [candidate for candidate in case.plan.candidates if python in candidate.pythons]
    objections = [
        len(list(dependencies.objections(others, case.markers, "torch", each.version))) for each in fitting
    ]
    allowed = [each for each, count in zip(fitting, objections, strict=True) if count == min(objections)]
    faults: list[BuildFault] = []
    for candidate in sorted(allowed, key=lambda candidate: candidate.torch != present):
        tritons = tuple(
            line for line in candidate.requirements if matches(Requirement(line).name, TORCH_FAMILY)
        )
        wanted = tritons if candidate.backend != "cpu" or seen.damage.triton_owners else ()
        bare = replace(candidate, requirements=wanted, pythons=(python,))
        try:
            return bare, context.sized(context.locker.lock(bare, lambda _: python))
        except BuildFault as fault:
            faults.append(fault)
            if sum(not isinstance(each, NotOffered) for each in faults) == MAX_FAILED_LOCKS:
                break
    faults.sort(key=lambda fault: isinstance(fault, NotOffered))
    cause = faults[0].message if faults else f"none supports Python {python}"
    hint = faults[0].advice if faults else Command("install")
    raise TrainreadyError(
        f"no build that suits this machine and the other packages is available: {cause}",
        details="Nothing was changed.",
        hint=hint,
    )


def _replace_torch(
    context: InstallContext, python: Path, case: Case, candidate: Candidate, lock: Lock, at_fault: list[str]
) -> None:
    seen = case.seen
    files = tuple(
        file
        for file in lock.files
        if file.name not in seen.versions
        or matches(file.name, TORCH_FAMILY)
        or is_pinned(file.name, candidate)
    )
    context.reporter.say(f"Installing {candidate.title}")
    with context.fetching(files) as batches:  # all of it, before anything is removed
        files = tuple(file for batch in batches for file in batch)
    # Clashing packages share folders, so all are removed before any is installed.
    old = dependencies.closure(["torch"], seen.packages, case.markers)
    others = [package.name for package in seen.packages if package.name not in old | set(at_fault)]
    needed = {
        contents.normalized(need.name)
        for package in seen.packages
        if package.name in others
        for need in dependencies.requirements_of(package, case.markers)
    }
    leftovers = {name for name in old - needed if matches(name, TORCH_FAMILY)}
    _uninstall(context, python, sorted({*leftovers, *at_fault, *seen.damage.triton_owners}))
    unpack(context, python, replace(lock, files=files), reinstall=True)


def _restore_others(installer: ConstrainedInstaller, case: Case, diagnoses: Sequence[Diagnosis]) -> None:
    packages = {package.name: package for package in case.seen.packages}
    wanted = ["torch"]  # naming it installs a new torch's dependencies
    bad = {row.package: row for row in case.manifests.bad_package}
    for diagnosis in (each for each in diagnoses if each.repair == "restore"):
        for name in (name for name in diagnosis.packages if not matches(name, TORCH_FAMILY)):
            code = diagnosis.finding.code
            if name == "bitsandbytes" and code in ("package-known-bad", "bitsandbytes-unsuited"):
                wanted.append(case.manifests.base.bitsandbytes)
            elif code == "package-known-bad":
                wanted.append(f"{name}<{bad[name].versions[0]}")
            elif code == "dependency-conflict":
                wanted.append(name)
            else:
                try:
                    installer.reinstall(packages[name].requirement, name)
                except Conflict:
                    installer.context.reporter.warn(
                        f"{name} is left as it is: {packages[name].requirement} is not available"
                    )
    installer.install(wanted)
