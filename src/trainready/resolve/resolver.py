"""Turns a machine and a request into a plan. It does no I/O."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from trainready.core.errors import Command
from trainready.core.findings import Finding, worst_first
from trainready.core.text import counted, listed, some
from trainready.hardware.machine import BACKEND_OF, Gpu, Machine
from trainready.hardware.manifests import Manifests
from trainready.resolve import checks, profile_placement, recipes
from trainready.resolve.candidates import Candidates, rejection_reasons
from trainready.resolve.plan import Candidate, Plan, Rejection
from trainready.resolve.request import Request
from trainready.resolve.selection import Rankings, select
from trainready.resolve.variables import with_variables

NO_KERNELS = "`--no-kernels` was asked for"


def resolve(machine: Machine, request: Request, manifests: Manifests) -> Plan:
    """Selects the GPUs and ranks the builds for them. A plan without candidates says why none exists."""
    rankings = Rankings(machine, manifests)
    cpu = rankings.ideal()
    if not cpu.candidates:
        return _refusal(machine, request, _unsupported_platform(machine, cpu), cpu.rejected)
    selected = select(machine, request, rankings)
    gpus = [machine.gpus[number] for number in selected]
    if not gpus and request.backend not in (None, "cpu"):
        asked = [gpu for gpu in machine.gpus if BACKEND_OF[gpu.vendor] == request.backend]
        return _refusal(
            machine, request, _no_such_gpu(request, asked, rankings), _rejections_for(asked, rankings)
        )
    ranked = rankings.runnable(*gpus)
    profile_placement.require_known(request.extras, profile_placement.known_names(manifests))
    site = profile_placement.Site(machine, gpus, ranked.candidates, manifests)
    # A `--with` name that is only a recipe, and no profile, restricts which builds qualify.
    without_profiles = replace(request, extras=tuple(name for name in request.extras if not site.rows(name)))
    wanted, unwanted = [], []
    for each in ranked.candidates:
        candidate = recipes.with_source_builds(each, gpus, machine.system, without_profiles.extras, manifests)
        candidate = site.with_profiles(candidate, request)
        reason = _why_unwanted(candidate, without_profiles)
        reason = reason or _lacks_profile(candidate, request, without_profiles)
        if reason:
            unwanted.append(Rejection(candidate.build, candidate.version, reason))
        else:
            wanted.append(candidate)
    rejected = (*ranked.rejected, *unwanted)
    if not gpus and request.backend is None:  # record why the plan falls back to the CPU
        rejected += _rejections_for(
            [gpu for gpu in machine.gpus if not (gpu.vendor == "intel" and gpu.legacy)], rankings
        )
    if not wanted:
        refusal = _no_such_profile(site, request) if request.name and without_profiles != request else None
        return _refusal(
            machine, request, refusal or _no_such_build(without_profiles, gpus, rankings), rejected
        )
    if not request.kernels:
        wanted = [replace(each, disabled=each.disabled | {"triton": NO_KERNELS}) for each in wanted]
    plan = Plan(
        machine, request, selected, tuple(with_variables(wanted, machine, selected)), rejected, (), ""
    )
    return _with_explanation(plan, rankings)


def starting_at(
    plan: Plan, candidate: Candidate, passed_over: Sequence[Rejection], manifests: Manifests
) -> Plan:
    """Returns the plan with `candidate` first, once the better ones have turned out to be unavailable."""
    builds = [(each.build, each.torch) for each in plan.candidates]
    below = plan.candidates[builds.index((candidate.build, candidate.torch)) + 1 :]
    plan = replace(plan, candidates=(candidate, *below), rejected=(*passed_over, *plan.rejected))
    plan = _with_explanation(plan, Rankings(plan.machine, manifests))
    return replace(plan, reason=f"{plan.reason}, among those available here") if passed_over else plan


def placed_around(plan: Plan, installed: Candidate, manifests: Manifests) -> Plan:
    """Returns the plan with its profiles placed for the installed build, which may not be its best."""
    found = _with_explanation(replace(plan, candidates=(installed,)), Rankings(plan.machine, manifests))
    others = [each for each in plan.findings if each.code != "profile-unavailable"]
    return replace(
        plan,
        profiles=found.profiles,
        findings=worst_first([*others, *profile_placement.findings(found.profiles)]),
    )


def _with_explanation(plan: Plan, rankings: Rankings) -> Plan:
    """Returns the plan with its reason, its findings and its profiles' placements filled in."""
    best = plan.candidates[0]
    site = profile_placement.Site(
        plan.machine, plan.gpus, rankings.runnable(*plan.gpus).candidates, rankings.manifests
    )
    placed = tuple(
        site.placement(name, best, plan.request, plan.apart.get(name, ""))
        for name in plan.request.extras
        if site.rows(name)
    )
    found = [*checks.findings(plan, rankings), *recipes.findings(best), *profile_placement.findings(placed)]
    return replace(plan, findings=worst_first(found), reason=_reason(plan), profiles=placed)


def _reason(plan: Plan) -> str:
    """Says why the first candidate was chosen."""
    best = plan.candidates[0]
    newest = f"the newest torch {plan.request.torch}" if plan.request.torch else "the newest torch"
    if best.bare:
        return f"{newest} that suits both this machine and {listed(plan.request.extras)}"
    if not plan.gpus:
        return f"{newest} that the training libraries support on {plan.machine.system.platform}"
    hardware = counted(gpu.arch or gpu.name for gpu in plan.gpus)
    if best.backend == "cuda" and plan.gpus[0].driver:
        hardware += f" and driver {plan.gpus[0].driver}"
    features = "as many features as any build has there" if best.disabled else "Triton and bitsandbytes"
    return f"{newest} that runs on {hardware}, with {features}"


def _rejections_for(gpus: Sequence[Gpu], rankings: Rankings) -> tuple[Rejection, ...]:
    return tuple(dict.fromkeys(each for gpu in gpus for each in rankings.ideal(gpu).rejected))


def _is_wanted(offered: str, request: Request) -> bool:
    """Returns whether a torch version matches `--torch`, which may be a prefix and may have a label."""
    torch, _, its_label = offered.partition("+")
    version, _, label = (request.torch or torch).partition("+")
    return f"{torch}.".startswith(f"{version}.") and label in ("", its_label)


def _why_unwanted(candidate: Candidate, request: Request) -> str | None:
    """Returns why the candidate does not meet `--torch` or the requested source builds, or None."""
    if not _is_wanted(candidate.version, request):
        return f"`--torch {request.torch}` was asked for"
    built = {build.package for build in candidate.source_builds}
    lacking = [name for name in request.extras if name not in built]
    return f"no recipe builds {listed(lacking)} for it on this machine" if lacking else None


def _lacks_profile(candidate: Candidate, request: Request, without_profiles: Request) -> str | None:
    """Returns why a named environment cannot use the candidate for its profiles, or None."""
    lacking = [
        name for name in request.extras if name not in without_profiles.extras and not candidate.profile(name)
    ]
    return f"it does not suit {listed(lacking)}" if request.name and lacking else None


def _no_such_profile(site: profile_placement.Site, request: Request) -> Finding | None:
    """Explains why a named environment cannot have all the profiles that were requested for it."""
    if not (asked := [each for each in site.candidates if _is_wanted(each.version, request)]):
        return None
    for name in filter(site.rows, request.extras):
        alone = replace(request, extras=(name,))
        if not any(site.with_profiles(each, alone).profiles for each in asked):
            found = site.placement(name, asked[0], alone)
            message = f"`{request.name}` cannot hold {name}: {found.reason}"
            if found.place == "unavailable":
                return Finding("request-unmet", "error", message, "; ".join(found.notes) or "do without it")
            advice = "without `--name`, the plan finds it a place"
            return Finding("request-unmet", "error", message, advice, Command("plan", "--with", name))
    message = f"no one torch suits {listed(request.extras)}"
    return Finding("request-unmet", "error", message, "give each a `--name` of its own")


def _refusal(machine: Machine, request: Request, finding: Finding, rejected: tuple[Rejection, ...]) -> Plan:
    return Plan(machine, request, (), (), rejected, (finding,), finding.message)


def _unsupported_platform(machine: Machine, cpu: Candidates) -> Finding:
    system = machine.system
    if system.platform == "macos-x86_64":
        cause, advice = (
            "torch stopped building for Intel Macs with 2.2",
            "use Linux on it, or another machine",
        )
    elif not cpu.rejected:
        cause = f"torch is not built for {system.os} on {system.arch or 'this processor'}"
        advice = "use 64-bit Linux or Windows on x86-64 or Arm, or a Mac with Apple silicon"
    elif system.os == "macos":
        cause, advice = cpu.rejected[0].reason, "update macOS"
    else:
        cause = cpu.rejected[0].reason
        advice = "use a current Debian, Ubuntu or Fedora, if need be as a container image"
    return Finding("platform-unsupported", "error", f"no current torch runs here: {cause}", advice)


def _causes(gpus: Sequence[Gpu], rankings: Rankings) -> str:
    """Returns why these GPUs cannot train, as the end of a sentence."""
    causes = dict.fromkeys(rankings.why_untrainable(gpu) for gpu in gpus if not rankings.trainable(gpu))
    return f": {'; '.join(causes)}" if causes else ""


def _no_such_gpu(request: Request, gpus: Sequence[Gpu], rankings: Rankings) -> Finding:
    message = f"`--backend {request.backend}` was asked for, and no GPU here can train with it"
    message += _causes(gpus, rankings)
    advice = "let the plan choose"
    if request.backend != "mps" and not gpus:
        advice = (
            "on a cluster's login node, `trainready install --for NAME` builds for the compute nodes' GPU, "
            "and `trainready bundle --for NAME` for a machine that shares no drive; or let the plan choose"
        )
    return Finding("request-unmet", "error", message, advice, Command("install", "--backend", "auto"))


def _no_such_build(request: Request, gpus: Sequence[Gpu], rankings: Rankings) -> Finding:
    """Explains why no build matches the request."""
    ranked = rankings.runnable(*gpus)
    if not ranked.candidates:
        message = f"no one build serves {listed(gpu.title for gpu in gpus)}{_causes(gpus, rankings)}"
        return Finding(
            "request-unmet", "error", message, "let the plan choose", Command("install", "--gpu", "auto")
        )
    best = next((each for each in ranked.candidates if _is_wanted(each.version, request)), None)
    if best:
        unmet = recipes.unmet_versions(
            best, gpus, rankings.machine.system, request.extras, rankings.manifests
        )
        if message := "; ".join(unmet):
            command = Command("install", "--torch" if request.torch else "--with", "auto")
            return Finding("request-unmet", "error", message, "let the plan choose", command)
        where = listed(gpu.arch or gpu.name for gpu in gpus) if gpus else "a CPU"
        message = f"no recipe builds {listed(request.extras)} for {where} on this system"
        advice = "PyTorch's own attention needs none of them; continue without"
        return Finding("request-unmet", "error", message, advice, Command("install", "--with", "auto"))
    versions = some([candidate.version for candidate in ranked.candidates], 8)
    message = f"`--torch {request.torch}` matches no build for this machine, which can have {versions}"
    reasons = rejection_reasons(each for each in ranked.rejected if _is_wanted(each.torch_version, request))
    if reasons:
        cause = "; ".join(reasons[:2])
        message = f"`--torch {request.torch}` is ruled out: {cause}. This machine can have {versions}"
    return Finding(
        "request-unmet", "error", message, "let the plan choose", Command("install", "--torch", "auto")
    )
