"""Packages the runtime, the kernels and the Python API, which ship inside the manager, for an environment."""

from __future__ import annotations

import hashlib
import importlib.util
from functools import cache
from pathlib import Path

from trainready import __version__
from trainready.core import wheels
from trainready.env.store.generation import Generation
from trainready.packages.sources.files import File
from trainready_runtime.core.protocol import PYTHON_FLAGS
from trainready_runtime.core.storage import staged_directory

PACKAGES = ("trainready_runtime", "trainready_kernels")
# What `import trainready` needs of the manager. It goes into the same wheel, under the runtime's name.
API_PARTS = ("__init__.py", "py.typed", "api", "core", "evaluation", "train")
NAME = "trainready-runtime"
STARTUP = (
    b"import trainready_runtime.startup as startup; "
    b"startup.prepare(startup.__file__[: -len('/trainready_runtime/startup.py')])\n"
)
# The environment's .pth file has already imported the installed runtime, so that copy is unloaded first.
RUN_FROM_FOLDER = (
    "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); "
    "[sys.modules.pop(name) for name in list(sys.modules) if name.startswith('trainready_runtime')]; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def package_files(folder: Path) -> dict[str, bytes]:
    """Returns the content of each file in a package, by its path in a wheel."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder.parent).as_posix(): path.read_bytes() for path in paths}


@cache
def runtime_files() -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for name in PACKAGES:
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin, f"{name} ships with the manager"
        files |= package_files(Path(spec.origin).parent)
    manager = package_files(Path(__file__).parents[1])
    return files | {name: code for name, code in manager.items() if name.split("/")[1] in API_PARTS}


def content_hash(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()[:12]


def runtime_hash() -> str:
    return content_hash(runtime_files())


def kernels_hash() -> str:
    files = {name: code for name, code in runtime_files().items() if name.startswith("trainready_kernels")}
    return content_hash(files)


def write_wheel(folder: Path) -> File:
    """Packs the runtime's files, with the `.pth` file that sets the environment's variables."""
    version = f"{__version__}+h{runtime_hash()}"
    files = runtime_files() | {"trainready_runtime.pth": STARTUP}
    metadata = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {version}\n"
    path = wheels.write_wheel(folder, "trainready_runtime", version, files, {"METADATA": metadata.encode()})
    return File(NAME, version, path.as_uri())


def write_folder(folder: Path) -> None:
    """Copies the runtime into a folder, from which an environment can run it without installing it."""
    for name, content in runtime_files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def runtime_command(generation: Generation, module: str = "trainready_runtime") -> tuple[str, ...]:
    """Returns the command that starts this release's runtime, even if another release is installed there."""
    python = (str(generation.python), *PYTHON_FLAGS)
    if generation.record().runtime == runtime_hash():
        return (*python, "-m", module)
    folder = generation.folder / "runtimes" / runtime_hash()
    if not folder.is_dir():
        with staged_directory(folder, concurrent=True) as staging:
            write_folder(staging)
    return (*python, "-c", RUN_FROM_FOLDER, str(folder), module)
