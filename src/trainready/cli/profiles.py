"""The profiles' part in `plan` and `install`."""

from __future__ import annotations

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from trainready.cli import planning
from trainready.cli.render import output, plans
from trainready.cli.render.prompts import ask, require_consent
from trainready.core.errors import NoPlan, TrainreadyError
from trainready.core.findings import worst_first
from trainready.core.home import Home
from trainready.core.text import command_line, listed
from trainready.env.build.compute_node import Node
from trainready.env.store import named, notebooks, state
from trainready.env.store.evidence import Trial
from trainready.env.store.generation import InstallOutcome, generations
from trainready.hardware.manifests import Manifests
from trainready.resolve.plan import Candidate, Placement, Plan
from trainready.resolve.profile_placement import own_request, set_apart
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve, starting_at

if TYPE_CHECKING:
    from trainready.env.build.context import InstallContext
    from trainready.packages.lock.lockfile import Lock


def as_installed(plan: Plan, home: Home, manifests: Manifests) -> Plan:
    plan = set_apart(plan, named.settled(home, plan.request.extras))
    return starting_at(plan, plan.candidates[0], (), manifests)


def _own_plan(plan: Plan, name: str, manifests: Manifests, stored: Request | None = None) -> Plan:
    return resolve(plan.machine, own_request(plan.request, name, stored), manifests)


def checked(plan: Plan, home: Home, manifests: Manifests, *, live: bool) -> Plan:
    """Locks the profiles' own environments too."""
    from trainready.cli.render.progress import ConsoleReporter
    from trainready.env.build.preview import checked_plan

    placements, found = [], list(plan.findings)
    for placed in plan.profiles:
        if placed.place != "named" or home.name:
            placements.append(placed)
            continue
        own = _own_plan(plan, placed.name, manifests)
        own, lock = checked_plan(own, manifests, home, ConsoleReporter(), live=live)
        troubles = (each for each in own.findings if each.code == "source-unreachable")
        found += [replace(each, message=f"for {placed.name}: {each.message}") for each in troubles]
        placements.append(
            replace(placed, candidate=own.candidates[0], packages=lock.versions) if lock else placed
        )
    return replace(plan, profiles=tuple(placements), findings=worst_first(found))


def worth_keeping(plan: Plan) -> Plan:
    """What this machine cannot have is not remembered, or every update would fail on it."""
    hopeless = {each.name for each in plan.profiles if each.place == "unavailable"}
    extras = tuple(name for name in plan.request.extras if name not in hopeless)
    return replace(plan, request=replace(plan.request, extras=extras))


def agreed_changes(arguments: Namespace, home: Home, request: Request) -> list[str]:
    """Asks before anything is done. Returns the environments that go with their profiles."""
    gone = {*planning.stored_request(home).extras, *planning.profiles_in(arguments.without)} - {
        *request.extras
    }
    if dropped := named.disposable(home, sorted(gone)):
        question = f"Delete the environment of {listed(dropped)}?"
        require_consent(question, yes=arguments.yes, command=command_line(arguments.words))
        named.require_idle(home, (each for name in dropped for each in generations(home.under(name))))
    if arguments.jupyter and not notebooks.is_registered(home):
        question = f"Register a kernel with Jupyter, in {notebooks.kernels_folder()}?"
        require_consent(question, yes=arguments.yes, command=command_line(arguments.words))
    return dropped


def confirm(plan: Plan, lock: Lock, home: Home, more: Iterable[plans.Row] = (), *, yes: bool) -> None:
    plans.show_plan(plan, lock, sys.stderr, more)
    output.say(stream=sys.stderr)
    if not yes and ask(f"Install this in {home.place}?", default=True) is False:
        raise TrainreadyError(
            "no environment was installed", hint="`trainready install --help` has the choices"
        )


class ProfileResult(Struct, frozen=True):
    placed: Placement
    trial: Trial | None = None
    failure: TrainreadyError | None = None

    def document(self) -> dict[str, object]:
        cause = self.failure and self.failure.message
        return self.placed.document() | {"check": to_builtins(self.trial), "cause": cause}

    def rows(self, command: str) -> Iterator[plans.Row]:
        placed = self.placed
        if self.failure:
            yield placed.name, "failed its check" if self.trial else "not installed"
        elif placed.place == "container":
            engine = "podman" if shutil.which("podman") and not shutil.which("docker") else "docker"
            yield placed.name, placed.commands[engine]
        elif self.trial:
            yield placed.name, self.trial.detail
        else:
            yield placed.name, "installed, to be checked on the node"
        if placed.environment == placed.name and (self.trial or not self.failure):
            yield "", f"in its own environment: {command} run --name {placed.name} -- python"


def install(
    context: InstallContext,
    plan: Plan,
    outcome: InstallOutcome,
    manifests: Manifests,
    arguments: Namespace,
    dropped: Sequence[str],
    target: Node | None,
) -> list[ProfileResult]:
    """The plan's own environment is active by now, and stays so whatever becomes of these."""
    home, results = context.home, []
    for name in dropped:
        named.delete(home.under(name))
        notebooks.unregister(home.under(name))
        context.reporter.say(f"Deleted the environment of {name}")
    _tell_jupyter(context, plan.request, arguments)
    for placed in plan.profiles:
        if placed.place == "container":
            results.append(ProfileResult(placed))
        elif placed.place == "unavailable":
            kind = TrainreadyError if placed.name in plan.apart else NoPlan
            hint = "; ".join(placed.notes) or f"trainready install --without {placed.name}"
            results.append(
                ProfileResult(
                    placed, failure=kind(f"{placed.name} cannot be had here: {placed.reason}", hint=hint)
                )
            )
        elif placed.place == "shared" or home.name:
            results.append(_judged(placed, outcome, home))
        else:
            own = context.under(placed.name)
            results.append(_in_its_own(own, plan, placed, manifests, arguments, target))
    return results


def _tell_jupyter(context: InstallContext, request: Request, arguments: Namespace) -> None:
    home = context.home
    if not request.jupyter:
        notebooks.unregister(home)
    # Only this command's consent, or the one given for the main environment, allows a new entry.
    elif not notebooks.is_registered(home) and (
        arguments.jupyter or notebooks.is_registered(home.under(None))
    ):
        folder = notebooks.register(home, state.active_generation(home).venv)
        context.reporter.say(f"Registered a kernel with Jupyter, in {folder}")


def _judged(placed: Placement, outcome: InstallOutcome, home: Home) -> ProfileResult:
    if outcome.evidence is None:
        return ProfileResult(placed)
    trial = next(each for each in outcome.evidence.profiles if each.name == placed.name)
    if trial.passed:
        return ProfileResult(placed, trial)
    verify = output.Naming.applied("`trainready verify`", home.name)
    hint = f"{trial.hint or 'mend that'}, then run {verify}; or remove it with `--without {placed.name}`"
    details = f"Its output is in {home.log}. All else works."
    return ProfileResult(
        placed,
        trial,
        TrainreadyError(f"{placed.name} failed its check: {trial.cause}", details=details, hint=hint),
    )


def _in_its_own(
    context: InstallContext,
    plan: Plan,
    placed: Placement,
    manifests: Manifests,
    arguments: Namespace,
    target: Node | None,
) -> ProfileResult:
    from trainready.env.build.installer import Installer

    home, name, record = context.home, placed.name, named.record_of(context.home)

    def consent(candidate: Candidate, lock: Lock, _: dict[str, str]) -> None:
        news = "is updated in its own environment" if record else f"gets its own environment: {placed.reason}"
        context.reporter.say(f"\n{name} {news}")
        confirm(
            starting_at(own, candidate, installer.passed_over(), manifests), lock, home, yes=arguments.yes
        )

    try:
        if record and name not in record.request.extras:
            hint = f"`trainready install --name {name} --with {name}` puts it there, or give another name"
            raise TrainreadyError(f"you have an environment named `{name}` without it", hint=hint)
        own = _own_plan(plan, name, manifests, record.request if record else None)
        planning.require_plan(own)
        installer = Installer(context, own, consent, force=arguments.force, target=target)
        outcome = installer.install()
    except TrainreadyError as error:
        if not generations(home):
            named.left_in(home.place)  # removes its empty folders, and keeps the user's files
        details = f"{error.details}\nIt is not in the main environment either: {placed.reason}".strip()
        hint = f"{output.Naming.applied(error.hint, name) if generations(home) else error.hint}"
        hint += f"; `trainready install --without {name}` forgets it"
        return ProfileResult(
            placed,
            failure=TrainreadyError(f"{name} was not installed: {error.message}", details=details, hint=hint),
        )
    _tell_jupyter(context, own.request, arguments)
    return _judged(replace(placed, candidate=outcome.generation.record().candidate), outcome, home)


def report(results: Sequence[ProfileResult]) -> int:
    """The exit status: 3 where the only trouble is that this machine cannot have one."""
    failures = [each.failure for each in results if each.failure]
    for failure in failures:
        output.say(stream=sys.stderr)
        output.show_error(failure)
    return min((each.exit_status for each in failures), default=0)
