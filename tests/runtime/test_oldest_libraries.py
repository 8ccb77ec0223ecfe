"""The Python API runs on the user's own libraries, which may be the oldest that the manifest allows."""

import os
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from trainready.hardware.manifests import load_manifests

CHECK = """
import pkgutil, transformers
from trainready_runtime.backends import family_check
from trainready_runtime.models import families, tiny

print(transformers.__version__)
for module in pkgutil.iter_modules(families.__path__):
    if family := families.family_of(module.name):
        config = tiny.tiny_config(module.name, next(iter(family.tiny.values())), {})
        mismatch = family_check.find_mismatch(config)
        print(module.name, mismatch or (family.tiny_image and family_check.find_image_mismatch(config)))
"""


@pytest.mark.slow
def test_every_family_keeps_its_fast_path_with_the_oldest_transformers(tmp_path):
    ranges = {each.name: each.specifier for each in map(Requirement, load_manifests().base.packages)}
    oldest = next(each.version for each in ranges["transformers"] if each.operator == ">=")
    install = [find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable, "--target", tmp_path]
    subprocess.run([*install, f"transformers=={oldest}"], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", CHECK], env=environment, text=True)
    version, *lines = output.splitlines()
    assert version.startswith(oldest) and "qwen3_5_text None" in lines
    assert [line for line in lines if not line.endswith(" None")] == []
