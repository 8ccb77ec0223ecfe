"""Ways to break a real environment of ours, with real pip and uv."""

import base64
import hashlib
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

from msgspec.structs import replace

from tests.support.cli import overwrite
from tests.support.indexes import Package
from trainready.packages.lock import lockfile
from trainready.packages.sources.files import File

UV = Path(sys.executable).with_name("uv")


class Wheel(Package):
    """With hashes and sizes in its RECORD, as real ones have."""

    def wheel(self):
        with zipfile.ZipFile(io.BytesIO(super().wheel())) as plain:
            files = {name: plain.read(name) for name in plain.namelist()}
        record = f"{self.stem}.dist-info/RECORD"
        del files[record]
        rows = [f"{name},sha256={digest(content)},{len(content)}\n" for name, content in files.items()]
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, text in (files | {record: "".join([*rows, f"{record},,\n"])}).items():
                archive.writestr(zipfile.ZipInfo(name), text)
        return content.getvalue()


def digest(content):
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def tiny(name, version="1.0", requires=(), text="VALUE = 1\n", **options):
    return Wheel(name, version, list(requires), {f"{name.replace('-', '_')}/__init__.py": text}, **options)


def findings(user, *arguments, status=1, **options):
    """The errors and warnings."""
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
    """As from an editor's terminal, where nothing holds torch."""
    offline = ["--no-index", "--find-links", user.folder / "wheels"] * (verb == "install")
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
    return Wheel("torch", version, list(requires), {"torch/__init__.py": "", "torch/version.py": text})


def nccl(major):
    return Wheel(f"nvidia-nccl-cu{major}", "2.0", files={"nvidia/nccl/lib/libnccl.so.2": "elf" * major})


def second_triton():
    return Wheel("triton-rocm", "3.5.0", files={"triton/__init__.py": "BACKEND = 'hip'\n"})


def broken_flash_attn():
    return tiny("flash-attn", "2.8.3", text="raise ImportError('flash_attn_2_cuda.so: undefined symbol')\n")


def torchvision_for_another_torch():
    return tiny("torchvision", "0.20.1", ["torch==2.5.1"])


def torch_with_its_dependencies(user):
    wheels(user, nccl(12), torch("2.5.1+cu124", ["nvidia-nccl-cu12"], cuda="12.4"))
    uv(user, "install", "torch==2.5.1+cu124")


def truncate(path):
    overwrite(path, path.read_text(errors="replace")[:100])


def corrupt_in_place(path):
    """Only for a tiny package's file: it writes through the link, into uv's cache."""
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


def make_it_wait(user):
    """As an install leaves it that is stopped before its smoke fine-tune."""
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
