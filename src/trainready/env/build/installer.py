"""Tries the plan's candidates in order: locks, builds and verifies each, and activates the first to pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from trainready.core.errors import BuildFault, Command, InternalError, TrainreadyError
from trainready.core.text import download_size, listed
from trainready.env.build import compute_node, source_build
from trainready.env.build.assemble import assemble
from trainready.env.build.compute_node import Node
from trainready.env.build.context import InstallContext
from trainready.env.build.failed_candidates import FailedCandidates
from trainready.env.build.profile_locking import lock_with_profiles
from trainready.env.build.regressions import Regression, RegressionGuard
from trainready.env.build.source_build import NotCompiled
from trainready.env.build.specification import Specification
from trainready.env.build.user_packages import Additions, additions_of
from trainready.env.store import gc, named, state
from trainready.env.store.generation import Generation, InstallOutcome, numbered
from trainready.env.store.mounts import require_exec
from trainready.env.verify.verification import FailedSmokeTest, require_verified
from trainready.packages.lock.locker import NotOffered
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.pythons import Python
from trainready.resolve.plan import Candidate, Plan, Rejection
from trainready.resolve.profile_placement import without

Exclusions = dict[str, str]
"""The profiles that are left out of this environment, each with the reason."""

Consent = Callable[[Candidate, Lock, Exclusions], None]
"""Is called before a candidate is downloaded, and raises to stop the install."""


class LockedCandidate(Struct, frozen=True):
    candidate: Candidate
    lock: Lock
    python: Python
    excluded: Exclusions  # the profiles that did not resolve together with the rest


class Installer:
    """One install of a plan. It remembers the candidates that failed and the profiles that it left out."""

    def __init__(
        self,
        context: InstallContext,
        plan: Plan,
        consent: Consent,
        *,
        force: bool,
        additions: Additions | None = None,
        given: Lock | None = None,
        target: Node | None = None,
    ) -> None:
        """Prepares an install of the plan.

        `additions` replace the packages that the user added to the active generation. `given` is the lock
        of the plan's only candidate. `target` is a compute node, which later verifies the result itself.
        """
        self.context, self.plan, self.consent, self.force = context, plan, consent, force
        self.home, self.reporter = context.home, context.reporter
        self.wanted = Specification(plan, given, target)
        number = state.recovered_state(self.home).active
        self.active = None if number is None else numbered(self.home, number)
        latest = compute_node.latest(self.home)
        self.additions = additions or (additions_of(latest) if latest else None)
        self.guard = RegressionGuard(plan, self.active)
        self.failures = FailedCandidates()
        self.failed_builds = [] if force else self.wanted.known_failures(latest, self.active)
        self.excluded_profiles = named.separate_profiles(self.home, plan.request.extras)

    def install(self) -> InstallOutcome:
        require_exec(Path(self.plan.request.venv or self.home.root))
        try:
            outcome = self._first_that_works()
        except TrainreadyError as error:
            if self.active:
                error.add_details(f"Environment {self.active.number} is still the active one.")
            raise
        named.remember(outcome.generation, self.plan.request)
        if outcome.evidence:
            state.activate(self.home, outcome.generation)
        gc.tidy(self.home)
        return outcome

    def passed_over(self) -> list[Rejection]:
        """Returns the candidates that have failed so far."""
        return self.failures.rejections()

    def _first_that_works(self) -> InstallOutcome:
        for planned in self.plan.candidates:
            candidate = without(planned, self.excluded_profiles)
            if outcome := self._reuse_active(candidate):
                return outcome
            if candidate.version in self.failed_builds:
                continue
            try:
                return self._install_candidate(candidate)
            except BuildFault as fault:
                self._note_failure(candidate, fault)
            if self.failures.should_give_up():
                break
        network_failure = next(iter(self.context.listings.failures.values()), None)
        raise self.failures.error(self.plan.candidates[0].backend, network_failure)

    def _note_failure(self, candidate: Candidate, fault: BuildFault) -> None:
        self.failures.add(candidate, fault)
        if isinstance(fault, FailedSmokeTest):
            self.failed_builds.append(candidate.version)
            if self.home.name and not self.plan.request.for_profile:  # the runtime's hints lack the name
                fault.add_details(f"Commands for this environment take `--name {self.home.name}`.")
        self.reporter.log(f"{candidate.title}: {fault.message}\n{fault.details}")
        if not isinstance(fault, NotOffered):
            environment = f" for `{self.home.name}`" if self.home.name else ""
            self.reporter.warn(f"{candidate.title} cannot be used{environment}: {fault.message}")

    def _can_reuse(self, generation: Generation, candidate: Candidate) -> bool:
        return not self.force and self.wanted.is_met_by(generation, candidate)

    def _reuse_active(self, candidate: Candidate) -> InstallOutcome | None:
        """Returns the active generation if it already is this candidate, and is verified."""
        if not self.active or not self._can_reuse(self.active, candidate):
            return None
        evidence = self.active.evidence()
        if not evidence or not evidence.passed:
            return None
        had_failures = not evidence.fully_passed or self.active.lacks_smoke_gguf()
        if had_failures and not self.wanted.node:  # their cause may have been fixed since
            evidence = self.context.verifier(self.active, self.reporter)
        return InstallOutcome(self.active, evidence, changed=False) if evidence.passed else None

    def _install_candidate(self, candidate: Candidate) -> InstallOutcome:
        """Installs one torch build. If that fails, it is retried with fewer profiles."""
        self.guard.require_profiles(candidate, self.excluded_profiles)
        excluded: Exclusions = {}
        while True:
            prepared: Generation | LockedCandidate | None = None
            try:
                prepared = self._find_waiting(without(candidate, excluded))
                if prepared:
                    outcome = self._verify(prepared, is_new=False)
                else:
                    prepared = self._lock(without(candidate, excluded))
                    excluded |= prepared.excluded
                    outcome = self._reuse_active(prepared.candidate) or self._build(prepared, excluded)
            except (BuildFault, NotCompiled, InternalError) as fault:
                excluded |= self._exclude_after(fault, without(candidate, excluded), prepared is not None)
            else:
                self.excluded_profiles |= excluded
                return outcome

    def _exclude_after(self, fault: TrainreadyError, candidate: Candidate, was_locked: bool) -> Exclusions:
        """Returns the profiles to retry without, or raises the fault if leaving some out cannot help."""
        suspects = []
        if not self.wanted.lock and not candidate.bare:
            profiles = [profile.name for profile in candidate.profiles]
            suspects = self.guard.profiles_to_exclude(fault, candidate, profiles, was_locked=was_locked)
        if suspects:
            self.reporter.warn(f"trying again without {listed(suspects)}: {fault.message}")
            advice = f"; {fault.hint}" if isinstance(fault, NotCompiled) else ""
            return dict.fromkeys(suspects, f"together with the other packages, {fault.message}{advice}")
        if isinstance(fault, Regression) and not self.guard.is_upgrade(candidate):
            # Not a BuildFault: the remaining candidates would downgrade torch.
            raise TrainreadyError(fault.message, hint=fault.advice) from None
        raise fault

    def _find_waiting(self, candidate: Candidate) -> Generation | None:
        """Returns the generation that an earlier install built for this candidate and left unverified."""
        waiting = state.waiting_generation(self.home)
        if not waiting or not self._can_reuse(waiting, candidate):
            return None
        self.reporter.say(f"Environment {waiting.number} already has {candidate.title}")
        return waiting

    def _lock(self, candidate: Candidate) -> LockedCandidate:
        self.guard.require_packages(candidate, self.additions)
        pythons: dict[str, Python] = {}

        def choose_python(minors: Sequence[str]) -> str:
            python = self.context.pythons.choose(minors, candidate)
            return pythons.setdefault(python.minor, python).minor

        excluded: Exclusions = {}
        if lock := self.wanted.lock:
            choose_python([lock.python])
        else:
            candidate, lock, excluded = lock_with_profiles(
                candidate,
                lambda each: self.context.locker.lock(each, choose_python),
                self.guard.working_profiles,
            )
            self.guard.require_profiles(candidate, self.excluded_profiles)
        source_build.require_tools(candidate)
        return LockedCandidate(candidate, lock, pythons[lock.python], excluded)

    def _build(self, locked: LockedCandidate, excluded: Exclusions) -> InstallOutcome:
        candidate, lock = locked.candidate, self.context.sized(locked.lock)
        if not self.failures.downloaded:  # say it once
            for line in self.failures.unavailable_lines():
                self.reporter.warn(f"skipped {line}")
        self._report_untested_versions(candidate, lock)
        self.consent(candidate, lock, self.excluded_profiles | excluded)
        self.failures.downloaded.add(candidate.version)
        self._report_download(lock)
        record = self.wanted.record(candidate, lock.python, self.failed_builds)
        generation = assemble(self.context, lock, locked.python, record, self.additions)
        if self.wanted.node:
            compute_node.mark(generation, self.wanted.node)
        return self._verify(generation, is_new=True)

    def _report_download(self, lock: Lock) -> None:
        """Says how much is left to download, which can be less than the size in the plan."""
        missing = sum(map(self.context.wheelhouse.bytes_missing, lock.files))
        size = f"{download_size(missing)} to download"
        if missing < lock.download_bytes:
            size += f"; the rest of the {download_size(lock.download_bytes)} is already on this machine"
        self.reporter.say(f"Installing {len(lock.files)} packages, {size}")

    def _verify(self, generation: Generation, *, is_new: bool) -> InstallOutcome:
        if self.wanted.node:  # the node verifies it on first use
            return InstallOutcome(generation, None, changed=is_new)
        evidence = require_verified(generation, self.context.verifier, self.reporter, self.plan.findings)
        if regression := self.guard.regression_in(evidence):
            gc.delete_generation(generation)
            raise regression
        return InstallOutcome(generation, evidence, changed=True)

    def _report_untested_versions(self, candidate: Candidate, lock: Lock) -> None:
        untested = candidate.untested(lock.python, lock.versions)
        if not untested:
            return
        if candidate.profiles:
            self.reporter.say(f"For the profiles, this installs {listed(untested)}")
        else:
            reinstall = Command("install", "--force").for_environment(self.home.name)
            self.reporter.warn(
                f"installing {listed(untested)}, since no source has the tested version for this machine; "
                f"if a mirror lacks it, update that, then run `{reinstall}`"
            )
