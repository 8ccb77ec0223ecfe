"""What a failed verification means for the stored evidence, for `doctor`, and for the next build."""

import json
import shutil

import pytest
from msgspec.structs import replace

from tests.support.cli import overwrite
from trainready.cli import main
from trainready.core.reporter import Reporter
from trainready.env.store.generation import Generation
from trainready.env.verify import verification
from trainready.env.verify.smoke import VerifyOptions

pytestmark = [pytest.mark.slow, pytest.mark.linux]
FAILED = {"passed": False, "blame": "build", "cause": "`training` failed"}


def codes(user, status):
    findings = user.json("doctor", status=status)["findings"]
    return [each["code"] for each in findings if each["severity"] == "error"]


@pytest.fixture
def generation(tiny_env):
    return Generation(tiny_env.environment(1))


@pytest.fixture
def outcomes(generation, monkeypatch):
    """Scripts the smoke tests to come, each as its changes to the passing evidence."""
    verified, script = generation.evidence(), []
    monkeypatch.setattr(verification, "smoke_test", lambda *_: replace(verified, **script.pop(0)))
    return script


@pytest.mark.parametrize("options", [VerifyOptions(model="mine"), VerifyOptions(bench="llama")])
@pytest.mark.parametrize(
    "outcome", [FAILED, FAILED | {"blame": "internal"}, {"switched_off": {"four_bit": "no"}}]
)
def test_only_the_built_in_model_can_undo_a_verification(generation, outcomes, options, outcome):
    outcomes += [outcome, {}]
    evidence = verification.verify_generation(generation, Reporter(), options)
    assert (generation.is_verified(), generation.evidence().switched_off, outcomes) == (True, {}, [])
    assert not options.model or evidence.blame != "build"

    outcomes += [FAILED, FAILED]
    assert verification.verify_generation(generation, Reporter(), options).blame == "build"
    assert not generation.is_verified()


def test_our_own_bug_stops_an_install_at_the_first_build(tiny_env, outcomes, monkeypatch, capsys):
    for name, value in tiny_env.env.items():
        monkeypatch.setenv(name, value)
    outcomes.append(FAILED | {"blame": "internal"})
    assert main(["install", "--yes", "--force", "--backend", "cpu", "--json"]) == 1
    printed = capsys.readouterr()
    error = json.loads(printed.out)["error"]
    assert error["message"] == "internal error: the smoke fine-tune failed: `training` failed"
    assert "doctor --report" in error["hint"]
    assert "cannot be used" not in printed.err
    assert [path.name for path in (tiny_env.home / "environments").iterdir()] == ["1"]


def test_a_failed_gguf_export_is_a_failed_check_that_doctor_reports(installed):
    overwrite(installed.site_packages() / "gguf/__init__.py", "raise ValueError('no writer here')")
    shown = installed.run("verify", status=1).stdout
    assert "the check `gguf_export` failed: ValueError: no writer here" in shown
    assert "Verified" not in shown
    assert "check-failed" in codes(installed, status=1)


def test_doctor_reports_and_repairs_a_missing_smoke_gguf(tiny_env, generation):
    shutil.rmtree(generation.smoke_gguf)
    assert codes(tiny_env, status=1) == ["specimen-missing"]
    tiny_env.run("doctor", "--fix", "--yes")
    assert (generation.smoke_gguf / "smoke.gguf").is_file()
    assert tiny_env.active() == 1
