"""Works out the environment variables that an environment's processes run with."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from trainready.core.home import SCRIPTS
from trainready.env.inspect import contents
from trainready.env.store.generation import Generation, Record
from trainready.hardware.machine import MASKS
from trainready.resolve.plan import Candidate
from trainready_runtime import startup
from trainready_runtime.core import compilers
from trainready_runtime.core.variables import settle

Changes = dict[str, str | None]
"""New values of environment variables. None removes a variable."""

CONSTRAINTS, EXCLUDES = "trainready-constraints.txt", "trainready-excludes.txt"
ALL_MASKS = tuple(dict.fromkeys(name for names in MASKS.values() for name in names))
KEY_PACKAGES = ("torch", "triton", "transformers", "peft", "bitsandbytes", "numpy")
# Each of these makes uv or pip install somewhere other than into the active environment.
OTHER_PYTHON = (
    "UV_SYSTEM_PYTHON",
    "UV_PYTHON",
    "PIP_PYTHON",
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_ROOT",
    "PIP_USER",
)
WHEEL_LIBRARIES = {
    "cuda": ("libcudart.so*", "libcublas.so*", "libcudnn.so*", "libnvJitLink.so*", "libnccl.so*"),
    "rocm": ("libamdhip64.so*", "libhsa-runtime64.so*", "librocblas.so*"),
}


def masks_in(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that choose visible GPUs, such as CUDA_VISIBLE_DEVICES."""
    return {name: env[name] for name in ALL_MASKS if name in env}


def shadowing_modules(env: Mapping[str, str]) -> list[str]:
    """Returns the entries of PYTHONPATH that would shadow the environment's own packages."""
    entries = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    return [
        entry for entry in entries if any(Path(entry, name, "__init__.py").exists() for name in KEY_PACKAGES)
    ]


def shadowing_libraries(env: Mapping[str, str], backend: str) -> list[str]:
    """Returns the entries of LD_LIBRARY_PATH that would shadow the wheels' CUDA, ROCm or torch."""
    patterns = ("libtorch.so", *WHEEL_LIBRARIES.get(backend, ()))
    return [
        entry
        for entry in filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        if any(any(Path(entry).glob(pattern)) for pattern in patterns)
        and not Path(entry, "libcuda.so.1").exists()  # the driver's folder must stay
    ]


def _without(env: Mapping[str, str], name: str, unwanted: list[str]) -> Changes:
    """Returns the change that removes entries from a path-like variable."""
    kept = [entry for entry in env.get(name, "").split(os.pathsep) if entry not in unwanted]
    return {name: os.pathsep.join(kept) or None} if unwanted else {}


def fixed_changes(venv: Path, candidate: Candidate) -> Changes:
    """Returns the plan's variables, and private cache folders for Triton and Inductor.

    Their default caches are shared with environments that have other Pythons.
    """
    caches = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    return {
        **{name: str(venv / "cache" / folder) for name, folder in caches.items()},
        **dict.fromkeys(candidate.unset_env),
        **candidate.env,
    }


def unless_overridden(planned: Changes, record: Record, env: Mapping[str, str]) -> Changes:
    """Returns the planned changes, except those that would override a value that the user has set since."""
    candidate = record.candidate
    # A record from the first release does not say which harmful values its plan saw.
    to_unset = {name: env[name] for name in candidate.unset_env if name in env}
    seen = to_unset | record.masks | candidate.seen_env
    return settle(planned, seen, ALL_MASKS, env)


def constraint_variables(venv: Path, env: Mapping[str, str]) -> Changes:
    """Returns the variables that keep `pip install` and `uv pip install` from replacing torch.

    The files are given as URLs, since both tools split these variables at spaces.
    """
    files = {"PIP_CONSTRAINT": CONSTRAINTS, "UV_CONSTRAINT": CONSTRAINTS}
    if contents.text_of(venv / EXCLUDES):  # uv warns of an empty one
        files["UV_EXCLUDE"] = EXCLUDES
    users_files = {
        name: [each for each in env.get(name, "").split() if not each.endswith(file)]
        for name, file in files.items()
    }
    return {name: " ".join([(venv / file).as_uri(), *users_files[name]]) for name, file in files.items()}


def write_startup_file(venv: Path, candidate: Candidate) -> None:
    """Writes the variables that the environment's Python sets itself when an editor starts it."""
    planned = fixed_changes(venv, candidate) | constraint_variables(venv, {})
    lines = [name if value is None else f"{name}={value}" for name, value in planned.items()]
    lines += OTHER_PYTHON
    lines += [f"{startup.SEEN}{name}={value}" for name, value in candidate.seen_env.items()]
    lines += [f"{startup.MASK}{name}" for name in ALL_MASKS]
    (venv / startup.VARIABLES).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def changes(
    generation: Generation, record: Record, env: Mapping[str, str], link: Path | None = None
) -> Changes:
    """Returns the changes to `env` that activate a generation.

    A shell outlives generations, so for a shell pass the `link` to the active one.
    """
    venv = link or generation.venv
    planned = fixed_changes(venv, record.candidate)
    if record.os == "windows":
        planned |= compilers.triton_variables(contents.site_packages(venv), env)
    # A build without a local version label, such as JetPack's, needs the system's libraries.
    libraries = shadowing_libraries(env, record.candidate.backend) if record.candidate.label else []
    scripts = str(venv / SCRIPTS)
    ours = (scripts, str(generation.folder.parent) + os.sep, str(generation.venv.parent) + os.sep)
    path = [entry for entry in env.get("PATH", os.defpath).split(os.pathsep) if not entry.startswith(ours)]
    return {
        "PATH": os.pathsep.join([scripts, *path]),
        "VIRTUAL_ENV": str(venv),
        startup.PREPARED: str(generation.venv.resolve()),
        **unless_overridden(planned, record, env),
        **constraint_variables(venv, env),
        **{name: None for name in ("PYTHONHOME", *OTHER_PYTHON) if name in env},
        **_without(env, "PYTHONPATH", shadowing_modules(env)),
        **_without(env, "LD_LIBRARY_PATH", libraries),
    }


def applied(env: Mapping[str, str], wanted: Changes) -> dict[str, str]:
    """Returns `env` with the changes made."""
    return {name: value for name, value in {**env, **wanted}.items() if value is not None}
