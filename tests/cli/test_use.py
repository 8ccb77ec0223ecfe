import json
import sys

import pytest
from uv import find_uv_bin

pytestmark = [pytest.mark.slow, pytest.mark.linux]

SHOW = "import json, os, sys; print(json.dumps({'prefix': sys.prefix, 'argv': sys.argv[1:], **os.environ}))"


def test_run_passes_on_arguments_and_the_exit_status(tiny_env):
    seen = json.loads(tiny_env.run("run", "--", "python", "-c", SHOW, "--json", "a b", "--", "$HOME").stdout)
    assert (seen["prefix"], seen["argv"]) == (str(tiny_env.environment()), ["--json", "a b", "--", "$HOME"])
    tiny_env.run("run", "python", "-c", "raise SystemExit(7)", status=7)
    assert (
        "was not found in this environment" in tiny_env.run("run", "--", "no-such-program", status=2).stderr
    )


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_env_activates_a_shell_in_a_home_with_awkward_letters(tiny_env, shell):
    script = tiny_env.run("env").stdout
    done = tiny_env.run("-c", f'{script}python -c "{SHOW}"', command=[shell])
    assert json.loads(done.stdout)["prefix"] == str(tiny_env.home / "current")  # which outlives an update


def test_only_what_would_shadow_the_environment_leaves_the_search_paths(tiny_env, tmp_path):
    for name in ("theirs/torch/__init__.py", "conda/libtorch.so"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    paths = {"PYTHONPATH": f"{tmp_path}/theirs:src", "LD_LIBRARY_PATH": f"{tmp_path}/conda"}
    seen = json.loads(tiny_env.run("run", "python", "-c", SHOW, **paths).stdout)
    assert (seen["PYTHONPATH"], seen.get("LD_LIBRARY_PATH")) == ("src", None)


def test_the_plans_mask_holds_until_the_user_chooses_gpus_anew(tiny_env):
    path = tiny_env.environment() / "environment.json"
    record = json.loads(path.read_text())
    record["candidate"] |= {"env": {"HIP_VISIBLE_DEVICES": "1"}, "unset_env": ["HSA_OVERRIDE_GFX_VERSION"]}
    path.write_text(json.dumps(record))

    seen = json.loads(tiny_env.run("run", "python", "-c", SHOW, HSA_OVERRIDE_GFX_VERSION="11.0.0").stdout)
    assert (seen["HIP_VISIBLE_DEVICES"], seen.get("HSA_OVERRIDE_GFX_VERSION")) == ("1", None)
    seen = json.loads(tiny_env.run("run", "python", "-c", SHOW, CUDA_VISIBLE_DEVICES="0").stdout)
    assert "HIP_VISIBLE_DEVICES" not in seen


def test_an_editors_python_gets_the_environments_variables(tiny_env):
    seen = json.loads(tiny_env.run("-c", SHOW, command=[str(tiny_env.home / "current/bin/python")]).stdout)
    assert seen["TRITON_CACHE_DIR"] == str(tiny_env.environment() / "cache/triton")


def test_uv_and_pip_work_on_the_environment_whatever_a_notebook_has_set(tiny_env, tmp_path):
    theirs = {"UV_SYSTEM_PYTHON": "true", "UV_PYTHON": sys.executable, "PIP_PYTHON": sys.executable}
    for tool in ([find_uv_bin(), "pip"], ["pip"]):
        shown = tiny_env.run("run", *tool, "show", "numpy", **theirs).stdout
        assert f"Location: {tiny_env.site_packages()}" in shown
    elsewhere = {"PIP_TARGET": str(tmp_path), "PIP_PREFIX": str(tmp_path), "PIP_USER": "1"}
    assert {*theirs, *elsewhere} <= set(tiny_env.json("env", **theirs, **elsewhere)["unset"])
