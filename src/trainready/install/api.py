"""Installs or updates an environment, then llama.cpp, then the profiles that need their own environment."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from trainready import __version__
from trainready.bundle.compatibility import plan_for_bundle
from trainready.bundle.import_wheels import import_wheels, offline_context
from trainready.bundle.reading import Bundle, opened
from trainready.core import documents
from trainready.core.consent import Confirm, Question
from trainready.core.errors import BadInput
from trainready.core.home import SCRIPTS, Home, python_in
from trainready.core.reporter import Reporter
from trainready.env.api.choices import merge, require_plan, stored_request
from trainready.env.api.machines import THIS_MACHINE, node_machine, target_node
from trainready.env.build import compute_node
from trainready.env.build.compute_node import Node
from trainready.env.build.context import InstallContext
from trainready.env.build.installer import Installer
from trainready.env.store import external_venv, links, named, state
from trainready.env.store.generation import InstallOutcome
from trainready.env.verify.verification import Verifier, verify_generation
from trainready.hardware.manifests import Manifests, load_manifests
from trainready.install import profiles
from trainready.install.llamacpp import LlamaOutcome, fetch_for_node, install_llama
from trainready.install.llamacpp_choice import llama_candidates, wanted_llama
from trainready.install.profiles import ProfileInstaller, ProfileOutcome
from trainready.install.request import InstallRequest, Preview
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate, Plan
from trainready.resolve.profile_placement import set_apart
from trainready.resolve.resolver import resolve, starting_at


class InstallResult(Struct, frozen=True):
    home: Home
    plan: Plan
    node: Node | None
    environment: InstallOutcome
    llama: LlamaOutcome | None  # None for a named environment
    profiles: list[ProfileOutcome]

    @property
    def python(self) -> Path:
        """The interpreter's path for editors: through the link that survives updates, if there is one."""
        generation = self.environment.generation
        link = Path(generation.record().request.venv or self.home.current)
        is_linked = links.leads_to(link / SCRIPTS, generation.venv / SCRIPTS)
        return python_in(link if is_linked else generation.venv)

    @property
    def exit_status(self) -> int:
        """1 if a part failed, and 3 if the only problem is a profile that this machine cannot have."""
        statuses = [profile.failure.exit_status for profile in self.profiles if profile.failure]
        if statuses:
            return min(statuses)
        if self.llama and self.llama.fails_install:
            return 1
        evidence = self.environment.evidence
        return 1 if evidence and evidence.failed_checks else 0

    def document(self) -> dict[str, object]:
        candidate = self.environment.generation.record().candidate
        return {
            "environment": self.environment.generation.number,
            "name": self.home.name,
            "changed": self.environment.changed,
            "python": str(self.python),
            "backend": candidate.backend,
            "torch_version": candidate.version,
            "evidence": to_builtins(self.environment.evidence),
            "built_for": self.node.name if self.node else None,
            "llama_cpp": self.llama.document() if self.llama else None,
            "profiles": [profile.document() for profile in self.profiles],
        }


def install(
    home: Home,
    request: InstallRequest,
    reporter: Reporter,
    confirm: Confirm,
    *,
    preview: Preview = lambda *_: None,
    verifier: Verifier = verify_generation,
) -> InstallResult:
    """Builds, verifies and activates an environment. If that fails, the active one stays active."""
    manifests, choices = load_manifests(home.manifests), request.choices
    plan, node = _plan(home, request, manifests, reporter)
    with ExitStack() as stack:
        bundle = None
        if request.bundle is not None:
            bundle = stack.enter_context(opened(request.bundle.expanduser(), home))
            plan = plan_for_bundle(plan, bundle, manifests)
        if plan.request.venv:
            external_venv.require_free(Path(plan.request.venv))
        wanted = wanted_llama(choices, home)
        if home.name and choices.llama_cpp is not None:
            raise BadInput("llama.cpp is shared by all environments", hint="leave out `--name`")
        to_delete = profiles.confirm_side_effects(home, choices, plan.request, confirm)

        def consent(candidate: Candidate, lock: Lock, excluded: dict[str, str]) -> None:
            _warn_if_losing_training_stack(home, candidate, reporter)
            shown = starting_at(set_apart(plan, excluded), candidate, installer.passed_over(), manifests)
            preview(shown, lock, None if home.name else llama_candidates(shown, wanted, manifests))
            confirm(Question(f"Install this in {home.place}?", destructive=False))

        stack.enter_context(state.exclusive(home))
        reporter.log(f"--- {documents.now()} trainready {__version__} install")
        context, bundle_lock = _context(home, plan, bundle, reporter, verifier)
        available = profiles.without_unavailable(plan)
        installer = Installer(
            context, available, consent, force=request.force, given=bundle_lock, target=node
        )
        outcome = installer.install()
        candidate = outcome.generation.record().candidate
        built = starting_at(set_apart(plan, installer.excluded_profiles), candidate, (), manifests)

        if home.name:
            llama = None
        elif node:
            llama = fetch_for_node(context, llama_candidates(built, wanted, manifests), outcome)
        else:
            explicit = choices.llama_cpp is not None
            llama = install_llama(context, plan, manifests, wanted, explicit=explicit, force=request.force)

        profiles.delete_environments(context, to_delete)
        profiles.update_jupyter_kernel(context, built.request, choices)
        profile_installer = ProfileInstaller(context, built, manifests, request, node, confirm, preview)
        profile_outcomes = [profile_installer.install(placement, outcome) for placement in built.profiles]
    return InstallResult(home, plan, node, outcome, llama, profile_outcomes)


def _plan(
    home: Home, request: InstallRequest, manifests: Manifests, reporter: Reporter
) -> tuple[Plan, Node | None]:
    """Returns the plan, and the compute node that it is for, if any."""
    machine, stored = THIS_MACHINE.load(manifests), stored_request(home)
    node = target_node(request.node, request.choices.backend, home, machine)
    if node:
        machine = node_machine(node, machine, manifests)
    latest = compute_node.latest(home)
    previous_node = compute_node.built_for(latest) if latest else None
    if node != previous_node and not request.node.is_local:
        stored = replace(stored, backend=None, gpus=(), torch=None)  # these were for another machine
    plan = resolve(machine, merge(stored, request.choices, manifests), manifests)
    require_plan(plan)
    if node and request.node.is_local:
        reporter.say(f"Building for {node.title}, as before; `--for auto` builds for this machine.")
    return plan, node


def _context(
    home: Home, plan: Plan, bundle: Bundle | None, reporter: Reporter, verifier: Verifier
) -> tuple[InstallContext, Lock | None]:
    """Returns the install context. For a bundle, it also imports the wheels and returns their lock."""
    if bundle is None:
        return InstallContext(home, plan.machine, reporter, verifier=verifier), None
    context = offline_context(home, plan.machine, reporter, bundle)
    context.verifier = verifier
    return context, import_wheels(context, bundle)


def _warn_if_losing_training_stack(home: Home, candidate: Candidate, reporter: Reporter) -> None:
    old = named.record_of(home)
    if candidate.bare and old and not old.candidate.bare:
        reporter.warn(
            f"`{home.name}` will contain only its profiles' packages, and no longer our training stack"
        )
