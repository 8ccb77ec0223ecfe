"""Works out what an install would do, without changing anything.

`plan --offline` has a start-up budget, so the store and the network code are imported only when needed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from trainready.core.findings import worst_first
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.api.choices import Choices, merge, stored_request
from trainready.env.api.machines import THIS_MACHINE, MachineSource, node_machine, target_node
from trainready.hardware.manifests import Manifests, load_manifests
from trainready.install.llamacpp_choice import llama_candidates, wanted_llama
from trainready.resolve.llamacpp import LlamaCandidates
from trainready.resolve.plan import Plan
from trainready.resolve.profile_placement import own_request, set_apart
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve, starting_at

if TYPE_CHECKING:
    from trainready.packages.lock.lockfile import Lock


class InstallPlan(Struct, frozen=True):
    """The plan for the environment, its lock if the indexes were asked, and the plan for llama.cpp."""

    plan: Plan
    lock: Lock | None
    llama: LlamaCandidates

    @property
    def is_complete(self) -> bool:
        """Whether everything that was asked for is available for the machine."""
        has_profiles = all(profile.place != "unavailable" for profile in self.plan.profiles)
        return bool(self.plan.candidates) and has_profiles and not self.llama.is_unmet

    def document(self) -> dict[str, object]:
        return self.plan.document() | {
            "python": self.lock.python if self.lock else None,
            "packages": self.lock.versions if self.lock else None,
            "llama_cpp": self.llama.document(),
        }


def request_for(home: Home, choices: Choices, source: MachineSource, manifests: Manifests) -> Request:
    """Returns the request to plan with. The stored choices apply only to this machine."""
    stored = stored_request(home) if source.is_local else Request(name=home.name)
    return merge(stored, choices, manifests)


def make_plan(
    home: Home, choices: Choices, reporter: Reporter, *, source: MachineSource = THIS_MACHINE, offline: bool
) -> InstallPlan:
    """Plans an install. Unless `offline`, the plan is also resolved against the package indexes."""
    manifests = load_manifests(home.manifests)
    machine = source.load(manifests)
    if source.is_local and home.environments.exists():
        node = target_node(source, choices.backend, home, machine)
        if node:
            machine = node_machine(node, machine, manifests)
    wanted = wanted_llama(choices, home, use_stored=source.is_local)
    plan = resolve(machine, request_for(home, choices, source, manifests), manifests)
    if plan.profiles and source.is_local:
        plan = _keep_installed_placements(plan, home, manifests)
    lock = None
    if plan.candidates and not offline:
        from trainready.env.build.preview import checked_plan

        plan, lock = checked_plan(plan, manifests, home, reporter, live=source.is_local)
        if plan.profiles:
            plan = _lock_profile_environments(plan, home, manifests, reporter, is_local=source.is_local)
    return InstallPlan(plan, lock, llama_candidates(plan, wanted, manifests))


def profile_plan(plan: Plan, profile: str, manifests: Manifests, stored: Request | None = None) -> Plan:
    """Returns the plan for a profile's own environment."""
    return resolve(plan.machine, own_request(plan.request, profile, stored), manifests)


def _keep_installed_placements(plan: Plan, home: Home, manifests: Manifests) -> Plan:
    """Leaves each profile that already has its own environment in that environment."""
    from trainready.env.store import named

    plan = set_apart(plan, named.separate_profiles(home, plan.request.extras))
    return starting_at(plan, plan.candidates[0], (), manifests)


def _lock_profile_environments(
    plan: Plan, home: Home, manifests: Manifests, reporter: Reporter, *, is_local: bool
) -> Plan:
    """Resolves each profile that gets its own environment against the indexes."""
    from trainready.env.build.preview import checked_plan

    placements, findings = [], list(plan.findings)
    for placement in plan.profiles:
        if placement.place != "named" or home.name:
            placements.append(placement)
            continue
        own = profile_plan(plan, placement.name, manifests)
        own, lock = checked_plan(own, manifests, home, reporter, live=is_local)
        for finding in own.findings:
            if finding.code == "source-unreachable":
                findings.append(replace(finding, message=f"for {placement.name}: {finding.message}"))
        if lock:
            placements.append(replace(placement, candidate=own.candidates[0], packages=lock.versions))
        else:
            placements.append(placement)
    return replace(plan, profiles=tuple(placements), findings=worst_first(findings))
