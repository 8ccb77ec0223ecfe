"""The running manager as a wheel again. No index has it, so it is made from its own files."""

from __future__ import annotations

import hashlib
import zipfile
from importlib import metadata
from pathlib import Path

from trainready import __version__
from trainready.bundle.layout import SCRIPTS
from trainready.env.inspect.integrity import record_hash
from trainready.env.runtime_wheel import package_files, runtime_files
from trainready.hardware.manifests import built_in_folder
from trainready.matrix.evidence_files import packaged_folder

PACKAGE = Path(__file__).parents[1]


def script(name: str) -> bytes:
    packaged = PACKAGE / "_scripts"
    return ((packaged if packaged.is_dir() else PACKAGE.parents[1]) / name).read_bytes()


def requirements() -> list[str]:
    """With this very uv: each release knows its own Pythons, and the bundle holds one of this one's."""
    return [*(metadata.requires("trainready") or ()), f"uv=={metadata.version('uv')}"]


def write_wheel(folder: Path) -> Path:
    info, installed = f"trainready-{__version__}.dist-info", metadata.distribution("trainready")
    files = package_files(PACKAGE) | runtime_files()
    # In a checkout these lie outside the package.
    files |= {f"trainready/_scripts/{name}": script(name) for name in SCRIPTS}
    for path in built_in_folder().glob("*.toml"):
        files[f"trainready/_manifests/{path.name}"] = path.read_bytes()
    for path in (records := packaged_folder().parent).rglob("*.json"):
        files[f"trainready/_ci/{path.relative_to(records).as_posix()}"] = path.read_bytes()
    # Not the rest: direct_url.json says where it came from, perhaps with a login.
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(name):
            files[f"{info}/{name}"] = text.encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    rows = [
        f"{name},{record_hash(hashlib.sha256(data).digest())},{len(data)}\n" for name, data in files.items()
    ]
    files[f"{info}/RECORD"] = "".join([*sorted(rows), f"{info}/RECORD,,\n"]).encode()
    path = folder / f"trainready-{__version__}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in sorted(files.items()):
            wheel.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return path
