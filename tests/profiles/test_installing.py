"""Made-up profiles that agree, conflict, fail their check or do not exist."""

import json
from pathlib import Path

import pytest

from tests.profiles.parts import overlay, row
from tests.support.indexes import Package, wheelhouse
from trainready.core.home import Home
from trainready.packages.sources.network import local_path
from trainready.train.launch import verified_environment
from trainready_runtime.core.protocol import VLLM

CHECK = """import os, common, torch
def check(device):
    return f"{int(torch.ones(3).sum())} on common {common.N}, {os.environ.get('MOOD')}"
"""
SHOW = "import common; print(common.N)"


@pytest.fixture
def offered(tiny_env):
    packages = [
        *(Package("common", f"{n}.0", files={"common.py": f"N = {n}"}) for n in (1, 2)),
        Package("alpha", "1.0", ["common==1.0", "torch"], {"alpha.py": CHECK}),
        Package("engine", "1.0", ["common==2.0", "torch"], {"engine.py": CHECK}),
        Package("broken", "1.0", files={"broken.py": "import os; os.abort()"}),
        Package("ipykernel", "7.0"),
    ]
    tiny_env.env["PIP_FIND_LINKS"] += f" {wheelhouse(tiny_env.folder / 'wheels', packages)}"
    tiny_env.env["JUPYTER_DATA_DIR"] = str(tiny_env.folder / "jupyter")
    engine = row("vllm", packages=["engine"], check="engine:check", env={"MOOD": "apart"})
    overlay(tiny_env, row("alpha"), row("broken"), row("nowhere"), engine)
    return tiny_env


def codes(user, status):
    return {each["code"] for each in user.json("doctor", status=status)["findings"]}


@pytest.mark.slow
@pytest.mark.linux
def test_each_profile_has_its_own_fate_and_the_rest_go_on_working(offered):
    user, kernels = offered, offered.folder / "jupyter/kernels"
    torch = user.json("list")["environments"][0]["torch_version"]
    notes = user.home / "named/nowhere/notes.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    done = user.json("install", "--yes", "--jupyter", "--with", "alpha,broken,nowhere,vllm,rag", status=1)
    assert notes.read_text() == "mine"
    notes.unlink()
    notes.parent.rmdir()
    alpha, broken, nowhere, rag, vllm = done["profiles"]
    assert done["torch_version"] == torch
    assert (alpha["place"], alpha["check"]["detail"]) == ("shared", "3 on common 1, None")
    assert (vllm["environment"], vllm["check"]["detail"]) == ("vllm", "3 on common 2, apart")
    assert "common==2.0" in vllm["reason"]
    assert "crashed" in broken["cause"] and "was not installed" in nowhere["cause"]
    assert rag["place"] == "unavailable"

    assert user.run("run", "python", "-c", SHOW).stdout == "1\n"
    assert user.run("run", "--name", "VLLM", "python", "-c", SHOW).stdout == "2\n"
    assert "no environment named" in user.run("run", "--name", "nowhere", "python", status=2).stderr
    assert {"profile-failed", "profile-missing"} <= codes(user, 1)
    for name, place in ("trainready", user.home), ("trainready-vllm", user.home / "named/vllm"):
        python = Path(json.loads((kernels / name / "kernel.json").read_text())["argv"][0])
        assert python == place / "current/bin/python" and python.exists()

    helper = json.loads(verified_environment(Home(user.home)).env[VLLM])
    assert "/named/vllm/" in helper["command"][0] and helper["variables"]["MOOD"] == "apart"

    held = [python, "-c", "import os; print(os.environ['PIP_CONSTRAINT'])"]
    constraints = local_path(user.run(command=held, PIP_CONSTRAINT=None).stdout.strip())
    assert f"torch=={torch}" in constraints.read_text()

    next(user.home.glob("named/vllm/current/lib/*/site-packages/engine.py")).unlink()
    assert "named-environment-broken" in codes(user, 1)
    refused = user.run("install", "--without", "alpha,vllm", status=2)
    assert "trainready install --without alpha,vllm --yes" in refused.stderr
    (overlays := user.home / "manifests").rename(user.folder / "away")
    assert "install --without alpha,broken,nowhere\n" in user.run("plan", "--offline", status=2).stderr
    (user.folder / "away").rename(overlays)
    user.run("install", "--yes", "--no-jupyter", "--without", "alpha,broken,nowhere,vllm")
    assert not [*kernels.iterdir(), *(user.home / "named").iterdir()]
    assert not any(code.startswith(("profile", "named")) for code in codes(user, 0))
    assert VLLM not in verified_environment(Home(user.home)).env


@pytest.mark.slow
@pytest.mark.linux
def test_an_environment_of_the_users_is_neither_taken_over_nor_deleted(offered):
    offered.run("install", "--yes", "--name", "alpha", "--with", "alpha")
    assert offered.json("plan", "--offline", "--with", "alpha")["profiles"][0]["place"] == "shared"
    offered.run("install", "--yes", "--without", "alpha")
    assert [each["name"] for each in offered.json("list")["named"]] == ["alpha"]
