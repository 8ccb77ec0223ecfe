"""Ways to break an environment of ours, with real pip and uv."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from tests.support.cli import overwrite
from tests.support.indexes import Package
from tests.support.tiny_stack import library
from trainready.packages.lock import lockfile
from trainready.packages.sources.files import File

UV = Path(sys.executable).with_name("uv")


def findings(user, *arguments, status=1, **options):
    """Runs `doctor`, and returns its errors and warnings."""
    found = user.json("doctor", *arguments, status=status, **options)["findings"]
    return [each for each in found if each["severity"] != "info"]


def codes(found):
    return {each["code"]: each["severity"] for each in found}


def messages(found):
    return "\n".join(each["message"] for each in found)


def wheels(user, *packages):
    return [package.write(user.folder / "wheels") for package in packages]


def _run(user, *command):
    done = subprocess.run(command, env=user.env, cwd=user.folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def uv(user, verb, *arguments):
    """Runs `uv pip` as from an editor's terminal, where no constraints pin torch."""
    offline = ["--no-index", "--find-links", user.folder / "wheels"] if verb == "install" else []
    _run(user, UV, "pip", verb, "--python", user.home / "current/bin/python", *offline, *arguments)


def install(user, *packages):
    uv(user, "install", "--no-deps", *wheels(user, *packages))


def pip_install(user, *packages):
    _run(
        user, user.home / "current/bin/python", "-m", "pip", "install", "--no-deps", *wheels(user, *packages)
    )


def record(user):
    return json.loads((user.environment(1) / "environment.json").read_text())


def planned_torch(user):
    return record(user)["installed"]["torch"]


def torch(version, requires=(), cuda=None):
    text = f"__version__ = {version!r}\ncuda = {cuda!r}\nhip = None\n"
    return Package("torch", version, list(requires), {"torch/__init__.py": "", "torch/version.py": text})


def nccl(major):
    return Package(f"nvidia-nccl-cu{major}", "2.0", files={"nvidia/nccl/lib/libnccl.so.2": "elf" * major})


def second_triton():
    return Package("triton-rocm", "3.5.0", files={"triton/__init__.py": "BACKEND = 'hip'\n"})


def broken_flash_attn():
    return library(
        "flash-attn", "2.8.3", text="raise ImportError('flash_attn_2_cuda.so: undefined symbol')\n"
    )


def torchvision_for_another_torch():
    return library("torchvision", "0.20.1", ["torch==2.5.1"])


def torch_with_its_dependencies(user):
    wheels(user, nccl(12), torch("2.5.1+cu124", ["nvidia-nccl-cu12"], cuda="12.4"))
    uv(user, "install", "torch==2.5.1+cu124")


def truncate(path):
    overwrite(path, path.read_text(errors="replace")[:100])


def corrupt_in_place(path):
    """Writes through the hard link, and so into uv's cache too. Never use it on a real package."""
    assert path.stat().st_nlink > 1
    with path.open("r+b") as file:
        file.write(b"#")


def lose_python(user):
    python = user.environment(1) / "bin/python"
    python.unlink()
    python.symlink_to(user.folder / "removed/python3")


def stale_triton_cache(user):
    module = user.environment(1) / "cache/triton/KEY/cuda_utils.cpython-38-x86_64-linux-gnu.so"
    module.parent.mkdir(parents=True)
    module.touch()
    return module


def leave_unverified(user):
    """Leaves the home as an install does that is stopped before its smoke fine-tune."""
    for path in (user.home / "state.json", user.home / "current", user.environment(1) / "evidence.json"):
        path.unlink()
    (user.environment(1) / "waiting").touch()


def add_to_lock(user, package, url):
    """Makes a tiny package one of the environment's own."""
    path = user.environment(1) / "pylock.toml"
    lock, content = lockfile.read(path), package.wheel()
    sha256 = hashlib.sha256(content).hexdigest()
    file = File(name=package.name, version=package.version, url=url, sha256=sha256, size=len(content))
    path.write_text(lockfile.dumps(replace(lock, files=(*lock.files, file))))
