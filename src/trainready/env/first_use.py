"""Verifies and activates a generation on the compute node that it was built for, without any download."""

from __future__ import annotations

from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import Command, Hint, InternalError, NoPlan, TrainreadyError
from trainready.core.findings import errors_in
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.storage import locked
from trainready.core.text import counted, listed
from trainready.env import variables
from trainready.env.build import compute_node
from trainready.env.store import state
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Generation, Record
from trainready.env.verify.smoke import VerifyOptions
from trainready.env.verify.verification import verify_generation
from trainready.hardware.detect import detect
from trainready.hardware.machine import Machine
from trainready.hardware.manifests import Manifests, load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

BUILD_ANOTHER = (
    "run `trainready snapshot > node.json` here, then ",
    Command("install", "--machine", "node.json"),
    " where there is a network",
)


class Unsuited(NoPlan):
    """The generation was built for another kind of machine than this one."""


def adapt_record(record: Record, machine: Machine, manifests: Manifests) -> Record:
    """Returns the record with the variables that this machine needs, such as one that hides an iGPU.

    Raises Unsuited if the generation cannot run here.
    """
    built, numbers = record.candidate, compute_node.planned_gpus(machine, record)
    if built.backend != "cpu" and not numbers:
        present = counted(gpu.title for gpu in machine.gpus) if machine.gpus else "no GPU"
        hint = ("run this command on such a node, as in a job; or, to use this machine, ", BUILD_ANOTHER)
        wanted = listed(record.archs or [built.backend])
        raise Unsuited(f"its GPU is {wanted}, and this machine has {present}", hint=hint)
    offered = [number for number in numbers if machine.gpus[number].offered]
    gpus = record.request.gpus or tuple(map(str, offered or numbers))
    plan = resolve(machine, Request(built.backend, gpus, kernels=record.request.kernels), manifests)
    here = next(
        (each for each in plan.candidates if (each.build, each.torch) == (built.build, built.torch)), None
    )
    if here is None:
        reasons = (each.reason for each in plan.rejected if each.torch_version == built.version)
        raise Unsuited(f"{built.title} cannot run here: {next(reasons, plan.reason)}", hint=BUILD_ANOTHER)
    for fault in errors_in(plan.findings):
        raise Unsuited(fault.message, hint=fault.remedy)
    profile_variables = {name: value for profile in built.profiles for name, value in profile.env.items()}
    candidate = replace(built, **{name: getattr(here, name) for name in compute_node.SET_ON_NODE})
    candidate = replace(
        candidate, env=candidate.env | profile_variables, disabled=built.disabled | here.disabled
    )
    return replace(record, candidate=candidate, masks=variables.masks_in(machine.env))


def require_suitable(home: Home, generation: Generation) -> Record:
    """Returns the generation's record, adapted to this machine, or raises Unsuited."""
    manifests, target = load_manifests(home.manifests), compute_node.built_for(generation)
    try:
        return adapt_record(generation.record(), detect(take_snapshot(), manifests), manifests)
    except Unsuited as error:
        problem = f"was built for {target.title}" if target else "does not suit this machine"
        raise Unsuited(
            f"environment {generation.number} {problem}: {error.message}", hint=error.advice
        ) from None


def verify_pending(home: Home, reporter: Reporter, options: VerifyOptions | None = None) -> Evidence | None:
    """Verifies the pending generation, and activates it if it passes.

    Of several jobs that start together, one does the work and the others get None. Without `options`, a
    stored failure of the build is returned without another run.
    """
    while generation := compute_node.pending(home):
        record = require_suitable(home, generation)
        with locked(home.lock, reporter.say, "installing or verifying the environment"):
            if compute_node.pending(home) != generation:
                continue
            earlier = generation.evidence()
            if earlier and earlier.blame == "build" and options is None:
                return earlier
            reporter.say(f"Verifying environment {generation.number}, since this is its first use")
            generation.require_python()
            documents.write(generation.record_file, record)
            variables.write_startup_file(generation.venv, record.candidate)
            evidence = verify_generation(generation, reporter, options)
            if generation.is_verified():
                state.activate(home, generation)
                reporter.say(f"Environment {generation.number} is now active")
            return evidence
    return None


def failure(evidence: Evidence, home: Home) -> TrainreadyError:
    """Returns the error for a pending generation that failed verification."""
    message = f"the new environment failed its verification on this node: {evidence.cause}"
    details = f"The runtime's output is in {home.log}."
    if evidence.blame == "internal":
        return InternalError(message, details=details)
    hint: Hint
    if evidence.blame == "build":
        hint = ("run ", Command("install"), " where there is a network, which takes the next build")
    else:
        hint = f"{evidence.hint or 'fix that'}; then run this command again"
    return TrainreadyError(message, details=details, hint=hint)
