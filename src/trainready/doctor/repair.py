"""Repairs an environment of ours: in place where that is safe, and otherwise through a new generation."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace
from packaging.requirements import Requirement

from trainready.core.errors import BuildFault, Command, InternalError, TrainreadyError
from trainready.core.home import Home
from trainready.core.text import listed
from trainready.doctor.diagnosis import REBUILDS, Case, Diagnosis, packages_to
from trainready.doctor.observe import examined_generation
from trainready.env.build.context import InstallContext
from trainready.env.build.installer import Installer
from trainready.env.build.rebuild import rebuild
from trainready.env.build.user_packages import Additions, additions_of
from trainready.env.inspect import contents
from trainready.env.inspect.integrity import Damage
from trainready.env.store import gc, state
from trainready.env.store.generation import Generation, generations
from trainready.llamacpp import provide
from trainready.resolve.request import Request


def steps(case: Case, diagnoses: Sequence[Diagnosis]) -> Iterator[str]:
    """Yields a description of each step that `repair` will take."""
    if _concerns_environment(diagnoses):
        yield from _environment_steps(case, diagnoses)
    if any(each.repair == "llama" for each in diagnoses):
        yield "download and verify the best llama.cpp that needs no compiling"


def repair(context: InstallContext, case: Case, diagnoses: Sequence[Diagnosis]) -> None:
    if _concerns_environment(diagnoses):
        _repair_environment(context, case, diagnoses)
    if any(each.repair == "llama" for each in diagnoses):
        provide.repair(context, case.plan, case.manifests)


def _concerns_environment(diagnoses: Sequence[Diagnosis]) -> bool:
    return any(each.repair not in (None, "llama") for each in diagnoses)


def _environment_steps(case: Case, diagnoses: Sequence[Diagnosis]) -> Iterator[str]:
    repairs = {each.repair for each in diagnoses}
    if "point" in repairs:
        yield "rewrite the state and its links"
    if "clear-cache" in repairs:
        yield "clear this environment's Triton cache"
    if repairs.isdisjoint(REBUILDS):
        yield "run the smoke fine-tune, and build a new environment if this one fails it"
        return
    if "replan" in repairs:
        yield "install the best build for this machine as a new environment"
    else:
        yield "build a new environment from the same lock or, if that no longer works, from a new one"
    if case.seen.packages:
        yield "reinstall the packages that you added; files that belong to no package are not copied"
    if dropped := packages_to("drop", diagnoses):
        yield f"leave out {listed(dropped)}"
    yield "run the smoke fine-tune, and switch over only if it passes"


def _repair_environment(context: InstallContext, case: Case, diagnoses: Sequence[Diagnosis]) -> None:
    repairs, home = {each.repair for each in diagnoses}, context.home
    old = examined_generation(home)
    if old and "point" in repairs:
        state.activate(home, old)
    if old and "clear-cache" in repairs:
        shutil.rmtree(old.venv / "cache", ignore_errors=True)
    if old and repairs.isdisjoint(REBUILDS) and _passes_verification(context, old):
        return
    causes = {each.finding.code for each in diagnoses if each.repair in REBUILDS}
    if old and causes != {"torch-unsuited"}:  # otherwise it is intact, and may suit the machine again
        for generation in (old, *_sharing_damage(home, old, case.seen.damage)):
            generation.mark_broken()
    _rebuild_or_replan(context, case, diagnoses, old)


def _sharing_damage(home: Home, old: Generation, damage: Damage) -> Iterator[Generation]:
    """Yields the generations that share an altered file with `old` through a hard link."""
    site = contents.site_packages(old.venv)
    for other in generations(home):
        other_site = contents.site_packages(other.venv)
        for path in chain.from_iterable(damage.changed.values()):
            with suppress(OSError):
                if (site / path).samefile(other_site / path):
                    yield other
                    break


def _passes_verification(context: InstallContext, generation: Generation) -> bool:
    """Verifies the generation, and activates it if it passes. Raises if a rebuild could not help."""
    evidence = context.verifier(generation, context.reporter)
    if evidence.passed:
        state.activate(context.home, generation)
        gc.tidy(context.home)
    elif evidence.blame == "internal":
        raise InternalError(evidence.cause, details=f"The traceback is in {context.home.log}.")
    elif evidence.blame != "build":
        raise TrainreadyError(
            f"environment {generation.number} failed its smoke fine-tune: {evidence.cause}",
            hint=(evidence.hint or "fix that", "; then run ", Command("verify")),
        )
    return evidence.passed and not evidence.failed_checks


def _rebuild_or_replan(
    context: InstallContext, case: Case, diagnoses: Sequence[Diagnosis], old: Generation | None
) -> None:
    dropped = packages_to("drop", diagnoses)
    request = _request(case.plan.request, old, dropped)
    additions = _additions(context, case, diagnoses, old) if old else None
    if old and additions and all(each.repair != "replan" for each in diagnoses):
        try:
            rebuild(context, old, request, additions, case.plan.findings)
            return
        except BuildFault as fault:
            context.reporter.warn(f"the same lock no longer works ({fault.message}); planning again")
    if not case.plan.candidates:
        hint = next((finding.remedy for finding in case.plan.findings), Command("plan"))
        raise TrainreadyError(case.plan.reason, hint=hint)
    plan = replace(case.plan, request=request)
    Installer(context, plan, lambda *_: None, force=True, additions=additions).install()


def _request(request: Request, old: Generation | None, dropped: Sequence[str]) -> Request:
    if old and old.venv != old.folder:  # known even where the record is lost
        request = replace(request, venv=str(old.venv.parents[1]))
    kept = (line for line in request.added if contents.normalized(Requirement(line).name) not in dropped)
    return replace(request, added=tuple(kept))


def _additions(
    context: InstallContext, case: Case, diagnoses: Sequence[Diagnosis], old: Generation
) -> Additions:
    # A package that only lacks a dependency is intact.
    damaged = packages_to(
        "restore", [each for each in diagnoses if each.finding.code != "dependency-conflict"]
    )
    additions = additions_of(old).without(packages_to("drop", diagnoses)).with_damaged(damaged)
    # An altered file may be a link into uv's cache, and would come back from there.
    if altered := [name for name in additions.names if name in case.seen.damage.changed]:
        context.uv.run("cache", "clean", "--force", *altered)
    return replace(additions, markers=additions.markers or case.markers)
