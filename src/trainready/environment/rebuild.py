"""A new generation from the active one's own lock: for a repair, and for adding or removing packages."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from trainready import documents
from trainready.environment import housekeeping, node, state
from trainready.environment.additions import Additions
from trainready.environment.assemble import assemble
from trainready.environment.generation import Generation, Outcome
from trainready.environment.mounts import require_exec
from trainready.environment.runtime_wheel import runtime_hash
from trainready.environment.verification import FailedSmokeTest, require_verified
from trainready.environment.workshop import Workshop
from trainready.findings import Finding
from trainready.lock import lockfile
from trainready.request import Request


def rebuild(
    workshop: Workshop,
    old: Generation,
    request: Request,
    additions: Additions,
    machine_findings: Sequence[Finding] = (),
    once: Sequence[str] = (),
) -> Outcome:
    require_exec(old.venv)
    is_for_absent_node = node.absent_node(workshop.home, workshop.machine) is not None
    lock = lockfile.read(old.lock_file)
    record = replace(old.record(), created=documents.now(), request=request, runtime=runtime_hash())
    python = workshop.pythons.choose([lock.python], record.candidate)
    workshop.reporter.say(f"Building a new environment beside environment {old.number}")
    generation = assemble(workshop, lock, python, record, additions, once)
    if target := node.built_for(old):
        node.mark(generation, target)
    if is_for_absent_node:
        housekeeping.tidy(workshop.home)
        return Outcome(generation, None, changed=True)
    evidence = require_verified(generation, workshop.reporter, machine_findings)
    before = old.evidence()
    failed_before = {check.name for check in before.failed_checks} if before else set()
    newly_failed = [check for check in evidence.failed_checks if check.name not in failed_before]
    if newly_failed and not old.lacks_specimen():
        housekeeping.delete_generation(generation)
        check = newly_failed[0]
        hint = f"the log has the whole output: {workshop.reporter.log_file}"
        raise FailedSmokeTest(f"it failed the check `{check.name}`: {check.detail}", hint=hint)
    state.activate(workshop.home, generation)
    housekeeping.tidy(workshop.home)
    return Outcome(generation, evidence, changed=True)
