"""`import trainready` in a new process: beside the user's own libraries, and from an environment's wheel."""

import json
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import trainready
from trainready.api import environment, libraries
from trainready.env import runtime_wheel
from trainready.hardware.manifests import load_manifests


def python(code, *options):
    done = subprocess.run([sys.executable, *options, "-c", code], capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def test_importing_loads_no_other_module_and_the_names_load_no_torch():
    code = """
import sys
before = set(sys.modules)
import trainready
print(sorted(set(sys.modules) - before))
from trainready import *
import trainready.cli.app
print("torch" in sys.modules)
"""
    assert python(code) == "['trainready']\nFalse\n"
    assert all(getattr(trainready, name).__name__ == name for name in trainready.__all__)
    assert not hasattr(trainready, "fine_tune")


@pytest.mark.parametrize("function", ["finetune", "accelerate"])
def test_a_missing_library_is_named_with_the_command_that_installs_it(function, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(trainready.TrainreadyError) as caught:
        getattr(trainready, function)("model")
    assert str(caught.value) == (
        f"`trainready.{function}` needs peft, which this Python lacks\n"
        f'hint: {sys.executable} -m pip install "peft>=0.21,<1"'
    )
    (tmp_path / "variables").touch()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    with pytest.raises(trainready.TrainreadyError, match=r"hint: trainready add .peft>=0\.21"):
        getattr(trainready, function)("model")


def test_an_unsupported_version_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "4.57.0")
    with pytest.raises(
        trainready.TrainreadyError, match=r"needs transformers<6,>=5\.\d+, and this Python has 4\.57"
    ):
        trainready.finetune()


def test_the_supported_ranges_are_those_of_the_manifests():
    supported = set(map(Requirement, load_manifests(None).base.packages))
    assert {Requirement(libraries.TRAINING[name]) for name in ("transformers", "peft")} < supported
    assert libraries.MANAGER.keys() < {each.name for each in supported}


@pytest.mark.parametrize("external", [False, True])
def test_features_that_failed_verification_stay_off(external, tmp_path, monkeypatch):
    generation, venv = tmp_path / "home/environments/3", tmp_path / "home/environments/3"
    generation.mkdir(parents=True)
    (tmp_path / "home/.trainready").touch()
    (generation / "environment.json").write_text(json.dumps({"candidate": {"disabled": {"bf16": "absent"}}}))
    (generation / "evidence.json").write_text(json.dumps({"switched_off": {"triton": "wrong"}}))
    monkeypatch.setenv("TRAINREADY_HOME", str(tmp_path / ("home" if external else "elsewhere")))
    if external:
        venv = tmp_path / "mine"
        (generation / "place").write_text(str(venv))
    assert environment.disabled_features() == {}
    monkeypatch.setattr(sys, "prefix", str(venv))
    monkeypatch.setattr(
        environment, "__file__", str(venv / "lib/site-packages/trainready/api/environment.py")
    )
    assert environment.disabled_features() == {"bf16": "absent", "triton": "wrong"}


@pytest.mark.slow
def test_the_environments_wheel_trains_without_the_managers_other_dependencies(tmp_path, tiny_model):
    runtime_wheel.write_wheel(tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    site_packages = Path(metadata.distribution("torch").locate_file(""))
    code = f"""
import sys
sys.path += [{str(tmp_path / "site")!r}, {str(site_packages)!r}]
sys.modules.update(dict.fromkeys(["uv", "tomli_w", "pynvml", "kernels", "bitsandbytes"]))
import trainready
rows, output = [{{"prompt": "1+1", "completion": "2"}}], {str(tmp_path / "run")!r}
result = trainready.finetune({str(tiny_model)!r}, rows, output, max_steps=1, progress=False)
print(result.status, trainready.__file__)
"""
    # -S leaves out the .pth file that points at the checkout.
    assert f"finished {tmp_path / 'site/trainready/__init__.py'}" in python(code, "-I", "-S")
