"""From a command's arguments to the machine, the request and the plan."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from trainready.cli.parser import AUTO
from trainready.core.errors import BadInput, NoPlan
from trainready.core.home import Home, python_in
from trainready.core.text import listed
from trainready.hardware.detect import detect
from trainready.hardware.machine import Machine
from trainready.hardware.manifests import Manifests, load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.hardware.snapshot import read_snapshot
from trainready.resolve.plan import Plan
from trainready.resolve.profile_placement import known_names, require_known
from trainready.resolve.request import Request

LLAMA_CPP = "llama-cpp"  # as `--with` and `--without` name it; it is no part of a generation


def is_live(arguments: Namespace) -> bool:
    return getattr(arguments, "machine", None) is None and getattr(arguments, "preset", None) is None


def machine_of(arguments: Namespace, manifests: Manifests) -> Machine:
    if getattr(arguments, "preset", None) is not None:
        from trainready.hardware.detect.presets import preset_machine

        return preset_machine(arguments.preset, manifests)
    return detect(take_snapshot() if is_live(arguments) else read_snapshot(arguments.machine), manifests)


def stored_request(home: Home) -> Request:
    if not home.environments.exists():
        return Request(name=home.name)
    from trainready.env.build import compute_node
    from trainready.env.store import named

    pending = compute_node.pending(home)
    record = pending.readable_record() if pending else named.record_of(home)
    return record.request if record else Request(name=home.name)


def names_in(values: list[str]) -> tuple[str, ...]:
    return tuple(name.strip().lower() for value in values for name in value.split(","))


def profiles_in(values: list[str] | None) -> set[str]:
    return {name.replace("_", "-").replace(".", "-") for name in names_in(values or [])}


def request_of(arguments: Namespace, home: Home, earlier: Request | None = None) -> Request:
    """The flags, over the `earlier` choices: by default, those of this machine's environment."""
    request = earlier or (stored_request(home) if is_live(arguments) else Request(name=home.name))
    if arguments.backend:
        request = replace(request, backend=None if arguments.backend == AUTO else arguments.backend, gpus=())
    if arguments.gpu:
        names = names_in(arguments.gpu)
        backend = request.backend if arguments.backend or AUTO in names else None
        request = replace(request, gpus=() if AUTO in names else names, backend=backend)
    if arguments.torch:
        request = replace(request, torch=None if arguments.torch == AUTO else arguments.torch)
    asked, unwanted = profiles_in(arguments.extras), profiles_in(getattr(arguments, "without", None))
    if both := sorted(asked & unwanted):
        raise BadInput(f"{both[0]} is both asked for and left out", hint=f"drop `--without {both[0]}`")
    if asked or unwanted:
        known = [*known_names(load_manifests(home.manifests)), LLAMA_CPP]
        require_known(sorted(asked - {AUTO}), known)
        require_known(sorted(unwanted - {*request.extras}), known, "--without")
        extras = {*(() if AUTO in asked else request.extras), *asked} - unwanted - {AUTO, LLAMA_CPP}
        request = replace(request, extras=tuple(sorted(extras)))
    if request.extras and (gone := {*request.extras} - {*known_names(load_manifests(home.manifests))}):
        message = f"an earlier install asked for {listed(sorted(gone))}, which no manifest has any more"
        raise BadInput(message, hint=f"trainready install --without {','.join(sorted(gone))}")
    if arguments.jupyter is not None:
        request = replace(request, jupyter=arguments.jupyter)
    if (venv := getattr(arguments, "venv", None)) is not None:
        request = replace(request, venv=None if venv == AUTO else str(Path(venv).expanduser().resolve()))
    if arguments.kernels is not None:
        request = replace(request, kernels=arguments.kernels)
    return request


def interpreter_at(path: Path, *, may_be_gone: bool = False) -> Path:
    """Takes an interpreter, its name or its environment's folder. Links stay: a venv's Python is one."""
    import shutil

    path = path.expanduser()
    options = (python_in(path), path / "python.exe", path, Path(shutil.which(path) or path))
    found = next((each for each in options if each.is_file() and os.access(each, os.X_OK)), None)
    if not found and may_be_gone:
        found = python_in(path) if (path / "pyvenv.cfg").exists() else path if path.is_symlink() else None
    if not found:
        raise BadInput(f"there is no Python at {path}", hint="name an environment's folder, or its `python`")
    return found.absolute()


def require_plan(plan: Plan) -> None:
    if not plan.candidates:
        raise NoPlan(plan.findings[0].message, hint=plan.findings[0].fix)
