"""An environment that another release made, as after an update and a rollback, runs this release's code."""

import json

import pytest

from tests.support.cli import overwrite
from trainready.core.reporter import Reporter
from trainready.env.store.generation import Generation
from trainready.env.verify import verification

pytestmark = [pytest.mark.slow, pytest.mark.linux]


def change_record(user, **candidate):
    path = user.environment(1) / "environment.json"
    record = json.loads(path.read_text())
    record["runtime"] = "0123456789ab"
    record["candidate"].pop("tested", None)
    record["candidate"] |= candidate
    path.write_text(json.dumps(record))


@pytest.fixture
def old(installed):
    """Its own runtime refuses every job."""
    change_record(installed)
    for module in "__main__.py", "profiles/__main__.py":
        overwrite(
            installed.site_packages() / "trainready_runtime" / module, "raise SystemExit('the old runtime')"
        )
    return installed


def test_a_profiles_check_runs_in_it(old):
    change_record(old, bare=True)
    evidence = verification.verify_generation(Generation(old.environment(1)), Reporter())
    assert evidence.passed, evidence.cause


def test_install_updates_it_to_the_tested_versions_and_doctor_does_not_undo_a_rollback(tiny_env):
    change_record(tiny_env)
    assert tiny_env.json("install", "--yes")["changed"]
    assert Generation(tiny_env.environment()).record().candidate.tested
    tiny_env.run("rollback")
    assert tiny_env.active() == 1
    assert [each for each in tiny_env.json("doctor")["findings"] if each["severity"] != "info"] == []
