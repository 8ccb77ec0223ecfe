"""The way down the ladder: lock, assemble, verify and activate the first candidate that works."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import BuildFault, InternalError, TrainreadyError
from trainready.core.text import download_size, listed, some
from trainready.env import variables
from trainready.env.build import compute_node, source_build
from trainready.env.build.assemble import assemble
from trainready.env.build.compute_node import Node
from trainready.env.build.context import MAX_FAILED_LOCKS, InstallContext
from trainready.env.build.profile_locking import lock_with_profiles
from trainready.env.build.source_build import NotCompiled
from trainready.env.build.user_packages import Additions, additions_of
from trainready.env.inspect import contents
from trainready.env.inspect.dependencies import objections
from trainready.env.inspect.integrity import find_damage
from trainready.env.runtime_wheel import runtime_hash
from trainready.env.store import gc, named, state
from trainready.env.store.generation import Generation, InstallOutcome, Record, numbered
from trainready.env.store.mounts import require_exec
from trainready.env.verify.verification import FailedSmokeTest, require_verified
from trainready.packages.lock.locker import NotOffered
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.pythons import Python
from trainready.resolve.plan import Candidate, Plan, Rejection
from trainready.resolve.profile_placement import without

MAX_DOWNLOADS = 3  # builds fetched in one install; each can be gigabytes

Consent = Callable[[Candidate, Lock, dict[str, str]], None]
"""Shown what is about to be fetched, and why some profiles are not in it. It raises to stop the install."""


class Regression(BuildFault):
    """A profile that works in the active generation does not in the new one."""


class Installer:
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
        """`additions` replace the active generation's. `given` is the lock of the plan's one candidate.

        With a `target`, the plan is for that node, which verifies and activates the result.
        """
        self.given, self.target = given, target
        self.context, self.plan, self.consent, self.force = context, plan, consent, force
        self.home, self.reporter = context.home, context.reporter
        number = state.recovered_state(self.home).active
        self.active = None if number is None else numbered(self.home, number)
        latest = compute_node.latest(self.home)
        self.additions = additions or (additions_of(latest) if latest else None)
        self.faults: list[tuple[Candidate, BuildFault]] = []
        self.failed_builds: list[str] = []
        self.fetched: set[str] = set()
        self.locked = False  # whether the last attempt got past its lock
        self.apart = named.settled(
            self.home, plan.request.extras
        )  # profiles that stay out of this one, and why
        proof = self.active and self.active.evidence()
        passed = (trial.name for trial in (proof.profiles if proof else ()) if trial.passed)
        self.working = [name for name in passed if name in plan.request.extras]
        old = latest.readable_record() if latest and not force else None
        if old and (old.runtime, old.request, old.archs) == (runtime_hash(), plan.request, self._archs()):
            self.failed_builds += old.failed_builds
            verdict = latest.evidence() if latest and latest != self.active else None
            if verdict and verdict.blame == "build":  # it failed its first use on the node
                self.failed_builds.append(old.candidate.version)

    def install(self) -> InstallOutcome:
        require_exec(Path(self.plan.request.venv or self.home.root))
        try:
            outcome = self._first_that_works()
        except TrainreadyError as error:
            error.details = f"{error.details}\n{self._standing()}".strip()
            raise
        named.remember(outcome.generation, self.plan.request)
        if outcome.evidence:
            state.activate(self.home, outcome.generation)
        gc.tidy(self.home)
        return outcome

    def passed_over(self) -> list[Rejection]:
        return [Rejection(each.build, each.version, fault.message) for each, fault in self.faults]

    def _standing(self) -> str:
        return f"Environment {self.active.number} is still the active one." if self.active else ""

    def _first_that_works(self) -> InstallOutcome:
        for candidate in (without(each, self.apart) for each in self.plan.candidates):
            if outcome := self._up_to_date(candidate):
                return outcome
            if candidate.version in self.failed_builds:
                continue
            try:
                return self._try_with_profiles(candidate)
            except BuildFault as fault:
                self.faults.append((candidate, fault))
                self.reporter.log(f"{candidate.title}: {fault.message}\n{fault.details}")
                if not isinstance(fault, NotOffered):
                    whose = f" for `{self.home.name}`" if self.home.name else ""
                    self.reporter.warn(f"{candidate.title} will not do{whose}: {fault.message}")
            tried = sum(not isinstance(fault, NotOffered) for _, fault in self.faults)
            if len(self.fetched) >= MAX_DOWNLOADS or tried - len(self.fetched) >= MAX_FAILED_LOCKS:
                break
        raise self._nothing_worked()

    def _up_to_date(self, candidate: Candidate) -> InstallOutcome | None:
        evidence = self.active.evidence() if self.active and self._holds(self.active, candidate) else None
        if not (self.active and evidence and evidence.passed):
            return None
        is_flawed = not evidence.fully_passed or self.active.lacks_specimen()
        if is_flawed and not self.target:  # the cause may be mended by now
            evidence = self.context.verifier(self.active, self.reporter)
        return InstallOutcome(self.active, evidence, changed=False) if evidence.passed else None

    def _archs(self) -> tuple[str, ...]:
        return tuple(gpu.arch for gpu in self.plan.gpus if gpu.arch)

    def _record(self, candidate: Candidate, python: str) -> Record:
        return Record(
            created=documents.now(),
            request=self.plan.request,
            candidate=candidate,
            python=python,
            runtime=runtime_hash(),
            archs=self._archs(),
            os=self.plan.machine.system.os,
            masks=variables.masks_in(self.plan.machine.env if self.target else os.environ),
            failed_builds=tuple(self.failed_builds),
        )

    def _holds(self, generation: Generation, candidate: Candidate) -> bool:
        if self.force or not (old := generation.readable_record()):
            return False
        if self.given and not self.given.versions.items() <= old.installed.items():
            return False
        if self.target:
            if compute_node.built_for(generation) != self.target:
                return False
            set_by_node = {
                name: getattr(old.candidate, name) for name in (*compute_node.SET_ON_NODE, "disabled")
            }
            candidate = replace(candidate, **set_by_node)
        new = self._record(candidate, self.given.python if self.given else old.python)
        incidental = {name: getattr(old, name) for name in ("created", "masks", "failed_builds", "installed")}
        incidental["request"] = replace(
            new.request, extras=old.request.extras
        )  # the candidate shows what counts
        site = contents.site_packages(generation.venv)
        return (
            replace(new, **incidental) == old
            and generation.python.exists()
            and not contents.wrong_torch(site, candidate)
            and not find_damage(site).missing
        )

    def _objection(self, candidate: Candidate) -> str | None:
        """An added package that needs the present torch holds it in place."""
        if not self.additions or not self.active or not (old := self.active.readable_record()):
            return None
        packages, markers = self.additions.packages, self.additions.markers
        content = [p for p in packages if not any(objections([p], markers, "torch", old.candidate.version))]
        return next(objections(content, markers, "torch", candidate.version), None)

    def _is_an_update(self, candidate: Candidate) -> bool:
        """Whether the active torch is still to come, lower on the ladder."""
        old = self.active.readable_record() if self.active else None
        versions = [each.version for each in self.plan.candidates]
        return bool(old and old.candidate.version in versions[versions.index(candidate.version) + 1 :])

    def _require_working(self, candidate: Candidate) -> None:
        """As with an added package, a profile that works holds its torch in place."""
        lost = [name for name in self.working if not candidate.profile(name) and name not in self.apart]
        if lost and self._is_an_update(candidate):
            hint = f"`trainready install --without {lost[0]}` lets go of it"
            raise NotOffered(f"it does not suit {listed(lost)}", hint=hint)

    def _try_with_profiles(self, candidate: Candidate) -> InstallOutcome:
        """Profiles give way, the new ones first, before another torch is tried."""
        self._require_working(candidate)
        apart: dict[str, str] = {}
        while True:
            try:
                outcome = self._try(candidate, apart)
            except (BuildFault, NotCompiled, InternalError) as fault:
                names = [each.name for each in without(candidate, apart).profiles]
                blamed = [] if self.given or candidate.bare else self._blamed(fault, candidate, names)
                if blamed:
                    self.reporter.warn(f"trying again without {listed(blamed)}: {fault.message}")
                    advice = f"; {fault.hint}" if isinstance(fault, NotCompiled) else ""
                    apart |= dict.fromkeys(blamed, f"beside the rest, {fault.message}{advice}")
                    continue
                if isinstance(fault, Regression) and not self._is_an_update(candidate):
                    raise TrainreadyError(fault.message, hint=fault.hint) from None
                if isinstance(fault, FailedSmokeTest):
                    self.failed_builds.append(candidate.version)
                raise
            self.apart |= apart
            return outcome

    def _blamed(self, fault: TrainreadyError, candidate: Candidate, names: list[str]) -> list[str]:
        if not self.locked:  # the lock has tried without each of them
            return [name for name in names if isinstance(fault, NotCompiled) and name == fault.package]
        if isinstance(fault, NotCompiled):
            names = [name for name in names if name == fault.package]
        new = [name for name in names if name not in self.working]
        return new or ([] if isinstance(fault, Regression) or self._is_an_update(candidate) else names)

    def _try(self, candidate: Candidate, apart: dict[str, str]) -> InstallOutcome:
        """Adds to `apart` the profiles that do not resolve beside the rest."""
        candidate, generation = without(candidate, apart), state.waiting_generation(self.home)
        self.locked = bool(generation and self._holds(generation, candidate))
        if generation and self.locked:
            self.reporter.say(f"Environment {generation.number} already holds {candidate.title}")
        else:
            candidate, lock, python = self._lock(candidate, apart)
            if outcome := self._up_to_date(candidate):
                return outcome
            self.locked = True
            generation = self._build(candidate, lock, python, apart)
            if self.target:
                compute_node.mark(generation, self.target)
                return InstallOutcome(generation, None, changed=True)
        if self.target:
            return InstallOutcome(generation, None, changed=False)
        evidence = require_verified(generation, self.context.verifier, self.reporter, self.plan.findings)
        if lost := next((each for each in evidence.failed_profiles if each.name in self.working), None):
            gc.delete_generation(generation)
            hint = f"try again later, or update without it: `trainready install --without {lost.name}`"
            raise Regression(f"{lost.name} would no longer pass its check: {lost.cause}", hint=hint)
        return InstallOutcome(generation, evidence, changed=True)

    def _lock(self, candidate: Candidate, apart: dict[str, str]) -> tuple[Candidate, Lock, Python]:
        if objection := self._objection(candidate):
            raise NotOffered(
                objection, hint="`trainready remove` that package, or allow the torch that it needs"
            )
        chosen: dict[str, Python] = {}

        def choose_python(minors: Sequence[str]) -> str:
            python = self.context.pythons.choose(minors, candidate)
            return chosen.setdefault(python.minor, python).minor

        if lock := self.given:
            choose_python([lock.python])
        else:
            candidate, lock, left = lock_with_profiles(
                candidate, lambda each: self.context.locker.lock(each, choose_python), self.working
            )
            self._require_working(candidate)
            apart |= left
        source_build.require_tools(candidate)
        return candidate, lock, chosen[lock.python]

    def _build(self, candidate: Candidate, lock: Lock, python: Python, apart: dict[str, str]) -> Generation:
        lock = self.context.sized(lock)
        self._tell_of_absent_builds()
        self._tell_of_untested_versions(candidate, lock)
        self.consent(candidate, lock, self.apart | apart)
        self.fetched.add(candidate.version)
        missing = sum(map(self.context.wheelhouse.bytes_missing, lock.files))
        self.reporter.say(f"Installing {len(lock.files)} packages, {download_size(missing)} to download")
        return assemble(self.context, lock, python, self._record(candidate, lock.python), self.additions)

    def _tell_of_untested_versions(self, candidate: Candidate, lock: Lock) -> None:
        if not (untested := candidate.untested(lock.python, lock.versions)):
            return
        if candidate.profiles:
            self.reporter.say(f"To suit the profiles, this takes {listed(untested)}")
        else:
            self.reporter.warn(
                f"taking {listed(untested)}, since no source has the tested version for this machine; "
                "if a mirror lacks it, update that, then run `trainready install --force`"
            )

    def _absent_builds(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for candidate, fault in self.faults:
            if isinstance(fault, NotOffered):
                by_reason.setdefault(fault.message, []).append(candidate.version)
        return [f"torch {some(versions)}: {reason}" for reason, versions in by_reason.items()]

    def _tell_of_absent_builds(self) -> None:
        for line in self._absent_builds() if not self.fetched else ():
            self.reporter.warn(f"passed over {line}")

    def _nothing_worked(self) -> TrainreadyError:
        tried = [(each, fault) for each, fault in self.faults if not isinstance(fault, NotOffered)]
        unreachable = next(iter(self.context.listings.failures.values()), None)
        backend = self.plan.candidates[0].backend
        if not tried:
            cause = unreachable.message if unreachable else "no source has any of them"
            hint = (
                unreachable.hint if unreachable else self.faults[0][1].hint if self.faults else "pass --force"
            )
            message = f"no {backend} build of torch could be had: {cause}"
            return TrainreadyError(message, details="\n".join(self._absent_builds()), hint=hint)
        candidate, first = tried[0]
        others = [f"{each.title}: {fault.message}" for each, fault in tried[1:]]
        details = "\n".join([first.details, *others, *self._absent_builds()]).strip()
        return TrainreadyError(
            f"no {backend} build worked. {candidate.title}: {first.message}", details=details, hint=first.hint
        )
