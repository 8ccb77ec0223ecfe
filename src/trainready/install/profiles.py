"""Installs the profiles that need their own environment, and reports on every requested profile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from trainready.core.consent import Confirm, Question
from trainready.core.errors import Command, Hint, NoPlan, TrainreadyError, hint_for_environment
from trainready.core.home import Home
from trainready.core.text import listed
from trainready.env.api.choices import Choices, require_plan, stored_request
from trainready.env.build.compute_node import Node
from trainready.env.build.context import InstallContext
from trainready.env.build.installer import Installer
from trainready.env.store import named, notebooks, state
from trainready.env.store.evidence import ProfileCheck
from trainready.env.store.generation import InstallOutcome, generations
from trainready.hardware.manifests import Manifests
from trainready.install.plan import profile_plan
from trainready.install.request import InstallRequest, Preview
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate, Placement, Plan
from trainready.resolve.request import Request
from trainready.resolve.resolver import starting_at


class ProfileOutcome(Struct, frozen=True):
    placement: Placement
    check: ProfileCheck | None = None
    failure: TrainreadyError | None = None

    def document(self) -> dict[str, object]:
        cause = self.failure.message if self.failure else None
        return self.placement.document() | {"check": to_builtins(self.check), "cause": cause}


def without_unavailable(plan: Plan) -> Plan:
    """Drops the profiles that this machine cannot have from the request, so that updates do not fail."""
    unavailable = {profile.name for profile in plan.profiles if profile.place == "unavailable"}
    extras = tuple(name for name in plan.request.extras if name not in unavailable)
    return replace(plan, request=replace(plan.request, extras=extras))


def confirm_side_effects(home: Home, choices: Choices, request: Request, confirm: Confirm) -> list[str]:
    """Asks about deletions and Jupyter before anything changes. Returns the environments to delete."""
    removed = {*stored_request(home).extras, *choices.without_profiles} - set(request.extras)
    to_delete = named.disposable(home, sorted(removed))
    if to_delete:
        confirm(Question(f"Delete the environment of {listed(to_delete)}?"))
        named.require_idle(home, (each for name in to_delete for each in generations(home.under(name))))
    if choices.jupyter and not notebooks.is_registered(home):
        confirm(Question(f"Register a kernel with Jupyter, in {notebooks.kernels_folder()}?"))
    return to_delete


def delete_environments(context: InstallContext, names: Sequence[str]) -> None:
    for name in names:
        named.delete(context.home.under(name))
        notebooks.unregister(context.home.under(name))
        context.reporter.say(f"Deleted the environment of {name}")


def update_jupyter_kernel(context: InstallContext, request: Request, choices: Choices) -> None:
    home = context.home
    if not request.jupyter:
        notebooks.unregister(home)
        return
    # The user agreed either in this command, or earlier for the main environment.
    has_consent = choices.jupyter or notebooks.is_registered(home.under(None))
    if has_consent and not notebooks.is_registered(home):
        folder = notebooks.register(home, state.active_generation(home).venv)
        context.reporter.say(f"Registered a kernel with Jupyter, in {folder}")


@dataclass(frozen=True)
class ProfileInstaller:
    """Handles the profiles once the plan's own environment is built. Their failures do not undo that."""

    context: InstallContext
    plan: Plan
    manifests: Manifests
    request: InstallRequest
    node: Node | None
    confirm: Confirm
    preview: Preview

    def install(self, placement: Placement, main: InstallOutcome) -> ProfileOutcome:
        if placement.place == "container":
            return ProfileOutcome(placement)
        if placement.place == "unavailable":
            return ProfileOutcome(placement, failure=self._unavailable(placement))
        if placement.place == "shared" or self.context.home.name:
            return _check_result(placement, main, self.context.home)
        return self._install_separately(placement)

    def _unavailable(self, placement: Placement) -> TrainreadyError:
        kind = TrainreadyError if placement.name in self.plan.apart else NoPlan
        hint = "; ".join(placement.notes) or Command("install", "--without", placement.name)
        return kind(f"{placement.name} is not available here: {placement.reason}", hint=hint)

    def _install_separately(self, placement: Placement) -> ProfileOutcome:
        context = self.context.under(placement.name)
        try:
            plan, outcome = self._build_environment(context, placement)
        except TrainreadyError as error:
            if not generations(context.home):
                named.left_in(context.home.place)  # removes its empty folders, and keeps the user's files
            return ProfileOutcome(placement, failure=_not_installed(placement, error, context.home))
        update_jupyter_kernel(context, plan.request, self.request.choices)
        built = replace(placement, candidate=outcome.generation.record().candidate)
        return _check_result(built, outcome, context.home)

    def _build_environment(
        self, context: InstallContext, placement: Placement
    ) -> tuple[Plan, InstallOutcome]:
        name, record = placement.name, named.record_of(context.home)
        if record and name not in record.request.extras:
            hint = (
                Command("install", "--name", name, "--with", name),
                " puts it there, or give another name",
            )
            raise TrainreadyError(f"you have an environment named `{name}` without it", hint=hint)
        plan = profile_plan(self.plan, name, self.manifests, record.request if record else None)
        require_plan(plan)

        def consent(candidate: Candidate, lock: Lock, _: dict[str, str]) -> None:
            if record:
                context.reporter.say(f"\n{name} is updated in its own environment")
            else:
                context.reporter.say(f"\n{name} gets its own environment: {placement.reason}")
            self.preview(starting_at(plan, candidate, installer.passed_over(), self.manifests), lock, None)
            self.confirm(Question(f"Install this in {context.home.place}?", destructive=False))

        installer = Installer(context, plan, consent, force=self.request.force, target=self.node)
        return plan, installer.install()


def _not_installed(placement: Placement, cause: TrainreadyError, home: Home) -> TrainreadyError:
    advice = hint_for_environment(cause.advice, home.name) if generations(home) else cause.advice
    hint = (advice, "; ", Command("install", "--without", placement.name), " stops asking for it")
    message = f"{placement.name} was not installed: {cause.message}"
    error = TrainreadyError(message, details=cause.details, hint=hint)
    error.add_details(f"It is not in the main environment either: {placement.reason}")
    return error


def _check_result(placement: Placement, outcome: InstallOutcome, home: Home) -> ProfileOutcome:
    """Looks up the profile's check in the evidence of the environment that contains it."""
    if outcome.evidence is None:  # it is checked on the compute node
        return ProfileOutcome(placement)
    check = next(each for each in outcome.evidence.profiles if each.name == placement.name)
    if check.passed:
        return ProfileOutcome(placement, check)
    hint: Hint = (
        f"{check.hint or 'fix that'}, then run ",
        Command("verify").for_environment(home.name),
        f"; or remove it with `--without {placement.name}`",
    )
    message = f"{placement.name} failed its check: {check.cause}"
    details = f"Its output is in {home.log}. Everything else works."
    return ProfileOutcome(placement, check, TrainreadyError(message, details=details, hint=hint))
