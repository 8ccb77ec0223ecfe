"""Whether the packages are whole, are those that were installed, and agree with each other."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement

from trainready.core.errors import Command
from trainready.core.findings import Finding, Severity
from trainready.core.text import listed, some
from trainready.core.versions import within
from trainready.doctor.checks.torch import mismatched_extensions, replacement
from trainready.doctor.diagnosis import Case, Diagnosis, Repair
from trainready.env.inspect import dependencies
from trainready.env.inspect.contents import normalized
from trainready.env.runtime_wheel import NAME as RUNTIME

BINARY = re.compile(r"\.(so|dll|pyd|dylib|hsaco|co)\b")
TRAINING = ("torch", "transformers", "peft", "bitsandbytes", "triton", "numpy", RUNTIME)


def _essential(case: Case) -> set[str]:
    """Without these, training stops."""
    return {*TRAINING, *case.locked} | dependencies.closure(TRAINING, case.seen.packages, case.markers)


def files(case: Case) -> Iterator[Diagnosis]:
    damage = case.seen.damage
    if not damage.names:
        return
    essential = _essential(case)
    # conda and the system's package manager rewrite files, and keep lists of their own.
    judged = {each.name for each in case.seen.packages if case.is_ours or each.installer in ("pip", "uv", "")}
    judged -= {*_tritons(case), *_runtimes(case)}  # `rivals` names the cause
    for code, state, found in (
        ("files-missing", "missing", damage.missing),
        ("files-changed", "altered", damage.changed),
    ):
        for name, paths in found.items():
            if name in judged:
                message = f"{name} has {len(paths)} {state} file{'s' * (len(paths) > 1)}: {some(paths, 3)}"
                # In somebody else's environment an edit may be theirs, as a company's root in certifi is.
                edited = not case.is_ours and state == "altered" and not any(map(BINARY.search, paths))
                if edited and not any(path.endswith(".py") for path in paths):
                    yield Diagnosis(Finding(code, "info", message, "unless that is meant, install it anew"))
                else:
                    severity: Severity = "error" if name in essential and not edited else "warning"
                    yield case.mendable(code, severity, message, "install it anew", "restore", name)


def _tritons(case: Case) -> Sequence[str]:
    owners = case.seen.damage.triton_owners
    return owners if len(owners) > 1 else ()


def _runtimes(case: Case) -> Sequence[str]:
    names = [found for name in case.seen.versions if (found := re.fullmatch(r"(nvidia-.+)-cu\d+", name))]
    counts = Counter(found[1] for found in names)
    return [found[0] for found in names if counts[found[1]] > 1]


def rivals(case: Case) -> Iterator[Diagnosis]:
    if names := _tritons(case):
        message = f"{listed(names)} share the folder `triton`, and have overwritten each other"
        yield _rivalry(case, "triton-conflict", message, names)
    if names := _runtimes(case):
        message = f"{some(names)} are libraries for two CUDA majors, and share one folder"
        yield _rivalry(case, "runtime-conflict", message, names)


def _rivalry(case: Case, code: str, message: str, names: Sequence[str]) -> Diagnosis:
    """A rival that the user added would be brought along into a new generation, unless it is dropped."""
    with_torch = dependencies.closure(["torch"], case.seen.packages, case.markers)
    added = [name for name in names if case.is_ours and name not in {*case.locked, *with_torch}]
    repair: Repair = "drop" if added else "restore"
    return case.mendable(code, "error", message, "keep only what this torch needs", repair, *(added or names))


def drift(case: Case) -> Iterator[Diagnosis]:
    stored, versions = case.seen.stored, case.seen.versions
    if not stored or not stored.record or not case.candidate:
        return
    requirements = {normalized(each.name): each for each in map(Requirement, case.candidate.requirements)}
    added = [package for package in case.seen.packages if package.name not in stored.locked]
    gone = [name for name in (*stored.locked, RUNTIME) if name not in versions and name != "torch"]
    if gone:
        message = f"the environment has lost {some(gone)}"
        yield case.mendable("package-missing", "error", message, "bring it back", "restore", *gone)
    for name in sorted(stored.locked.keys() - {"torch", "pip", *gone}):
        was, now = stored.record.installed.get(name), versions[name]
        wanted_so = was and any(dependencies.objections(added, case.markers, name, was))
        too_far = name in requirements and not dependencies.allows(requirements[name], now)
        too_far |= name in case.seen.failed_imports
        if was and was != now and (too_far or not wanted_so):
            opposed = too_far or any(dependencies.objections(case.seen.packages, case.markers, name, now))
            keep = "" if opposed else f" (`trainready add {name}=={now}` would keep it)"
            message = f"{name} {now} has taken the place of {was}, which was verified{keep}"
            yield case.mendable(
                "package-changed", "error" if too_far else "warning", message, "restore it", "restore", name
            )


def conflicts(case: Case) -> Iterator[Diagnosis]:
    essential, explained = _essential(case), set(mismatched_extensions(case))
    if replacement(case):  # what the intruder asks for, or is asked, says nothing new
        explained.add("torch")
    for unmet in dependencies.unmet(case.seen.packages, case.markers):
        # Any one Triton serves whoever asks for `triton`.
        served = unmet.name == "triton" and not unmet.found and case.seen.damage.triton_owners
        lost = not unmet.found and unmet.name in case.locked
        meant = not unmet.found and case.candidate and unmet.name in case.candidate.left_out
        if served or lost or meant or {unmet.package.name, unmet.name} & explained:
            continue
        if unmet.package.name in essential:
            yield case.mendable(
                "dependency-conflict", "error", str(unmet), "meet that need", "restore", unmet.package.name
            )
        elif not unmet.found:
            yield case.mendable(
                "dependency-conflict", "warning", str(unmet), "install it", "restore", unmet.package.name
            )
        else:
            command = Command("remove", unmet.package.name) if case.is_ours else None
            advice = "change that package, or remove it"
            yield Diagnosis(Finding("dependency-conflict", "warning", str(unmet), advice, command))


def known_bad(case: Case) -> Iterator[Diagnosis]:
    if not (torch := case.seen.builds.get("torch")) or replacement(case):
        return
    for row in case.manifests.bad_package:
        version = case.seen.versions.get(row.package)
        applies = within(torch.version, row.torch) and row.backend in (None, torch.backend)
        if applies and version and within(version, row.versions):
            message = f"{row.package} {version} {row.reason}"
            yield case.mendable(
                "package-known-bad", "error", message, "install a version that works", "restore", row.package
            )
