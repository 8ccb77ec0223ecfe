"""Builds a release: the wheel, both install scripts stamped with its address and hash, and SHA256SUMS."""

from __future__ import annotations

import argparse
import hashlib
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

REPOSITORY = Path(__file__).resolve().parents[1]
SCRIPTS = ("install.sh", "install.ps1")
# An allowlist, because a denylist is easy to get wrong: PowerShell ends strings at curly quotes.
PLAIN_URL = re.compile(r"https?://[A-Za-z0-9.-]+(:[0-9]+)?(/[A-Za-z0-9._~%+-]*)*")


class ReleaseError(Exception):
    pass


def base_url(text: str) -> str:
    if not PLAIN_URL.fullmatch(text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a plain http(s) URL: its path may hold only letters, digits and ._~%+-/"
        )
    return text.rstrip("/")


def build_wheel() -> tuple[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        command = [find_uv_bin(), "build", "--quiet", "--wheel", "--out-dir", folder, str(REPOSITORY)]
        if subprocess.run(command, check=False).returncode:
            raise ReleaseError("the wheel could not be built")
        (wheel,) = Path(folder).glob("*.whl")
        return wheel.name, wheel.read_bytes()


def stamped(script: Path, url: str, sha256: str) -> bytes:
    """Returns the install script with the wheel's URL and hash filled in."""
    content = script.read_bytes()  # as bytes, so that Windows adds no carriage returns
    for name, value in (("RELEASE_URL", url), ("RELEASE_SHA256", sha256)):
        blank = f"{name}=''".encode()
        count = content.count(blank)
        if count != 1:
            raise ReleaseError(f"{script.name} cannot be stamped: it has {name}='' {count} times, not once")
        content = content.replace(blank, f"{name}='{value}'".encode())
    return content


def release_files(url: str) -> dict[str, bytes]:
    wheel_name, wheel = build_wheel()
    wheel_hash = hashlib.sha256(wheel).hexdigest()
    files = {name: stamped(REPOSITORY / name, f"{url}/{wheel_name}", wheel_hash) for name in SCRIPTS}
    files[wheel_name] = wheel
    sums = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items())
    return files | {"SHA256SUMS": sums.encode()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--base-url", required=True, type=base_url, metavar="URL", help="where they are served"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--tag", help="refuse to build unless this is `v` and the version")
    arguments = parser.parse_args()
    output: Path = arguments.output
    version = runpy.run_path(str(REPOSITORY / "src/trainready/__init__.py"))["__version__"]
    if arguments.tag not in (None, f"v{version}"):
        parser.error(f"the tag is {arguments.tag!r}, but the version is {version}: tag it v{version}")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        parser.error(f"{output} is not an empty folder")  # its other files would be published too
    try:
        files = release_files(arguments.base_url)
        output.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (output / name).write_bytes(content)
    except (ReleaseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(files["SHA256SUMS"].decode(), end="")
    return 0


if __name__ == "__main__":
    sys.exit(main())
