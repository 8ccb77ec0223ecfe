"""Installs one 200 MB wheel from a loopback server, with trainready's downloader and with bare uv.

python -m benchmarks.downloads [--rounds N]
"""

from __future__ import annotations

import argparse
import hashlib
import random
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from benchmarks.manager import LINE_BITS_PER_SECOND, medians, report
from ci.loopback import serve
from trainready.core.home import Home, python_in
from trainready.core.reporter import Reporter
from trainready.env.build.context import InstallContext
from trainready.env.build.unpack import unpack
from trainready.hardware.detect import detect
from trainready.hardware.manifests import load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.packages.lock import lockfile
from trainready.packages.sources.files import File

NAME, MEGABYTES = "large-1.0-py3-none-any.whl", 200


def write_wheel(path: Path) -> str:
    """Writes a wheel of random bytes, and returns its SHA-256."""
    generator = random.Random(1)
    with zipfile.ZipFile(path, "w") as wheel:
        for number in range(MEGABYTES // 10):
            wheel.writestr(f"large/{number}.bin", generator.randbytes(10**7))
        wheel.writestr("large-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: large\nVersion: 1.0\n")
        wheel.writestr("large-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("large-1.0.dist-info/RECORD", "")
    return hashlib.sha256(path.read_bytes()).hexdigest()


class Comparison:
    """Installs the wheel both ways, into a virtual environment that is made anew each time."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.home = folder, Home(folder / "home")
        self.sha256, self.size = write_wheel(folder / NAME), (folder / NAME).stat().st_size
        self.machine = detect(take_snapshot(), load_manifests())
        self.uv = [find_uv_bin(), "--quiet", "--no-config", "--cache-dir", str(self.home.cache)]
        self.venv = self.home.root / "venv"

    def reset(self) -> None:
        shutil.rmtree(self.home.root, ignore_errors=True)
        subprocess.run([*self.uv, "venv", "--python", "3", str(self.venv)], check=True)

    def lock(self, url: str) -> lockfile.Lock:
        banner = subprocess.check_output([python_in(self.venv), "-V"], text=True)  # Python 3.12.1
        version = banner.split()[1].rpartition(".")[0]
        return lockfile.Lock(version, (File("large", "1.0", f"{url}/{NAME}", self.sha256, self.size),))

    def ours(self, lock: lockfile.Lock) -> None:
        unpack(InstallContext(self.home, self.machine, Reporter()), python_in(self.venv), lock)

    def theirs(self, lock: lockfile.Lock) -> bool:
        """Installs with bare uv, and returns whether that succeeded."""
        (self.folder / "pylock.toml").write_text(lockfile.dumps(lock))
        command = [*self.uv, "pip", "sync", "--python", str(self.venv), str(self.folder / "pylock.toml")]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def with_dropped_connections(self) -> None:
        with serve(self.folder, cut_after=2 * 10**6) as server:
            self.reset()
            lock = self.lock(server.url)
            self.ours(lock)
            fetched = server.sent.pop(NAME) / self.size
            self.reset()
            theirs = "finished" if self.theirs(lock) else "gave up"
            report(
                "fetched, cut every 2 MB",
                f"uv {theirs} after {server.sent[NAME] / 1e6:.0f} MB",
                fetched,
                1.1,
                "x",
            )

    def with_a_stable_connection(self, title: str, rounds: int, **behaviour: Any) -> None:
        with serve(self.folder, **behaviour) as server:
            self.reset()
            lock = self.lock(server.url)
            if not self.theirs(lock):
                raise SystemExit("uv failed on a stable connection")
            ours, theirs = medians(
                rounds, lambda: self.ours(lock), lambda: self.theirs(lock), between=self.reset
            )
        report(f"time, clean, {title}", f"{ours:.2f} s, uv {theirs:.2f} s", ours / theirs, 1.15, "x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as temporary:
        comparison = Comparison(Path(temporary))
        comparison.with_dropped_connections()
        comparison.with_a_stable_connection(
            f"{LINE_BITS_PER_SECOND / 1e6:.0f} Mbit/s", rounds, bytes_per_second=LINE_BITS_PER_SECOND / 8
        )
        comparison.with_a_stable_connection("unthrottled", rounds)
