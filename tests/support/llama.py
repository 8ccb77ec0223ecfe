"""A real llama.cpp for the tests. `.ci/run` installs conda-forge's."""

import hashlib
import os
import shutil
import tarfile
from pathlib import Path

import msgspec
import pytest

from tests.support.cli import REPOSITORY
from trainready.hardware.manifests import load_manifests
from trainready.llamacpp.build import PROGRAMS, LlamaCpp


def real_llama():
    server = shutil.which("llama-server", path=REPOSITORY / ".test/llama-server/bin")
    server = server or shutil.which("llama-server")
    if not server:
        pytest.skip("needs llama.cpp: put `llama-server` on PATH, or run .ci/run")
    return LlamaCpp(folder=str(Path(server).parent), origin="path")


def put_on_path(user):
    """Puts llama.cpp on the user's PATH, so the first command that needs it verifies and adopts it."""
    user.env["PATH"] = os.pathsep.join([real_llama().folder, user.env["PATH"]])
    return user


def publish_as_prebuilt(user):
    """Puts llama.cpp on the user's mirror as the CPU archive, and its hash into the user's manifests."""
    manifests, real = load_manifests(), real_llama()
    release, asset = manifests.llama[0], next(row for row in manifests.llama_asset if row.id == "linux-cpu")
    url = f"{release.assets}/{asset.file}".replace("{tag}", release.id)
    archive = Path(user.env["TRAINREADY_MIRROR"], url.partition("://")[2])
    archive.parent.mkdir(parents=True)
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name in PROGRAMS:
            tar.add(real.program(name), f"llama/{name}")
    row = msgspec.to_builtins(asset) | {"sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
    row = {name: value for name, value in row.items() if value is not None}
    (user.home / "manifests").mkdir()
    (user.home / "manifests/llama.toml").write_bytes(msgspec.toml.encode({"format": 1, "llama_asset": [row]}))
    user.env["LD_LIBRARY_PATH"] = str(Path(real.folder).with_name("lib"))  # too large for the archive
