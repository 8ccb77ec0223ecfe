"""Checks that a bundle suits this machine: its build must be one of the plan's candidates."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainready.bundle.reading import Bundle
from trainready.core.errors import Command, Hint, NoPlan
from trainready.core.findings import Finding, worst_first
from trainready.core.text import listed, some
from trainready.hardware.manifests import Manifests
from trainready.packages.lock.target import Target
from trainready.resolve.plan import Candidate, Plan
from trainready.resolve.resolver import starting_at

ANOTHER = (
    "run `trainready snapshot > machine.json` here, and ",
    Command("bundle", "--machine", "machine.json"),
    " where there is a network",
)


def plan_for_bundle(plan: Plan, bundle: Bundle, manifests: Manifests) -> Plan:
    """Returns the plan with the bundle's build as its only candidate, or raises NoPlan."""
    label = bundle.label
    if label.platform != plan.machine.system.platform:
        raise _refusal(bundle, f"it is for {label.platform}, and this is {plan.machine.system.platform}")
    build = (label.build, label.torch_version)
    candidate = next((each for each in plan.candidates if (each.build, each.version) == build), None)
    if candidate is None:
        raise _not_a_candidate(plan, bundle)
    _require_contents(plan, candidate, bundle, manifests.base.optional)
    absent = [each.package for each in candidate.source_builds if each.package not in bundle.lock.versions]
    asked = [name for name in absent if name in plan.request.extras]
    if asked:
        hint = "pass `--with auto` to go without, or bundle an environment that has compiled it"
        raise _refusal(bundle, f"it lacks {listed(asked)}, which `--with` asked for", hint)
    lacking = [name for name in manifests.base.optional if name not in bundle.lock.versions]
    # Compiling needs the network; what was compiled before bundling is in the lock.
    candidate = replace(candidate, source_builds=())
    # Unless the bundle holds the tested versions, the next install with a network is an update to them.
    if lacking or candidate.untested(bundle.lock.python, bundle.lock.versions):
        kept = tuple(line for line in candidate.requirements if _name(line) not in lacking)
        candidate = replace(candidate, requirements=kept, tested={})
    plan = starting_at(plan, candidate, (), manifests)
    advice, install = "once there is a network, run", Command("install")
    notes = [
        Finding(
            "source-build", "warning", f"{name} must be compiled, and is not in the bundle", advice, install
        )
        for name in absent
    ]
    added = {_name(line): line for line in (*plan.request.added, *label.added)}
    return replace(
        plan,
        request=replace(plan.request, added=tuple(added.values())),
        candidates=plan.candidates[:1],
        findings=worst_first([*plan.findings, *notes]),
        reason="the bundle's, which suits this machine",
    )


def _name(requirement: str) -> str:
    return canonicalize_name(Requirement(requirement).name)


def _refusal(bundle: Bundle, reason: str, hint: Hint = ANOTHER) -> NoPlan:
    message = f"the bundle of torch {bundle.label.torch_version} does not suit this machine: {reason}"
    return NoPlan(message, hint=hint)


def _not_a_candidate(plan: Plan, bundle: Bundle) -> NoPlan:
    label, backend = bundle.label, plan.candidates[0].backend
    if label.backend != backend:
        reason = f"it is a {label.backend} build, and the plan here is for {backend}"
        if label.backend == "cpu":
            return _refusal(bundle, reason, ("pass `--backend cpu` to train without the GPU; or ", ANOTHER))
        return _refusal(bundle, reason)
    for each in plan.rejected:
        if (each.build, each.torch_version) == (label.build, label.torch_version):
            return _refusal(bundle, each.reason)
    return _refusal(bundle, f"the builds for it are {some([each.version for each in plan.candidates])}")


def _require_contents(plan: Plan, candidate: Candidate, bundle: Bundle, optional: Sequence[str]) -> None:
    """Raises unless the bundle has all that the candidate needs, in wheels that run here."""
    lock, versions = bundle.lock, bundle.lock.versions
    if lacking := [name for name in candidate.device_packages if name not in versions]:
        raise _refusal(bundle, f"it lacks {listed(lacking)}, the code for this GPU")
    if lock.python not in candidate.pythons:
        raise _refusal(bundle, f"it is for Python {lock.python}, which that build cannot use here")
    target = Target(plan.machine.system, lock.python)
    if unsupported := next((file for file in lock.files if not target.best([file])), None):
        raise _refusal(bundle, f"{unsupported.filename} needs a newer system")
    for need in map(Requirement, candidate.requirements):
        version = versions.get(canonicalize_name(need.name))
        if version is None and need.name in optional:
            continue
        applies = not need.marker or need.marker.evaluate(target.markers())
        if applies and not (version and need.specifier.contains(version, prereleases=True)):
            raise _refusal(bundle, f"it lacks {need.name}{need.specifier}")
