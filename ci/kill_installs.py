"""Kills installs and repairs at random moments, and checks that none costs the user anything.

    python ci/kill_installs.py [--rounds 50] [--seed 1]

It installs into TRAINREADY_HOME if that is set, and otherwise into a temporary folder. Linux and macOS only.
"""

from __future__ import annotations

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TRAINREADY = [sys.executable, "-m", "trainready"]
JOBS = {"install": ["install", "--yes", "--force"], "repair": ["doctor", "--fix", "--yes"]}
FINISH = {"install": ["install", "--yes"], "repair": JOBS["repair"]}
COMPUTE = "import torch; x = torch.ones(2, requires_grad=True); (x @ x).backward(); assert x.grad.sum() == 4"


def require(*arguments: str) -> None:
    """Runs trainready, and exits if it fails."""
    done = subprocess.run(
        [*TRAINREADY, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    if done.returncode:
        sys.exit(f"`trainready {' '.join(arguments)}` failed:\n{done.stdout}{done.stderr}")


def damage(home: Path) -> None:
    """Gives `doctor` something to repair. torch goes on working, so any failure comes from the kill."""
    next(home.glob("current/lib/*/site-packages/torch/include/ATen/ATen.h")).unlink()


def kill_after(job: str, seconds: float, *, with_children: bool) -> bool:
    """Starts the job and kills it after `seconds`. Returns False if it had already finished.

    Killing the manager without its children leaves uv or the runtime at work.
    """
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [*TRAINREADY, *JOBS[job]], stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
    ) as child:
        with suppress(subprocess.TimeoutExpired):
            if child.wait(seconds):
                sys.exit(f"the {job} failed by itself")
            return False
        kill = os.killpg if with_children else os.kill
        kill(child.pid, signal.SIGKILL)
    return True


def main(home: Path, rounds: int, seed: int) -> None:
    generator = random.Random(seed)
    os.environ["TRAINREADY_HOME"] = str(home)
    require(*FINISH["install"])
    started = time.monotonic()
    require(*JOBS["install"])
    duration, killed = time.monotonic() - started, 0
    while killed < rounds:
        job = list(JOBS)[killed % 2]
        if job == "repair":
            damage(home)
        # Kill more often early, when files are written, than during the smoke test.
        moment = duration * generator.random() ** 1.5
        if not kill_after(job, moment, with_children=generator.random() < 0.5):
            duration = moment
            continue
        killed += 1
        require("run", "--", "python", "-c", COMPUTE)
        require(*FINISH[job])
        require("doctor")
        print(
            f"{killed}: {job} killed at {moment:.1f} s; torch still worked, and the next run finished",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(os.environ.get("TRAINREADY_HOME", folder)), options.rounds, options.seed)
