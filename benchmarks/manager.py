"""Measures the manager beside bare Python and bare uv, in one run. It installs into a temporary folder.

    python -m benchmarks.manager [--rounds N]

Linux and macOS only. The user's pip and uv settings apply, as in any install.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace
from uv import find_uv_bin

from ci.loopback import serve
from trainready.packages.lock import lockfile
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.network import local_path

REPOSITORY = Path(__file__).parents[1]
LINE_BITS_PER_SECOND = 200e6
# Builds a generation from a lock as `install` does, and stops short of verification.
ASSEMBLE = """
import resource, sys, time
from pathlib import Path
from trainready.cli.render.progress import ConsoleReporter
from trainready.core.home import Home
from trainready.env.build.context import InstallContext
from trainready.env.store import state
from trainready.hardware.manifests import load_manifests
from trainready.hardware.detect import detect
from trainready.env.build.assemble import assemble
from trainready.env.store.generation import Generation
from trainready.packages.lock import lockfile
from trainready.hardware.probe import take_snapshot

original, home = Generation(Path(sys.argv[1])), Home.locate()
record = original.record()
with state.exclusive(home):
    context = InstallContext(home, detect(take_snapshot(), load_manifests()), ConsoleReporter(home.log))
    python = context.pythons.choose([record.python], record.candidate)
    assemble(context, context.sized(lockfile.read(Path(sys.argv[2]))), python, record)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""

Command = Sequence[str | Path]


def run(command: Command, **variables: str | Path) -> str:
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, check=False, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout


def medians(
    rounds: int, *actions: Callable[[], object], between: Callable[[], object] = tuple
) -> list[float]:
    """Returns each action's median seconds. They take turns, so a change in load affects all alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, taken in zip(actions, times, strict=True):
            between()
            started = time.perf_counter()
            action()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken) for taken in times]


def report(what: str, detail: str, value: float, target: float, unit: str) -> None:
    verdict = "met" if value <= target else "MISSED"
    print(f"{what:<34}{value:6.2f}{unit:<4} target {target:g}{unit:<4} {verdict:<7}{detail}", flush=True)


def many_gpus(count: int, folder: Path) -> Path:
    """Writes the snapshot of a machine with `count` copies of one Radeon, and returns its path."""
    snapshot = json.loads((REPOSITORY / "tests/machines/amd/rx6900xt-linux-nixos.json").read_text())
    files = snapshot["files"]
    gpu_files = {path: text for path, text in files.items() if "/nodes/1/" in path or "0000:2f:00.0" in path}
    for number in range(2, count + 1):
        for path, text in gpu_files.items():
            copy = path.replace("/nodes/1/", f"/nodes/{number}/").replace("0000:2f:", f"{number:04x}:2f:")
            moved = text.replace("domain 0", f"domain {number}")
            files[copy] = moved.replace("unique_id 181", f"unique_id {number}")
    (folder / f"{count}.json").write_text(json.dumps(snapshot))
    return folder / f"{count}.json"


def benchmark(folder: Path, rounds: int) -> None:
    home = folder / "home"
    os.environ.update(TRAINREADY_HOME=str(home), TRAINREADY_BIN_DIR=str(folder))
    os.environ.pop("UV_CACHE_DIR", None)
    installer: Command = ["sh", REPOSITORY / "install.sh", "--yes", "--json"]
    evidence = json.loads(run(installer))["evidence"]
    report("smoke test, cold", f"on {evidence['device']}", evidence["seconds"], 30, " s")

    launcher, python = folder / "trainready", next(home.glob("managers/*/bin/python"))
    plan: Command = [launcher, "plan", "--offline"]
    one, many = many_gpus(1, folder), many_gpus(64, folder)
    commands: list[Command] = [[python, "-c", "pass"], [launcher, "--help"], plan]
    commands += [[*plan, "--machine", one], [*plan, "--machine", many]]
    bare, usage, planned, one_gpu, many_gpu = medians(10 * rounds, *(partial(run, each) for each in commands))
    report("--help", f"{usage * 1e3:.0f} ms, python -c pass {bare * 1e3:.1f} ms", usage / bare, 20, "x")
    report("plan --offline", f"{planned * 1e3:.0f} ms", planned / bare, 25, "x")
    report(
        "plan, 64 GPUs against one",
        f"{many_gpu * 1e3:.0f} ms, {one_gpu * 1e3:.0f} ms",
        many_gpu / one_gpu,
        2,
        "x",
    )
    report("installer again, nothing changed", "", medians(rounds, lambda: run(installer))[0], 2, " s")

    environment = (home / "current").resolve()
    lock = lockfile.read(environment / "pylock.toml")
    compare_installs("from its own sources", lock, python, environment, rounds)
    (folder / "served").mkdir()
    for file in lock.files:
        wheel = local_path(file.url) or home / "wheelhouse" / file.filename
        (folder / "served" / file.filename).symlink_to(wheel)
    with serve(folder / "served", bytes_per_second=LINE_BITS_PER_SECOND / 8) as server:
        files = tuple(replace(file, url=f"{server.url}/{quote(file.filename)}") for file in lock.files)
        line = f"at {LINE_BITS_PER_SECOND / 1e6:.0f} Mbit/s"
        compare_installs(line, replace(lock, files=files), python, environment, rounds)


def compare_installs(title: str, lock: Lock, python: Path, environment: Path, rounds: int) -> None:
    """Times an install of the lock into an empty home, by trainready and by bare uv."""
    fresh, lock_file = environment.parents[2] / "fresh", environment.parents[2] / "pylock.toml"
    lock_file.write_text(lockfile.dumps(lock))
    peaks: list[int] = []

    def with_trainready() -> None:
        peaks.append(int(run([python, "-I", "-c", ASSEMBLE, environment, lock_file], TRAINREADY_HOME=fresh)))

    def with_uv() -> None:
        uv: Command = [find_uv_bin(), "--no-config", "--cache-dir", fresh / "cache"]
        run([*uv, "venv", "--python", environment / "bin/python", fresh / "venv"])
        run([*uv, "pip", "sync", "--python", fresh / "venv", lock_file])

    def clear() -> None:
        shutil.rmtree(fresh, ignore_errors=True)
        os.sync()

    ours, theirs = medians(rounds, with_trainready, with_uv, between=clear)
    report(f"cold install {title}", f"{ours:.1f} s, bare uv {theirs:.1f} s", ours / theirs, 1.15, "x")
    report("  the manager's peak memory", "", max(peaks) / 1e6, 100, " MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as temporary:
        benchmark(Path(temporary), parser.parse_args().rounds)
