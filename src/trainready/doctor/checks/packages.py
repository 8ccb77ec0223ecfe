"""Checks that the packages are intact, have the versions that were installed, and are compatible."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement

from trainready.core.errors import Command
from trainready.core.findings import Finding, Severity
from trainready.core.text import listed, plural, some
from trainready.core.versions import within
from trainready.doctor.checks.torch import mismatched_extensions, replacement
from trainready.doctor.diagnosis import Case, Diagnosis, Repair
from trainready.env.inspect import dependencies
from trainready.env.inspect.contents import normalized
from trainready.env.runtime_wheel import NAME as RUNTIME

BINARY = re.compile(r"\.(so|dll|pyd|dylib|hsaco|co)\b")
TRAINING = ("torch", "transformers", "peft", "bitsandbytes", "triton", "numpy", RUNTIME)


def _essential(case: Case) -> set[str]:
    """Returns the packages that training cannot do without."""
    return {*TRAINING, *case.locked} | dependencies.closure(TRAINING, case.seen.packages, case.markers)


def files(case: Case) -> Iterator[Diagnosis]:
    damage = case.seen.damage
    if not damage.names:
        return
    essential = _essential(case)
    # conda and the system's package manager rewrite files, and keep lists of their own.
    judged = {each.name for each in case.seen.packages if case.is_ours or each.installer in ("pip", "uv", "")}
    judged -= {*_tritons(case), *_runtimes(case)}  # `clashes` names the cause
    for code, state, found in (
        ("files-missing", "missing", damage.missing),
        ("files-changed", "altered", damage.changed),
    ):
        for name, paths in found.items():
            if name in judged:
                message = f"{name} has {plural(len(paths), f'{state} file')}: {some(paths, 3)}"
                # In an external environment an edit may be intended, like a company's root CA in certifi.
                edited = not case.is_ours and state == "altered" and not any(map(BINARY.search, paths))
                if edited and not any(path.endswith(".py") for path in paths):
                    yield Diagnosis(Finding(code, "info", message, "unless that is intended, reinstall it"))
                else:
                    severity: Severity = "error" if name in essential and not edited else "warning"
                    yield case.repairable(code, severity, message, "reinstall it", "restore", name)


def _tritons(case: Case) -> Sequence[str]:
    owners = case.seen.damage.triton_owners
    return owners if len(owners) > 1 else ()


def _runtimes(case: Case) -> Sequence[str]:
    """Returns NVIDIA's libraries that are installed for more than one CUDA major version."""
    names = [name for name in case.seen.versions if re.fullmatch(r"nvidia-.+-cu\d+", name)]
    counts = Counter(name.rpartition("-")[0] for name in names)
    return [name for name in names if counts[name.rpartition("-")[0]] > 1]


def clashes(case: Case) -> Iterator[Diagnosis]:
    if names := _tritons(case):
        message = f"{listed(names)} share the folder `triton`, and have overwritten each other"
        yield _clash(case, "triton-conflict", message, names)
    if names := _runtimes(case):
        message = f"{some(names)} are libraries for two CUDA majors, and share one folder"
        yield _clash(case, "runtime-conflict", message, names)


def _clash(case: Case, code: str, message: str, names: Sequence[str]) -> Diagnosis:
    """Diagnoses packages that share a folder. One that the user added must be dropped, or it would return."""
    with_torch = dependencies.closure(["torch"], case.seen.packages, case.markers)
    added = [name for name in names if case.is_ours and name not in {*case.locked, *with_torch}]
    repair: Repair = "drop" if added else "restore"
    return case.repairable(
        code, "error", message, "keep only what this torch needs", repair, *(added or names)
    )


def drift(case: Case) -> Iterator[Diagnosis]:
    """Reports locked packages that are missing, or whose version has changed since verification."""
    stored, versions = case.seen.stored, case.seen.versions
    if not stored or not stored.record or not case.candidate:
        return
    requirements = {normalized(each.name): each for each in map(Requirement, case.candidate.requirements)}
    added = [package for package in case.seen.packages if package.name not in stored.locked]
    gone = [name for name in (*stored.locked, RUNTIME) if name not in versions and name != "torch"]
    if gone:
        message = f"the environment has lost {some(gone)}"
        yield case.repairable("package-missing", "error", message, "reinstall it", "restore", *gone)
    for name in sorted(stored.locked.keys() - {"torch", "pip", *gone}):
        was, now = stored.record.installed.get(name), versions[name]
        needed_by_addition = was and any(dependencies.objections(added, case.markers, name, was))
        is_incompatible = name in requirements and not dependencies.allows(requirements[name], now)
        is_incompatible |= name in case.seen.failed_imports
        if was and was != now and (is_incompatible or not needed_by_addition):
            opposed = is_incompatible or any(
                dependencies.objections(case.seen.packages, case.markers, name, now)
            )
            add = Command("add", f"{name}=={now}").for_environment(case.plan.request.name)
            keep = "" if opposed else f" (`{add}` would keep it)"
            message = f"{name} {now} has replaced {was}, which was verified{keep}"
            yield case.repairable(
                "package-changed",
                "error" if is_incompatible else "warning",
                message,
                "restore it",
                "restore",
                name,
            )


def conflicts(case: Case) -> Iterator[Diagnosis]:
    essential, explained = _essential(case), set(mismatched_extensions(case))
    if replacement(case):  # conflicts with the wrong torch only repeat that finding
        explained.add("torch")
    for unmet in dependencies.unmet(case.seen.packages, case.markers):
        # Any one Triton serves whoever asks for `triton`.
        served = unmet.name == "triton" and not unmet.found and case.seen.damage.triton_owners
        lost = not unmet.found and unmet.name in case.locked
        left_out = not unmet.found and case.candidate and unmet.name in case.candidate.left_out
        if served or lost or left_out or {unmet.package.name, unmet.name} & explained:
            continue
        if unmet.package.name in essential:
            yield case.repairable(
                "dependency-conflict",
                "error",
                str(unmet),
                "install what it requires",
                "restore",
                unmet.package.name,
            )
        elif not unmet.found:
            yield case.repairable(
                "dependency-conflict", "warning", str(unmet), "install it", "restore", unmet.package.name
            )
        else:
            command = Command("remove", unmet.package.name) if case.is_ours else None
            advice = "change that package, or remove it"
            yield Diagnosis(Finding("dependency-conflict", "warning", str(unmet), advice, command))


def known_bad(case: Case) -> Iterator[Diagnosis]:
    torch = case.seen.builds.get("torch")
    if not torch or replacement(case):
        return
    for row in case.manifests.bad_package:
        version = case.seen.versions.get(row.package)
        applies = within(torch.version, row.torch) and row.backend in (None, torch.backend)
        if applies and version and within(version, row.versions):
            message = f"{row.package} {version} {row.reason}"
            yield case.repairable(
                "package-known-bad", "error", message, "install a version that works", "restore", row.package
            )
