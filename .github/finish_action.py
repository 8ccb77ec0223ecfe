"""Finishes action.yml on any system: adds packages, verifies, and sets variables for later steps.

The manager's Python runs it, after the install.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path

from trainready.core.home import Home
from trainready.selfinstall import launcher
from trainready_runtime.startup import PREPARED

TRAINREADY = (sys.executable, "-I", "-X", "utf8", "-m", "trainready")
EMPTY_MEANS_UNSET = ("PYTHONHOME", "PYTHONPATH", "LD_LIBRARY_PATH")


def append(file: str, lines: Iterable[object]) -> None:
    with Path(os.environ[file]).open("a", encoding="utf-8", newline="\n") as stream:
        stream.writelines(f"{line}\n" for line in lines)


def assign(file: str, values: Mapping[str, object]) -> None:
    end = uuid.uuid4().hex  # so that no value can end early, and begin another
    append(file, (f"{name}<<{end}\n{value}\n{end}" for name, value in values.items()))


def job_variables(wanted: Mapping[str, str], unset: Iterable[str]) -> dict[str, str]:
    """Returns the variables to set for later steps.

    A step cannot unset a variable of its job, and an empty CUDA_VISIBLE_DEVICES would hide every GPU.
    """
    variables = {name: value for name, value in wanted.items() if name != "PATH"}
    for name in unset:
        if name in EMPTY_MEANS_UNSET:
            variables[name] = ""
        elif name in os.environ:
            print(f"::warning::The plan needs {name} unset: take it out of the job, or use `trainready run`")
            variables.pop(PREPARED, None)  # without it, the environment's Python applies the plan itself
    return variables


def main() -> None:
    packages = [line.strip() for line in os.environ["INPUT_PACKAGES"].splitlines() if line.strip()]
    if packages:
        subprocess.run([*TRAINREADY, "add", "--", *packages], check=True)

    # Always anew: a home that was kept holds evidence of another day, or of another machine.
    evidence = Path(tempfile.mkdtemp(prefix="trainready-", dir=os.environ["RUNNER_TEMP"]), "evidence.json")
    assign("GITHUB_OUTPUT", {"evidence": evidence})
    name = os.environ["INPUT_MODEL"]
    model = [f"--model={name}"] if name else []
    with evidence.open("wb") as file:
        subprocess.run([*TRAINREADY, "verify", "--json", *model], stdout=file, check=True)

    environment = json.loads(subprocess.check_output([*TRAINREADY, "env", "--json"]))
    home = Home.locate()
    variables = job_variables(environment["env"], environment["unset"])
    assign("GITHUB_ENV", variables | {"TRAINREADY_HOME": str(home.root)})
    append("GITHUB_PATH", [launcher.location(home).parent, Path(environment["python"]).parent])
    assign("GITHUB_OUTPUT", {"python": environment["python"]})


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:  # trainready has said why
        sys.exit(error.returncode)
