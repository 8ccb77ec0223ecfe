"""Describes the generation that an install wants, and tells whether an existing one already matches."""

from __future__ import annotations

import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from trainready.core import documents
from trainready.env import variables
from trainready.env.build import compute_node
from trainready.env.build.compute_node import Node
from trainready.env.inspect import contents
from trainready.env.inspect.integrity import find_damage
from trainready.env.runtime_wheel import runtime_hash
from trainready.env.store.generation import Generation, Record
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate, Plan


class Specification(Struct, frozen=True):
    plan: Plan
    lock: Lock | None  # fixed in advance, as in a bundle
    node: Node | None

    @property
    def archs(self) -> tuple[str, ...]:
        return tuple(gpu.arch for gpu in self.plan.gpus if gpu.arch)

    def record(self, candidate: Candidate, python: str, failed_builds: Sequence[str] = ()) -> Record:
        """Returns the record of a new generation for this candidate."""
        return Record(
            created=documents.now(),
            request=self.plan.request,
            candidate=candidate,
            python=python,
            runtime=runtime_hash(),
            archs=self.archs,
            os=self.plan.machine.system.os,
            masks=variables.masks_in(self.plan.machine.env if self.node else os.environ),
            failed_builds=tuple(failed_builds),
        )

    def is_met_by(self, generation: Generation, candidate: Candidate) -> bool:
        """Whether the generation is intact, and is what building this candidate would produce."""
        old = generation.readable_record()
        if old is None:
            return False
        if self.lock and not self.lock.versions.items() <= old.installed.items():
            return False
        if self.node:
            if compute_node.built_for(generation) != self.node:
                return False
            set_on_node = (*compute_node.SET_ON_NODE, "disabled")
            candidate = replace(candidate, **{name: getattr(old.candidate, name) for name in set_on_node})
        new = self.record(candidate, self.lock.python if self.lock else old.python, old.failed_builds)
        # The requested profiles may differ: the candidate lists those that are in this generation.
        request = replace(new.request, extras=old.request.extras)
        if (
            replace(new, created=old.created, masks=old.masks, installed=old.installed, request=request)
            != old
        ):
            return False
        site = contents.site_packages(generation.venv)
        return (
            generation.python.exists()
            and not contents.wrong_torch(site, candidate)
            and not find_damage(site).missing
        )

    def known_failures(self, latest: Generation | None, active: Generation | None) -> list[str]:
        """Returns the torch versions that failed verification for the same request, runtime and GPUs."""
        old = latest.readable_record() if latest else None
        if latest is None or old is None:
            return []
        if (old.runtime, old.request, old.archs) != (runtime_hash(), self.plan.request, self.archs):
            return []
        failed = list(old.failed_builds)
        evidence = latest.evidence() if latest != active else None
        if evidence and evidence.blame == "build":  # it failed on its first use on the node
            failed.append(old.candidate.version)
        return failed
