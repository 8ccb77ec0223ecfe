"""Packs the running manager into a wheel, since no index has it."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

from trainready import __version__
from trainready.bundle.layout import SCRIPTS
from trainready.core import wheels
from trainready.env.runtime_wheel import package_files, runtime_files
from trainready.hardware.manifests import built_in_folder
from trainready.matrix.evidence_files import packaged_folder

PACKAGE = Path(__file__).parents[1]


def script(name: str) -> bytes:
    """Returns an install script, from the installed package or from the checkout."""
    packaged = PACKAGE / "_scripts"
    return ((packaged if packaged.is_dir() else PACKAGE.parents[1]) / name).read_bytes()


def requirements() -> list[str]:
    """Returns the manager's requirements, with uv pinned to the release that knows the bundled Python."""
    return [*(metadata.requires("trainready") or ()), f"uv=={metadata.version('uv')}"]


def write_wheel(folder: Path) -> Path:
    files = package_files(PACKAGE) | runtime_files()
    # In a checkout these lie outside the package.
    files |= {f"trainready/_scripts/{name}": script(name) for name in SCRIPTS}
    for path in built_in_folder().glob("*.toml"):
        files[f"trainready/_manifests/{path.name}"] = path.read_bytes()
    records = packaged_folder().parent
    for path in records.rglob("*.json"):
        files[f"trainready/_ci/{path.relative_to(records).as_posix()}"] = path.read_bytes()
    installed = metadata.distribution("trainready")
    # Only these: direct_url.json says where the manager came from, perhaps with a password.
    texts = {name: installed.read_text(name) for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")}
    dist_info = {name: text.encode() for name, text in texts.items() if text}
    return wheels.write_wheel(folder, "trainready", __version__, files, dist_info)
