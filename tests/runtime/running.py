"""Starts the runtime as the manager does, and reads its events."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.cli import REPOSITORY

DEVICE = os.environ.get("TRAINREADY_TEST_DEVICE", "cpu")
COMMAND = [sys.executable, "-m", "trainready_runtime", "verify"]


def job(**changes):
    return json.dumps({"format": 1, "device": DEVICE, "archs": [], "model": None, "disabled": {}, **changes})


@dataclass
class Run:
    status: int
    events: list
    stderr: str

    def of_kind(self, kind):
        return [event for event in self.events if event["event"] == kind]

    @property
    def outcome(self):
        assert self.events[-1]["event"] == "finished", self.stderr
        return self.events[-1]

    @property
    def checks(self):
        return {event["name"]: event for event in self.of_kind("check_finished")}

    @property
    def facts(self):
        return {name: value for event in self.of_kind("facts") for name, value in event["facts"].items()}

    @property
    def plan(self):
        return self.of_kind("planned")[0]["plan"]

    @property
    def notices(self):
        return [event["message"] for event in self.of_kind("notice")]

    @property
    def switched_off(self):
        return {event["feature"]: event["reason"] for event in self.of_kind("switched_off")}

    def with_status(self, status):
        return [name for name, check in self.checks.items() if check["status"] == status]


def run_runtime(*faults, env=None, cwd=None, stdin=None, **changes):
    command = [sys.executable, str(Path(__file__).with_name("faults.py")), *faults] if faults else COMMAND
    done = subprocess.run(
        command,
        input=job(**changes) if stdin is None else stdin,
        capture_output=True,
        text=True,
        # Without bytecode, every run would compile torch and transformers anew.
        env={**os.environ, "PYTHONDONTWRITEBYTECODE": "", **(env or {})},
        cwd=cwd,
        timeout=600,
        check=False,
    )
    return Run(done.returncode, events_in(done.stdout), done.stderr)


def events_in(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


@contextmanager
def warm_runtime(folder):
    """Yields a `run_runtime` that imports torch only once, for faults that come after the imports."""

    def run(*faults, **changes):
        for name, text in {"stdin": job(**changes), "stdout": "", "stderr": ""}.items():
            (folder / name).write_text(text)
        print(json.dumps([faults, str(folder)]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return Run(status, events_in((folder / "stdout").read_text()), (folder / "stderr").read_text())

    if DEVICE != "cpu" or sys.platform != "linux":  # only there is a fork safe
        yield run_runtime
        return
    command, pipe = [sys.executable, "-m", "tests.runtime.warm"], subprocess.PIPE
    with subprocess.Popen(command, cwd=REPOSITORY, stdin=pipe, stdout=pipe, text=True) as server:
        yield run
