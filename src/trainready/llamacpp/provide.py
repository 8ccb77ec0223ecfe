"""Provides llama.cpp to `install`, to `doctor`, and to the commands that run it."""

from __future__ import annotations

import os
import shutil

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.errors import Command, Hint, TrainreadyError, hint_text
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
from trainready.llamacpp.store import Stored, VerifiedBuild, llama_lock
from trainready.resolve.llamacpp import AUTO, KEYWORDS, NONE, SOURCE, why_empty
from trainready.resolve.plan import Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

OWN_BUILD = (Command("install", "--llama-cpp", "PATH"), " adopts a build of your own")


class LlamaCppResult(Struct, frozen=True):
    """The outcome of `provide`."""

    verified: VerifiedBuild | None = None
    failure: TrainreadyError | None = None  # why the wanted build is not in use
    deferred: bool = False  # the first command that needs it compiles it


def provide(
    context: InstallContext,
    plan: Plan,
    manifests: Manifests,
    wanted: str,
    *,
    may_compile: bool,
    reverify: bool = False,
) -> LlamaCppResult:
    """Gets and verifies the best build for `wanted`, the value of `--llama-cpp`, and stores the result.

    A stored build is left alone while nothing better could work, unless `reverify` is set.
    """
    home, reporter = context.home, context.reporter
    with llama_lock(home, reporter):
        old = store.read(home)
        if wanted == NONE:
            store.write(home, Stored(NONE))
            return LlamaCppResult()
        installer = LlamaCppInstaller(context, plan, manifests, wanted)
        is_up_to_date = not reverify and old.settled == installer.identity
        if old.verified and is_up_to_date and not store.damage(old.verified, installer.generation):
            return LlamaCppResult(old.verified)
        # `auto` starts from the build of an earlier explicit choice, so that a worse one never replaces it.
        new = installer.best(replace(old, wanted=AUTO) if wanted == AUTO else old, may_compile=may_compile)
        if not new.verified:
            if wanted in (AUTO, old.wanted) or (installer.deferred and not old.verified):
                store.write(home, new)
                old = new
            deferred = installer.deferred is not None and not old.verified
            return LlamaCppResult(old.verified, _failure(installer, new, deferred=deferred), deferred)
        store.write(home, new)
        installer.delete_unused(new.verified)
    _warn_of_fallback(reporter, plan, new)
    return LlamaCppResult(new.verified)


def _warn_of_fallback(reporter: Reporter, plan: Plan, stored: Stored) -> None:
    """Warns about each better build that failed, and about a CPU build on a machine with a GPU."""
    for reason in stored.passed_over:
        reporter.warn(f"llama.cpp: skipped {reason}")
    if plan.gpus and stored.verified and not stored.verified.build.devices and stored.wanted != "cpu":
        gpu = plan.gpus[0].name
        reporter.warn(
            f"llama.cpp runs on the CPU, many times slower than on the {gpu}; {hint_text(OWN_BUILD)}"
        )


def _failure(installer: LlamaCppInstaller, stored: Stored, *, deferred: bool) -> TrainreadyError:
    """Returns the error that explains why no candidate is in use."""
    ranking = installer.ranking
    auto = Command("install", "--llama-cpp", AUTO)
    ruled_out = [f"the prebuilt {name}: {reason}" for name, reason in ranking.rejected.items()]
    if not ranking.candidates:
        return TrainreadyError(
            why_empty(ranking, installer.plan.gpus), details="\n".join(ruled_out), hint=auto
        )
    last = installer.faults[-1][1] if installer.faults else None
    if isinstance(last, smoke_test.NoSmokeGguf):
        return last
    details = "\n".join([*ruled_out, *stored.passed_over])
    hint: Hint
    if installer.deferred:
        when = "the first command that needs it compiles it, or now " if deferred else "to compile one, run "
        hint = (when, Command("install", "--llama-cpp", SOURCE))
        return TrainreadyError("no prebuilt llama.cpp works here", details=details, hint=hint)
    if last and ranking.candidates[0].origin == "given":
        message = f"the llama.cpp in {stored.wanted} will not do: {last.message}"
        return TrainreadyError(message, details=last.details, hint=("name another build, or run ", auto))
    hint = OWN_BUILD
    if last and last.advice != archives.ELSEWHERE:  # that hint suggests a build of one's own already
        hint = (last.advice, "; or ", OWN_BUILD)
    return TrainreadyError(
        "no working build of llama.cpp is available for this machine", details=details, hint=hint
    )


def repair(context: InstallContext, plan: Plan, manifests: Manifests) -> None:
    """Verifies the stored build again, and replaces it if it fails. A failure is only a warning."""
    wanted = store.read(context.home).wanted
    failure = provide(context, plan, manifests, wanted, may_compile=False, reverify=True).failure
    if failure:
        context.reporter.warn("\n  ".join([failure.message, *failure.details.splitlines(), failure.hint]))


def local_llama(home: Home, reporter: Reporter) -> LlamaCpp | None:
    """Returns the build in use, or one on PATH that passes verification. Nothing is downloaded or compiled.

    If there is none, warns why each build cannot be used.
    """
    stored = store.read(home)
    if installer := _login_node_installer(home, stored, reporter):
        installer.keep_only_local(prebuilts=True)
        tried = _best_without_storing(installer, may_compile=False)
        _warn_why_absent(home, Stored(stored.wanted, passed_over=tried.passed_over), reporter)
        return tried.verified.build if tried.verified else None
    if build := _in_use(home, stored):
        return build
    # An install for a compute node leaves builds unpacked, but not verified.
    is_untried = stored == Stored(stored.wanted) and state.active_generation(home).node_file.exists()
    if not is_untried and (stored.wanted != AUTO or not shutil.which(SERVER)):
        _warn_why_absent(home, stored, reporter)
        return None
    installer = LlamaCppInstaller(*_plan_this_machine(home, reporter), stored.wanted)
    installer.keep_only_local(prebuilts=is_untried)
    with llama_lock(home, reporter):
        tried = installer.best(Stored(), may_compile=False)
        verified = tried.verified
        # A CPU build on a GPU machine is not stored, since a better one may still be compiled.
        if verified and (verified.build.devices or not installer.plan.gpus):
            store.write(home, Stored(stored.wanted, verified))
    if not verified:
        _warn_why_absent(home, replace(stored, passed_over=tried.passed_over), reporter)
        return None
    return verified.build


def _warn_why_absent(home: Home, stored: Stored, reporter: Reporter) -> None:
    if stored.wanted == NONE:
        reporter.warn("llama.cpp was left out by `--without llama-cpp`")
    if stored.verified:
        fault = store.damage(stored.verified, state.active_generation(home))
        reporter.warn(f"the installed llama.cpp cannot be used, since {fault}; `{store.REPAIR}` repairs it")
    for reason in stored.passed_over:
        reporter.warn(f"llama.cpp: skipped {reason}")


def require_llama(home: Home, reporter: Reporter) -> LlamaCpp:
    """Returns the build in use. If there is none, downloads or compiles one."""
    stored = store.read(home)
    if stored.wanted == NONE:
        message = "this needs llama.cpp, which `--without llama-cpp` left out"
        raise TrainreadyError(message, hint=Command("install", "--with", "llama-cpp"))
    if installer := _login_node_installer(home, stored, reporter):
        tried = _best_without_storing(installer, may_compile=True)
        if not tried.verified:
            raise _failure(installer, tried, deferred=False)
        return tried.verified.build
    if build := _in_use(home, stored):
        return build
    result = provide(*_plan_this_machine(home, reporter), stored.wanted, may_compile=True)
    if not result.verified:
        assert result.failure
        raise result.failure
    return result.verified.build


def _login_node_installer(home: Home, stored: Stored, reporter: Reporter) -> LlamaCppInstaller | None:
    """Returns an installer of CPU builds, if the environment is for a GPU that this machine lacks."""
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
    # A choice of backend is meant for the compute node.
    wanted = AUTO if stored.wanted in KEYWORDS else stored.wanted
    return LlamaCppInstaller(InstallContext(home, machine, reporter), plan, manifests, wanted)


def _best_without_storing(installer: LlamaCppInstaller, *, may_compile: bool) -> Stored:
    """Finds a build for this command alone. The compute nodes keep their stored build."""
    reporter = installer.context.reporter
    with llama_lock(installer.home, reporter):
        tried = installer.best(Stored(), may_compile=may_compile)
    if tried.verified:
        reporter.say("llama.cpp runs on the CPU here, since this machine lacks the compute node's GPU")
    return tried


def _in_use(home: Home, stored: Stored) -> LlamaCpp | None:
    """Returns the stored build if it is undamaged, with the GPUs that the user has made visible now."""
    generation = state.active_generation(home)
    if not stored.verified or store.damage(stored.verified, generation):
        return None
    build, masks = stored.verified.build, variables.masks_in(os.environ)
    if build.devices and masks and masks != generation.record().masks:  # the user chose other GPUs
        kind = build.devices[0].kind
        unmasked = {name: value for name, value in build.env.items() if name not in variables.ALL_MASKS}
        build = replace(build, env=unmasked)
        visible = tuple(device for device in smoke_test.listed_devices(build) if device.kind == kind)
        build = replace(build, devices=visible)
    return build


def _plan_this_machine(home: Home, reporter: Reporter) -> tuple[InstallContext, Plan, Manifests]:
    manifests = load_manifests(home.manifests)
    machine = detect(take_snapshot(), manifests)
    plan = resolve(machine, state.active_generation(home).record().request, manifests)
    return InstallContext(home, machine, reporter), plan, manifests
