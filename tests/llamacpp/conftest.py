import os
import shutil

import pytest

from tests.llamacpp.parts import Bench
from trainready.core.home import Home
from trainready.hardware.manifests import load_manifests


@pytest.fixture
def light(user, template):
    """A verified home without its packages: verifying llama.cpp needs none of them."""
    shutil.copytree(template.home, user.home, symlinks=True, ignore=shutil.ignore_patterns("site-packages"))
    (user.home / "current").unlink()
    (user.home / "current").symlink_to(user.environment(1))
    (user.environment(1) / template.site_packages(1).relative_to(template.environment(1))).mkdir()
    user.env["UV_CACHE_DIR"] = template.env["UV_CACHE_DIR"]
    return user


@pytest.fixture
def bench(light, monkeypatch):
    for name in os.environ.keys() - light.env.keys():
        monkeypatch.delenv(name)
    for name, value in light.env.items():
        monkeypatch.setenv(name, value)
    return Bench(Home(light.home), light.folder / "mirror", load_manifests())
