"""Which build an install ends on, given what verification says of each. The verifier is scripted."""

import os
import shutil
from unittest import mock

import pytest
from msgspec.structs import replace

from tests.support import tiny_stack
from tests.support.planning import manifests
from trainready.core import documents
from trainready.core.errors import InternalError, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.env.build.context import InstallContext
from trainready.env.build.failed_candidates import MAX_DOWNLOADS
from trainready.env.build.installer import Installer
from trainready.env.store.generation import Generation
from trainready.resolve.request import Request
from trainready.resolve.resolver import resolve

pytestmark = pytest.mark.linux


class Scenario:
    """An installed environment, an index with every torch of the plan, and a verifier that does as told."""

    def __init__(self, user):
        self.user = user
        self.plan = resolve(tiny_stack.this_machine(), Request(backend="cpu"), manifests())
        self.versions = [candidate.version for candidate in self.plan.candidates]
        self.first = Generation(user.environment(1))
        self.passing = self.first.evidence()
        self.verified = []  # the torch of each generation that reached the verifier
        folder = user.folder / "torches"
        for candidate in self.plan.candidates:
            tiny_stack.torch(candidate.version).write(folder)
            tiny_stack.library("triton", f"{candidate.triton}.0").write(folder)
        user.env["PIP_FIND_LINKS"] += f" {folder}"

    def install(self, blames, *, force=False):
        """Installs. `blames` maps the torch versions that fail to whose fault that is."""

        def verifier(generation, reporter):
            version = generation.record().candidate.version
            self.verified.append(version)
            evidence = self.passing
            if version in blames:
                evidence = replace(evidence, passed=False, blame=blames[version], cause="the loss rose")
            documents.write(generation.evidence_file, evidence)
            shutil.copytree(self.first.smoke_gguf, generation.smoke_gguf, dirs_exist_ok=True)
            return evidence

        with mock.patch.dict(os.environ, self.user.env, clear=True):
            context = InstallContext(Home(self.user.home), self.plan.machine, Reporter(), verifier=verifier)
            return Installer(context, self.plan, lambda *_: None, force=force).install()

    def generations(self):
        return sorted(path.name for path in (self.user.home / "environments").iterdir())


@pytest.fixture
def scenario(tiny_env):
    return Scenario(tiny_env)


@pytest.mark.slow
def test_a_build_that_fails_is_followed_by_the_next_and_is_not_tried_again(scenario):
    best, second, third = scenario.versions[:3]
    outcome = scenario.install({best: "build", second: "build"}, force=True)
    assert scenario.verified == [best, second, third]
    assert outcome.generation.record().candidate.version == third
    assert (scenario.user.active(), scenario.generations()) == (2, ["1", "2"])

    assert not scenario.install({}).changed
    assert scenario.verified == [best, second, third]


def test_a_failed_update_leaves_the_working_build_active(scenario):
    best = scenario.versions[0]
    assert not scenario.install({best: "build"}).changed
    assert (scenario.verified, scenario.user.active(), scenario.generations()) == ([best], 1, ["1"])


@pytest.mark.slow
def test_only_so_many_builds_are_downloaded(scenario):
    assert len(scenario.versions) > MAX_DOWNLOADS
    with pytest.raises(TrainreadyError, match="no cpu build worked"):
        scenario.install(dict.fromkeys(scenario.versions, "build"), force=True)
    assert scenario.verified == scenario.versions[:MAX_DOWNLOADS]
    assert (scenario.user.active(), scenario.generations()) == (1, ["1"])


def test_after_a_fault_of_the_machine_the_generation_is_kept_for_the_next_attempt(scenario):
    best = scenario.versions[0]
    with pytest.raises(TrainreadyError, match="the loss rose"):
        scenario.install({best: "machine"})
    assert (scenario.verified, scenario.user.active(), scenario.generations()) == ([best], 1, ["1", "2"])

    assert scenario.install({}).generation.number == 2
    assert scenario.user.active() == 2


def test_a_bug_of_ours_stops_the_install_at_the_first_build(scenario):
    best = scenario.versions[0]
    with pytest.raises(InternalError):
        scenario.install({best: "internal"})
    assert (scenario.verified, scenario.user.active(), scenario.generations()) == ([best], 1, ["1"])
