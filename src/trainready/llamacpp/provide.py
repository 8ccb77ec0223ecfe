"""Gets llama.cpp for whoever needs it: `install`, `doctor`, and the commands that run it."""

from __future__ import annotations

import os
import shutil

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env import variables
from trainready.env.build import compute_node
from trainready.env.build.context import InstallContext
from trainready.env.store import state
from trainready.hardware.detect import detect
from trainready.hardware.manifests import Manifests, load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.llamacpp import archives, smoke_test, store
from trainready.llamacpp.build import LlamaCpp
from trainready.llamacpp.installer import SERVER, LlamaCppInstaller
from trainready.llamacpp.locking import taking_turns
from trainready.llamacpp.store import Stored, VerifiedBuild
from trainready.resolve.llamacpp import AUTO, NONE, SOURCE, WORDS, LlamaCandidate, why_empty
from trainready.resolve.plan import Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

OWN_BUILD = "`trainready install --llama-cpp PATH` adopts a build of your own"


class LlamaCppResult(Struct, frozen=True):
    proven: VerifiedBuild | None = None
    failure: TrainreadyError | None = None  # why what was wanted is not in use
    deferred: bool = False  # the first command that needs it compiles it


def provide(
    context: InstallContext,
    plan: Plan,
    manifests: Manifests,
    wanted: str,
    *,
    may_compile: bool,
    anew: bool = False,
) -> LlamaCppResult:
    home, reporter = context.home, context.reporter
    with taking_turns(home, reporter):
        old = store.read(home)
        if wanted == NONE:
            store.write(home, Stored(NONE))
            return LlamaCppResult()
        climb = LlamaCppInstaller(context, plan, manifests, wanted)
        if (
            old.proven
            and not anew
            and old.settled == climb.identity
            and not store.damage(old.proven, climb.generation)
        ):
            return LlamaCppResult(old.proven)
        # `auto` takes over what an earlier choice has proven, so that it is not traded for a worse build.
        new = climb.best(replace(old, wanted=AUTO) if wanted == AUTO else old, may_compile=may_compile)
        if not new.proven:
            if wanted in (AUTO, old.wanted) or (climb.deferred and not old.proven):
                store.write(home, new)
                old = new
            deferred = climb.deferred is not None and not old.proven
            return LlamaCppResult(old.proven, _failure(climb, new, deferred=deferred), deferred)
        store.write(home, new)
        climb.tidy(new.proven)
    _tell_of_worse(reporter, plan, new)
    return LlamaCppResult(new.proven)


def _tell_of_worse(reporter: Reporter, plan: Plan, stored: Stored) -> None:
    for reason in stored.passed_over:
        reporter.warn(f"llama.cpp: passed over {reason}")
    if plan.gpus and stored.proven and not stored.proven.build.devices and stored.wanted != "cpu":
        reporter.warn(
            f"llama.cpp runs on the CPU, many times slower than on the {plan.gpus[0].name}; {OWN_BUILD}"
        )


def _failure(climb: LlamaCppInstaller, stored: Stored, *, deferred: bool) -> TrainreadyError:
    ruled_out = [f"the prebuilt {name}: {reason}" for name, reason in climb.ladder.rejected.items()]
    if not climb.ladder.rungs:
        message = why_empty(climb.ladder, climb.plan.gpus)
        return TrainreadyError(
            message, details="\n".join(ruled_out), hint="trainready install --llama-cpp auto"
        )
    if climb.faults and isinstance(climb.faults[-1][1], smoke_test.NoSpecimen):
        return climb.faults[-1][1]
    details = "\n".join([*ruled_out, *stored.passed_over])
    if climb.deferred:
        later = "the first command that needs it compiles it, or now" if deferred else "to compile one, run"
        hint = f"{later} `trainready install --llama-cpp {SOURCE}`"
        return TrainreadyError("no prebuilt llama.cpp works here", details=details, hint=hint)
    last = climb.faults[-1][1] if climb.faults else None
    if last and climb.ladder.rungs[0].origin == "given":
        hint = "name another build, or run `trainready install --llama-cpp auto`"
        return TrainreadyError(
            f"the llama.cpp in {stored.wanted} will not do: {last.message}", details=last.details, hint=hint
        )
    hint = OWN_BUILD if not last or "--llama-cpp PATH" in last.hint else f"{last.hint}; or {OWN_BUILD}"
    return TrainreadyError("no build of llama.cpp could be had that works here", details=details, hint=hint)


def repair(context: InstallContext, plan: Plan, manifests: Manifests) -> None:
    wanted = store.read(context.home).wanted
    if failure := provide(context, plan, manifests, wanted, may_compile=False, anew=True).failure:
        context.reporter.warn("\n  ".join([failure.message, *failure.details.splitlines(), failure.hint]))


def llama_at_hand(home: Home, reporter: Reporter) -> LlamaCpp | None:
    """The build in use, or one on PATH that passes its proof. Nothing is fetched or compiled.

    Where there is none, it warns of each build that cannot be used, with the reason.
    """
    stored = store.read(home)
    if climb := _climb_on_login_node(home, stored, reporter):
        at_hand = (rung for rung in climb.ladder.rungs if _is_at_hand(rung, home, unpacked=True))
        climb.ladder = replace(climb.ladder, rungs=tuple(at_hand))
        tried = _unrecorded(climb, may_compile=False)
        _tell_why_absent(home, Stored(stored.wanted, passed_over=tried.passed_over), reporter)
        return tried.proven.build if tried.proven else None
    if build := _in_use(home, stored):
        return build
    # An install for a compute node leaves builds unpacked, which nothing has tried yet.
    is_untried = stored == Stored(stored.wanted) and state.active_generation(home).node_file.exists()
    if not is_untried and (stored.wanted != AUTO or not shutil.which(SERVER)):
        _tell_why_absent(home, stored, reporter)
        return None
    climb = LlamaCppInstaller(*_here(home, reporter), stored.wanted)
    at_hand = (rung for rung in climb.ladder.rungs if _is_at_hand(rung, home, unpacked=is_untried))
    climb.ladder = replace(climb.ladder, rungs=tuple(at_hand))
    with taking_turns(home, reporter):
        tried = climb.best(Stored(), may_compile=False)
        proven = tried.proven
        if proven and (proven.build.devices or not climb.plan.gpus):  # else a better one may yet be compiled
            store.write(home, Stored(stored.wanted, proven))
    if not proven:
        _tell_why_absent(home, replace(stored, passed_over=tried.passed_over), reporter)
    return proven.build if proven else None


def _is_at_hand(rung: LlamaCandidate, home: Home, *, unpacked: bool) -> bool:
    """Whether it needs no download and no compiler. A prebuilt counts only with `unpacked`."""
    if rung.origin == "prebuilt":
        return unpacked and all(archives.folder_of(each, home).is_dir() for each in rung.downloads)
    return rung.origin != "source"


def _tell_why_absent(home: Home, stored: Stored, reporter: Reporter) -> None:
    if stored.wanted == NONE:
        reporter.warn("llama.cpp was left out by `--without llama-cpp`")
    if stored.proven:
        fault = store.damage(stored.proven, state.active_generation(home))
        reporter.warn(f"the installed llama.cpp cannot be used, since {fault}; `{store.REPAIR}` repairs it")
    for reason in stored.passed_over:
        reporter.warn(f"llama.cpp: passed over {reason}")


def require_llama(home: Home, reporter: Reporter) -> LlamaCpp:
    stored = store.read(home)
    if stored.wanted == NONE:
        message = "this needs llama.cpp, which `--without llama-cpp` left out"
        raise TrainreadyError(message, hint="trainready install --with llama-cpp")
    if climb := _climb_on_login_node(home, stored, reporter):
        tried = _unrecorded(climb, may_compile=True)
        if not tried.proven:
            raise _failure(climb, tried, deferred=False)
        return tried.proven.build
    if build := _in_use(home, stored):
        return build
    result = provide(*_here(home, reporter), stored.wanted, may_compile=True)
    if not result.proven:
        assert result.failure
        raise result.failure
    return result.proven.build


def _climb_on_login_node(home: Home, stored: Stored, reporter: Reporter) -> LlamaCppInstaller | None:
    """The CPU's ladder, on a machine without the GPU of the node that the environment was built for."""
    generation = state.active_generation(home)
    if stored.wanted == NONE or not generation.node_file.exists():
        return None
    record = generation.record()
    if record.candidate.backend == "cpu":
        return None
    manifests = load_manifests(home.manifests)
    machine = detect(take_snapshot(), manifests)
    if compute_node.planned_gpus(machine, record):
        return None
    plan = resolve(machine, Request(backend="cpu"), manifests)
    wanted = AUTO if stored.wanted in WORDS else stored.wanted  # a choice of back end is for the node
    return LlamaCppInstaller(InstallContext(home, machine, reporter), plan, manifests, wanted)


def _unrecorded(climb: LlamaCppInstaller, *, may_compile: bool) -> Stored:
    """Finds a build for this command alone. The compute nodes keep their record and their builds."""
    reporter = climb.context.reporter
    with taking_turns(climb.home, reporter):
        tried = climb.best(Stored(), may_compile=may_compile)
    if tried.proven:
        reporter.say("llama.cpp runs on the CPU here, since this machine lacks the compute node's GPU")
    return tried


def _in_use(home: Home, stored: Stored) -> LlamaCpp | None:
    generation = state.active_generation(home)
    if not stored.proven or store.damage(stored.proven, generation):
        return None
    build, masks = stored.proven.build, variables.masks_in(os.environ)
    if build.devices and masks and masks != generation.record().masks:  # GPUs chosen anew, for this run
        kind = build.devices[0].kind
        build = replace(build, env={k: v for k, v in build.env.items() if k not in variables.ALL_MASKS})
        build = replace(
            build, devices=tuple(each for each in smoke_test.listed_devices(build) if each.kind == kind)
        )
    return build


def _here(home: Home, reporter: Reporter) -> tuple[InstallContext, Plan, Manifests]:
    manifests = load_manifests(home.manifests)
    machine = detect(take_snapshot(), manifests)
    plan = resolve(machine, state.active_generation(home).record().request, manifests)
    return InstallContext(home, machine, reporter), plan, manifests
