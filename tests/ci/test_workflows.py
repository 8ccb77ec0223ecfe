"""GitHub cannot run here, so the steps' scripts are run as its runner would run them."""

import json
import os
import re
import runpy
import shutil
import socket
import sys
from pathlib import Path

import pytest
import yaml

from tests.probe.stand_ins import PWSH, needs_pwsh
from tests.support import indexes
from tests.support.cli import REPOSITORY
from trainready_runtime.startup import PREPARED

pytestmark = pytest.mark.linux

ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())
WORKFLOWS = {
    path.stem: yaml.safe_load(path.read_text()) for path in (REPOSITORY / ".github/workflows").iterdir()
}
JOBS = {f"{name}/{key}": job for name, flow in WORKFLOWS.items() for key, job in flow["jobs"].items()}
PREPARE = yaml.safe_load((REPOSITORY / ".github/actions/prepare/action.yml").read_text())
STEPS = [step for job in (ACTION["runs"], PREPARE["runs"], *JOBS.values()) for step in job.get("steps", ())]
CHECKS = JOBS["tests/linux"]["strategy"]["matrix"]["check"]
ON = True  # as YAML 1.1 reads that key
SYSTEMS = ["posix", pytest.param("windows", marks=needs_pwsh)]


def step_of(holder, name):
    return next(step for step in holder["steps"] if step.get("id") == name)


def program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_script(user, text, shell, **options):
    script = user.folder / ("step.sh" if shell == "bash" else "step.ps1")
    script.write_text(text if shell == "bash" else f"$ErrorActionPreference = 'Stop'\n{text}")
    command = ["bash", "-eo", "pipefail"] if shell == "bash" else [PWSH, "-NoProfile", "-File"]
    return user.run(script, command=command, **options)


def run_action(user, system, action_path, status=0, **inputs):
    step = step_of(ACTION["runs"], system)
    inputs = {name: each["default"] for name, each in ACTION["inputs"].items()} | inputs
    env = {name: str(user.folder / name) for name in ("GITHUB_ENV", "GITHUB_OUTPUT", "GITHUB_PATH")}
    env |= {"GITHUB_ACTION_PATH": str(action_path), "RUNNER_TEMP": str(user.folder)}
    for variable, expression in step["env"].items():
        name, fallback = re.fullmatch(r"\${{ inputs\.(\w+)(?: \|\| '(\w+)')? }}", expression).groups("")
        env[variable] = inputs[name] or fallback
    return run_script(user, step["run"], step["shell"], status=status, **env)


def assigned(path):
    found = re.findall(r"^(\w+)<<(\w+)\n(.*?)\n\2$", path.read_text(), re.MULTILINE | re.DOTALL)
    return {name: value for name, _, value in found}


@pytest.fixture
def stand_in(user):
    """An action whose installers print their arguments, and a home whose manager says that it ran."""
    action = user.folder / "the action"
    program(action / "install.sh", 'printf "%s\\n" "$@"; exit "${STATUS:-0}"')
    (action / "install.ps1").write_text("$args; exit [int]$env:STATUS")
    home = user.folder / "trainready"
    for python in ("bin/python", "Scripts/python.exe"):
        program(home / "managers/one" / python, 'echo "finished in $TRAINREADY_HOME"')
    (home / "manager.json").write_text(json.dumps({"manager": "one", "previous": "other"}, indent=2))
    user.env["TRAINREADY_HOME"] = None
    return action


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_shellcheck_passes_on_the_action(user):
    (user.folder / "step").write_text(step_of(ACTION["runs"], "posix")["run"])  # actionlint leaves it out
    assert user.run("--shell=bash", "step", command=["shellcheck"]).stdout == ""


def test_no_expression_is_pasted_into_a_script():
    assert [step for step in STEPS if "${{" in step.get("run", "")] == []


def test_only_publishing_may_write():
    assert all(flow["permissions"] == {"contents": "read"} for flow in WORKFLOWS.values())
    assert [name for name, job in JOBS.items() if "permissions" in job] == ["release/publish"]
    checkouts = [step for step in STEPS if step.get("uses", "").startswith("actions/checkout@")]
    assert {step["with"]["persist-credentials"] for step in checkouts} == {False}


def test_self_hosted_runners_are_started_only_by_hand():
    assert [name for name, job in JOBS.items() if "self-hosted" in str(job)] == ["gpu/verify", "gpu/tests"]
    assert list(WORKFLOWS["gpu"][ON]) == ["workflow_dispatch"]


def test_the_linux_jobs_leave_no_folder_of_tests_out():
    shards = [check.split()[1:] for check in CHECKS if check.startswith("tests ")]
    named = [word for shard in shards for word in shard if not word.startswith("--")]
    ignored = [word.removeprefix("--ignore=") for shard in shards for word in shard if word.startswith("--")]
    assert sorted(named) == sorted(ignored)


def test_the_files_that_steps_name_exist():
    scripts = "\n".join([*(step.get("run", "") for step in STEPS), *CHECKS])
    named = set(re.findall(r"(?:\.?ci|tests|\.github)/[\w./]+", scripts))
    assert "ci/release.py" in named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize(
    ("inputs", "arguments"),
    [
        ({"backend": ""}, "--yes|--backend|auto|--gpu|auto|--torch|auto|--with|auto,auto|--kernels"),
        (
            {"backend": "rocm", "gpu": "0, $(x)", "torch": "2.10", "compile": "xformers", "kernels": "false"},
            "--yes|--backend|rocm|--gpu|0, $(x)|--torch|2.10|--with|auto,xformers|--no-kernels",
        ),
    ],
)
def test_the_action_hands_its_inputs_to_the_installer(user, stand_in, system, inputs, arguments):
    lines = run_action(user, system, stand_in, **inputs).stdout.splitlines()
    assert lines == [*arguments.split("|"), f"finished in {user.folder}/trainready"]


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_the_action_stops_at_a_failed_install_and_at_bad_input(user, stand_in, system):
    user.env["STATUS"] = "3"
    assert "finished" not in run_action(user, system, stand_in, status=3).stdout
    assert run_action(user, system, stand_in, status=2, kernels="perhaps").stdout.startswith("::error::")


def test_a_mask_that_cannot_be_unset_is_never_emptied(monkeypatch, capsys):
    job_variables = runpy.run_path(str(REPOSITORY / ".github/finish_action.py"))["job_variables"]
    wanted, unset = {"PATH": "/env/bin", PREPARED: "/env"}, ["PYTHONPATH", "CUDA_VISIBLE_DEVICES"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert job_variables(wanted, unset) == {PREPARED: "/env", "PYTHONPATH": ""}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert job_variables(wanted, unset) == {"PYTHONPATH": ""}
    assert capsys.readouterr().out.count("::warning::") == 1


@pytest.mark.slow
def test_the_action_leaves_later_steps_in_a_verified_environment(user, offline_settings, tiny_wheels):
    user.env |= offline_settings | {"PIP_FIND_LINKS": str(tiny_wheels)}
    user.env |= {"TRAINREADY_HOME": None, "TRAINREADY_BIN_DIR": None}
    user.env["PATH"] = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    wheel = indexes.Package("mine", "1", files={"mine.py": ""}).write(user.folder / "my wheels")
    run_action(user, "posix", REPOSITORY, backend="cpu", packages=f"\n{wheel}\n")

    outputs = assigned(user.folder / "GITHUB_OUTPUT")
    assert outputs.keys() == ACTION["outputs"].keys()
    evidence = json.loads(Path(outputs["evidence"]).read_text())
    assert (evidence["passed"], evidence["device"]) == (True, "cpu")

    user.env |= assigned(user.folder / "GITHUB_ENV")
    for folder in (user.folder / "GITHUB_PATH").read_text().splitlines():
        user.env["PATH"] = folder + os.pathsep + user.env["PATH"]
    later = "python -c 'import mine, sys, torch; print(sys.executable)'; echo $VIRTUAL_ENV; trainready list"
    python, venv, *listing = run_script(user, later, "bash").stdout.splitlines()
    assert python == outputs["python"] == f"{venv}/bin/python"
    assert evidence["versions"]["torch"] in "".join(listing)

    (user.folder / "GITHUB_OUTPUT").unlink()
    (user.folder / "no model").mkdir()
    run_action(user, "posix", REPOSITORY, status=2, backend="cpu", model=str(user.folder / "no model"))
    outputs = assigned(user.folder / "GITHUB_OUTPUT")
    assert list(outputs) == ["evidence"]
    assert json.loads(Path(outputs["evidence"]).read_text())["passed"] is False
    shutil.rmtree(user.home)


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize(
    ("job", "shell"), [("install-sh", "bash"), pytest.param("install-ps1", "pwsh", marks=needs_pwsh)]
)
def test_a_one_liner_step_ends_with_the_status_of_the_served_script(user, job, shell, status):
    program(user.folder / "dist/install.sh", f"echo piped; exit {status}")
    (user.folder / "dist/install.ps1").write_text(f"'piped'; $global:LASTEXITCODE = {status}")
    (user.folder / "dist/SHA256SUMS").write_text("sums\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        user.env["PORT"] = str(free.getsockname()[1])
    user.env["PATH"] = f"{Path(sys.executable).parent}:{user.env['PATH']}"
    done = run_script(user, step_of(JOBS[f"tests/{job}"], "pipe")["run"], shell, status=status)
    assert "piped" in done.stdout
