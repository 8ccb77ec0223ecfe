"""Builds a new generation from an existing one's lock, to repair it or to add or remove packages."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from trainready.core import documents
from trainready.core.findings import Finding
from trainready.env.build import compute_node
from trainready.env.build.assemble import assemble
from trainready.env.build.context import InstallContext
from trainready.env.build.user_packages import Additions
from trainready.env.runtime_wheel import runtime_hash
from trainready.env.store import gc, state
from trainready.env.store.generation import Generation, InstallOutcome
from trainready.env.store.mounts import require_exec
from trainready.env.verify.verification import FailedSmokeTest, require_verified
from trainready.packages.lock import lockfile
from trainready.resolve.request import Request


def rebuild(
    context: InstallContext,
    old: Generation,
    request: Request,
    additions: Additions,
    machine_findings: Sequence[Finding] = (),
    once: Sequence[str] = (),
) -> InstallOutcome:
    """Builds, verifies and activates the new generation. It must pass every check that the old one passed."""
    require_exec(old.venv)
    is_for_absent_node = compute_node.absent_node(context.home, context.machine) is not None
    lock = lockfile.read(old.lock_file)
    record = replace(old.record(), created=documents.now(), request=request, runtime=runtime_hash())
    python = context.pythons.choose([lock.python], record.candidate)
    context.reporter.say(f"Building a new environment beside environment {old.number}")
    generation = assemble(context, lock, python, record, additions, once)
    if target := compute_node.built_for(old):
        compute_node.mark(generation, target)
    if is_for_absent_node:
        gc.tidy(context.home)
        return InstallOutcome(generation, None, changed=True)
    evidence = require_verified(generation, context.verifier, context.reporter, machine_findings)
    before = old.evidence()
    failed_before = {check.name for check in before.failed_checks} if before else set()
    newly_failed = [check for check in evidence.failed_checks if check.name not in failed_before]
    if newly_failed and not old.lacks_smoke_gguf():
        gc.delete_generation(generation)
        check = newly_failed[0]
        hint = f"the log has the whole output: {context.reporter.log_file}"
        raise FailedSmokeTest(f"it failed the check `{check.name}`: {check.detail}", hint=hint)
    state.activate(context.home, generation)
    gc.tidy(context.home)
    return InstallOutcome(generation, evidence, changed=True)
