"""The variables that an environment's processes run with."""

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
"""None removes a variable."""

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
    return {name: env[name] for name in ALL_MASKS if name in env}


def shadowing_modules(env: Mapping[str, str]) -> list[str]:
    """The entries of PYTHONPATH that would take the place of the environment's own packages."""
    entries = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    return [
        entry for entry in entries if any(Path(entry, name, "__init__.py").exists() for name in KEY_PACKAGES)
    ]


def shadowing_libraries(env: Mapping[str, str], backend: str) -> list[str]:
    """The entries of LD_LIBRARY_PATH that would load another CUDA, ROCm or torch over the wheels' own."""
    patterns = ("libtorch.so", *WHEEL_LIBRARIES.get(backend, ()))
    return [
        entry
        for entry in filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        if any(any(Path(entry).glob(pattern)) for pattern in patterns)
        and not Path(entry, "libcuda.so.1").exists()  # the driver's must stay
    ]


def _without(env: Mapping[str, str], name: str, unwanted: list[str]) -> Changes:
    kept = [entry for entry in env.get(name, "").split(os.pathsep) if entry not in unwanted]
    return {name: os.pathsep.join(kept) or None} if unwanted else {}


def fixed_changes(venv: Path, candidate: Candidate) -> Changes:
    """What the plan wants in any shell. Triton's usual cache is shared with environments of other Pythons."""
    caches = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
    return {
        **{name: str(venv / "cache" / folder) for name, folder in caches.items()},
        **dict.fromkeys(candidate.unset_env),
        **candidate.env,
    }


def settled(planned: Changes, record: Record, env: Mapping[str, str]) -> Changes:
    """Those of the planned changes that override nothing the user has set."""
    candidate = record.candidate
    # An older record does not say which harmful value its plan saw.
    seen = (
        {name: env[name] for name in candidate.unset_env if name in env} | record.masks | candidate.seen_env
    )
    return settle(planned, seen, ALL_MASKS, env)


def holds(venv: Path, env: Mapping[str, str]) -> Changes:
    """Keeps a plain `pip install` or `uv pip install` from replacing torch. URLs: both split at spaces."""
    files = {"PIP_CONSTRAINT": CONSTRAINTS, "UV_CONSTRAINT": CONSTRAINTS}
    if contents.text_of(venv / EXCLUDES):  # uv warns of an empty one
        files["UV_EXCLUDE"] = EXCLUDES
    theirs = {
        name: [each for each in env.get(name, "").split() if not each.endswith(file)]
        for name, file in files.items()
    }
    return {name: " ".join([(venv / file).as_uri(), *theirs[name]]) for name, file in files.items()}


def write_startup_file(venv: Path, candidate: Candidate) -> None:
    """For a Python that an editor or Jupyter starts. With the holds, `%pip install` cannot replace torch."""
    planned = fixed_changes(venv, candidate) | holds(venv, {})
    lines = [name if value is None else f"{name}={value}" for name, value in planned.items()]
    lines += OTHER_PYTHON
    lines += [f"{startup.SEEN}{name}={value}" for name, value in candidate.seen_env.items()]
    lines += [f"{startup.MASK}{name}" for name in ALL_MASKS]
    (venv / startup.VARIABLES).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def changes(
    generation: Generation, record: Record, env: Mapping[str, str], link: Path | None = None
) -> Changes:
    """A shell outlives generations, so it is given the `link` to the active one."""
    venv = link or generation.venv
    planned = fixed_changes(venv, record.candidate)
    if record.os == "windows":
        planned |= compilers.triton_variables(contents.site_packages(venv), env)
    # A build with no label stands on the system's libraries, as JetPack's does.
    libraries = shadowing_libraries(env, record.candidate.backend) if record.candidate.label else []
    scripts = str(venv / SCRIPTS)
    ours = (scripts, str(generation.folder.parent) + os.sep, str(generation.venv.parent) + os.sep)
    path = [entry for entry in env.get("PATH", os.defpath).split(os.pathsep) if not entry.startswith(ours)]
    return {
        "PATH": os.pathsep.join([scripts, *path]),
        "VIRTUAL_ENV": str(venv),
        startup.PREPARED: str(generation.venv.resolve()),
        **settled(planned, record, env),
        **holds(venv, env),
        **{name: None for name in ("PYTHONHOME", *OTHER_PYTHON) if name in env},
        **_without(env, "PYTHONPATH", shadowing_modules(env)),
        **_without(env, "LD_LIBRARY_PATH", libraries),
    }


def applied(env: Mapping[str, str], wanted: Changes) -> dict[str, str]:
    return {name: value for name, value in {**env, **wanted}.items() if value is not None}
