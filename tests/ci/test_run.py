""".ci/run runs its steps side by side, and must not lose the failure of any. The tools here are stand-ins."""

import shutil

import pytest

from tests.support.cli import REPOSITORY

pytestmark = pytest.mark.linux

PROGRAMS = (
    "actionlint bwrap c++ chromium curl dash git lint-imports llama-server mypy npm openssl pwsh python"
    " ruff sh shellcheck wine x86_64-w64-mingw32-gcc"
)
# Prints its command line, and fails if that holds $FAILING.
PROGRAM = '#!/bin/sh\necho "${0##*/} $*"\ncase "${0##*/} $*" in *"${FAILING:-nothing}"*) exit 1 ;; esac\n'


@pytest.fixture
def checkout(user):
    tools = user.folder / "tools"
    tools.mkdir()
    for name in PROGRAMS.split():
        (tools / name).write_text(PROGRAM)
        (tools / name).chmod(0o755)
    for name in ("bash", "dirname", "nice", "nproc", "sed"):
        (tools / name).symlink_to(shutil.which(name))
    (user.folder / ".ci").mkdir()
    user.command = [shutil.copy(REPOSITORY / ".ci/run", user.folder / ".ci")]
    user.env |= {"PATH": str(tools), "SKIP_WINE": None}
    return user


@pytest.mark.parametrize(
    ("failing", "step"),
    [
        ("--platform win32", "types"),  # not the step's last command
        ("compile_planned", "compile"),
        ("emulate_planned", "emulate"),
        ("tests/wine", "wine"),
        ("--dist", "tests"),
    ],
)
def test_a_step_that_fails_beside_the_others_fails_the_run(checkout, failing, step):
    assert checkout.run(status=1, FAILING=failing).stderr == f"error: these steps failed: {step}\n"


@pytest.mark.parametrize("failing", ["--version", "shellcheck", "ruff check", "lint-imports", "npm run"])
def test_a_failure_in_the_set_up_or_a_linter_ends_the_run_early(checkout, failing):
    assert "--dist" not in checkout.run(status=1, FAILING=failing).stdout


def test_one_step_runs_alone_with_its_arguments(checkout):
    assert "tests/wine" in checkout.run().stdout
    assert checkout.run("compile", "sm_90").stdout.splitlines()[1:] == ["python ci/compile_planned.py sm_90"]
    assert "there is no step `deploy`" in checkout.run("deploy", status=2).stderr


def test_a_tool_that_cannot_be_installed_is_named(checkout):
    (checkout.folder / "tools/llama-server").unlink()
    assert "error: llama-server is missing" in checkout.run(status=1).stderr
