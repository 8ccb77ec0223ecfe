"""Activates an environment that was built for a compute node, when a command first uses it there.

Every `run` passes through here, so slow imports wait until an environment is found to be pending.
"""

from __future__ import annotations

from trainready.core.errors import TrainreadyError
from trainready.core.findings import Finding
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.build import compute_node
from trainready.env.store import state
from trainready.env.store.generation import numbered


def activate_pending(home: Home, reporter: Reporter) -> list[Finding]:
    """Verifies and activates the pending environment and those of its profiles. Returns their findings."""
    findings = []
    if compute_node.pending(home):
        try:
            findings += _activate(home, reporter)
        except TrainreadyError as error:
            fall_back_to_active(home, error, reporter)
    for profile_home in _pending_profiles(home):  # training may start vLLM from one
        try:
            findings += _activate(profile_home, reporter)
        except TrainreadyError as error:
            reporter.warn(f"`{profile_home.name}` is not active: {error.message}")
    return findings


def _pending_profiles(home: Home) -> list[Home]:
    if home.name or not home.named.exists():
        return []
    from trainready.env.store import named

    found = []
    for other in named.homes(home):
        pending = compute_node.pending(other)
        record = pending.readable_record() if pending else None
        if record and record.request.for_profile:
            found.append(other)
    return found


def _activate(home: Home, reporter: Reporter) -> list[Finding]:
    from trainready.env import first_use

    evidence = first_use.verify_pending(home, reporter)
    if evidence is None:
        return []
    if not evidence.passed:
        raise first_use.failure(evidence, home)
    return [finding.for_environment(home.name) for finding in evidence.findings()]


def fall_back_to_active(home: Home, error: TrainreadyError, reporter: Reporter) -> None:
    """Warns that the pending environment cannot be used here, or raises `error` if none is active."""
    active = state.recovered_state(home).active
    if active is None:
        raise error
    reporter.warn(f"{error.message}; using environment {active}")


def require_suitable_machine(home: Home) -> None:
    """Raises if the active environment was built for a compute node that this machine is unlike."""
    active = state.recovered_state(home).active
    if active is not None and numbered(home, active).node_file.exists():
        from trainready.env import first_use

        first_use.require_suitable(home, numbered(home, active))
