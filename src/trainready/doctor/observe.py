"""Collects the facts about an environment, without changing it or importing its torch into this process."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from trainready.core import process
from trainready.core.errors import Damaged
from trainready.core.home import SCRIPTS, Home
from trainready.doctor.host_env import observe_host
from trainready.doctor.import_checks import BASE_IMPORTS, failed_imports
from trainready.doctor.observation import Interpreter, Named, Observation, Stored
from trainready.env import variables
from trainready.env.inspect import contents
from trainready.env.inspect.integrity import find_damage
from trainready.env.store import external_venv, links, named, state
from trainready.env.store.generation import Generation, generations, numbered
from trainready.hardware.machine import Machine
from trainready.hardware.manifests import Manifests
from trainready.llamacpp.store import condition
from trainready.packages.lock import lockfile
from trainready.resolve.plan import TORCH_SIBLINGS
from trainready_runtime import startup

DESCRIBE_PYTHON = """
import json, os, platform, site, sys, sysconfig
shared = "include-system-site-packages = true"
config = os.path.join(sys.prefix, "pyvenv.cfg")
closed = os.path.exists(config) and shared not in open(config, errors="replace").read()
folders = [sysconfig.get_path("purelib"), *sys.path]
print()
print(json.dumps({
    "version": platform.python_version(),
    "site": next((each for each in folders if os.path.isdir(os.path.join(each, "torch"))), folders[0]),
    "has_headers": os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")),
    "user_site": None if closed else site.getusersitepackages(),
    "is_isolated": sys.prefix != sys.base_prefix or os.path.isdir(os.path.join(sys.prefix, "conda-meta")),
}))
"""
PYTHON_SECONDS = 30


def examined_generation(home: Home) -> Generation | None:
    """Returns the active generation, or else the newest one, which still has the user's packages."""
    if (number := state.recovered_state(home).active) is not None:
        return numbered(home, number)
    begun = [each for each in generations(home) if each.record_file.exists() or each.evidence_file.exists()]
    return begun[-1] if begun else None


def observe_ours(home: Home, machine: Machine, manifests: Manifests, *, deep: bool) -> Observation:
    generation = examined_generation(home)
    stored = _stored(home, generation)
    others = () if home.name else tuple(_observe_named(each, deep=deep) for each in named.homes(home))
    if generation is None:
        return Observation(path=str(home.place), stored=stored, named=others)
    venv, record = generation.venv, stored.record
    env = variables.applied(os.environ, variables.changes(generation, record, os.environ) if record else {})
    interpreter, fault = _interpreter(generation.python)
    if not fault and not (venv / "pyvenv.cfg").exists():  # the base Python then starts in its place
        interpreter, fault = None, f"{venv / 'pyvenv.cfg'} is gone"
    evidence = generation.evidence()
    seen = Observation(
        path=str(venv),
        stored=stored,
        is_deep=deep,
        evidence=evidence,
        interpreter=interpreter,
        python_fault=fault,
        named=others,
        llama=None if home.name else condition(home, generation, deep=deep),
    )
    verified_at = generation.evidence_file.stat().st_mtime if evidence and evidence.passed else 0
    seen = _with_contents(seen, contents.site_packages(venv))
    return _with_host_and_imports(seen, generation.python, env, machine, manifests, verified_at)


def _observe_named(home: Home, *, deep: bool) -> Named:
    """Summarizes a named environment. It starts no process, because there may be many."""
    name, generation = str(home.name), examined_generation(home)
    stored = _stored(home, generation)
    if not generation or not stored.record:
        return Named(name, fault=stored.record_fault or "it was never finished")
    record, evidence = stored.record, generation.evidence()
    site = contents.site_packages(generation.venv)
    versions = contents.installed_versions(site)
    damage = find_damage(site, hashed=versions if deep else ())
    faults = [stored.state_fault, stored.record_fault]
    if not generation.python.exists():
        faults.append("its Python is gone")
    if not (evidence and evidence.passed and stored.is_active):
        faults.append("it has not passed verification")
    if evidence:
        faults += [f"its check `{check.name}` failed" for check in evidence.failed_checks]
    if versions.get("torch") != record.installed.get("torch"):
        faults.append("its torch has been replaced")
    faults += [f"it has lost {package}" for package in stored.locked if package not in versions]
    faults += [f"files of {package} are gone or changed" for package in damage.names]
    failed = {check.name: check.cause for check in evidence.failed_profiles} if evidence else {}
    profiles = tuple(each.name for each in record.candidate.profiles)
    return Named(name, profiles, next(filter(None, faults), None), failed)


def observe_external(python: Path, machine: Machine, manifests: Manifests, *, deep: bool) -> Observation:
    prefix = python.parents[1] if python.parent.name == SCRIPTS else python.parent
    interpreter, fault = _interpreter(python)
    site = Path(interpreter.site) if interpreter else contents.site_packages(prefix)
    seen = _with_contents(
        Observation(path=str(prefix), is_deep=deep, interpreter=interpreter, python_fault=fault), site
    )
    return _with_host_and_imports(seen, python, os.environ, machine, manifests, float("inf"))


def _stored(home: Home, generation: Generation | None) -> Stored:
    active = state.recovered_state(home).active
    stored = Stored(state_fault=_state_fault(home, active))
    if generation is None:
        return stored
    files = (
        generation.venv / variables.CONSTRAINTS,
        generation.venv / variables.EXCLUDES,
        generation.venv / startup.VARIABLES,
    )
    stored = replace(
        stored,
        number=generation.number,
        is_active=active is not None,
        broken_links=() if active is None else _broken_links(home, generation),
        lost_files=tuple(path.name for path in files if not path.exists()),
        lacks_specimen=generation.lacks_smoke_gguf(),
    )
    try:
        stored = replace(stored, record=generation.record())
    except Damaged as error:
        stored = replace(stored, record_fault=error.message)
    try:
        return replace(stored, locked=lockfile.read(generation.lock_file).versions)
    except Damaged as error:
        return replace(stored, record_fault=stored.record_fault or error.message)


def _state_fault(home: Home, active: int | None) -> str | None:
    try:
        named = state.read_state(home).active
    except Damaged as error:
        return error.message
    if named == active:
        return None
    return f"{home.state} is gone" if named is None else f"environment {named}, the active one, is gone"


def _broken_links(home: Home, generation: Generation) -> tuple[str, ...]:
    venv = generation.venv
    wanted = {home.current: venv}
    if venv != generation.folder:
        wanted |= {venv.parents[1] / door: venv / door for door in external_venv.LINKED_FOLDERS}
    broken = [link for link, to in wanted.items() if not links.leads_to(link, to)]
    if venv != generation.folder and not (config := venv.parents[1] / "pyvenv.cfg").exists():
        broken.append(config)
    # On a drive without links there is nothing to repair. A missing folder cannot be tested for that.
    return tuple(str(link) for link in broken if not link.parent.is_dir() or links.possible_in(link.parent))


def _interpreter(python: Path) -> tuple[Interpreter | None, str | None]:
    """Returns the interpreter's description, or the reason why it does not start."""
    if not python.exists():
        target = f", a link to {os.path.realpath(python)}," if python.is_symlink() else ""
        return None, f"{python}{target} is gone"
    try:
        done = process.run([str(python), "-I", "-B", "-c", DESCRIBE_PYTHON], timeout=PYTHON_SECONDS)
    except OSError as error:
        return None, f"{python} does not start ({error.strerror})"
    if done.timed_out:
        return None, f"{python} does not start (it hangs)"
    with suppress(msgspec.MsgspecError):
        return msgspec.json.decode(done.stdout.strip().rpartition("\n")[2], type=Interpreter), None
    starts_without_site = process.run([str(python), "-I", "-S", "-c", "pass"], timeout=PYTHON_SECONDS).ok
    cause = ", because of a .pth file or sitecustomize in its site-packages" if starts_without_site else ""
    detail = done.last_line[:200] or f"exit status {done.status}"
    return None, f"{python} does not start{cause} ({detail})"


def _with_contents(seen: Observation, site: Path) -> Observation:
    packages = contents.read_packages(site)
    builds = {module: contents.read_build(site, module) for module in ("torch", *TORCH_SIBLINGS)}
    return replace(
        seen,
        packages=tuple(packages),
        builds={module: build for module, build in builds.items() if build},
        bitsandbytes_libraries=tuple(
            sorted(path.stem for path in site.glob("bitsandbytes/libbitsandbytes_*"))
        ),
        damage=find_damage(site, hashed={package.name for package in packages} if seen.is_deep else ()),
    )


def _with_host_and_imports(
    seen: Observation,
    python: Path,
    env: Mapping[str, str],
    machine: Machine,
    manifests: Manifests,
    verified_at: float,
) -> Observation:
    seen = replace(seen, surroundings=observe_host(seen, env, machine, manifests))
    if not seen.interpreter or "torch" not in seen.versions:
        return seen
    modules = {name: module for row in manifests.extension for name, module in row.modules.items()}
    names = (
        list(seen.versions)
        if seen.is_deep
        else _unverified_imports(seen, seen.interpreter, modules, verified_at)
    )
    return replace(seen, failed_imports=failed_imports(python, env, names, modules)) if names else seen


def _unverified_imports(
    seen: Observation, interpreter: Interpreter, extensions: Collection[str], verified_at: float
) -> list[str]:
    """Returns the packages to import even without `--deep`: new since verification, and of unknown ABI."""
    record = seen.stored and seen.stored.record
    changed = [
        name for name in BASE_IMPORTS if record and record.installed.get(name) != seen.versions.get(name)
    ]
    infos = contents.info_folders(Path(interpreter.site))
    newer = (contents.identity(info)[0] for info in infos if info.stat().st_mtime > verified_at)
    return [name for name in newer if name in extensions or name in changed]
