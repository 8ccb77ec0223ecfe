"""Writes a uv project that resolves to one candidate and to no other build."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

import tomli_w

from trainready.hardware.machine import System
from trainready.resolve.plan import TORCH_SIBLINGS, Candidate

INDEX = "torch-vendor"
MARKERS = {
    "linux-x86_64": ("linux", "x86_64"),
    "linux-aarch64": ("linux", "aarch64"),
    "windows-x86_64": ("win32", "AMD64"),
    "windows-aarch64": ("win32", "ARM64"),
    "macos-aarch64": ("darwin", "arm64"),
}


def project(candidate: Candidate, system: System, python: str, versions: Mapping[str, str]) -> str:
    """Returns the project as TOML. `versions` are a lock's, or empty if the plan was not locked."""
    torch = versions.get("torch", candidate.version)
    extras = candidate.device_extras
    needs = {"torch": f"torch[{extras}]=={torch}" if extras else f"torch=={torch}"}
    # To uv an unknown extra is only a warning, while a missing dependency is an error.
    needs |= {name: f"{name}=={torch}" for name in candidate.device_packages}
    # uv honours a source only for a direct dependency.
    siblings = [name for name in TORCH_SIBLINGS if name in versions and not candidate.on_default_index]
    own = sorted(name for name in versions if _is_own(name, candidate) or name in siblings)
    needs |= {name: f"{name}=={versions[name]}" for name in own}
    if "torchvision" in versions:
        needs["torchvision"] = f"torchvision=={versions['torchvision']}"
    firsts = {_name(need): need for need in reversed(candidate.requirements)}
    # A profile may name one of our packages again, with other bounds.
    needs |= {_name(need) if need in firsts.values() else need: need for need in candidate.requirements}
    if versions and candidate.optional_triton and _name(candidate.optional_triton) not in versions:
        del needs[_name(candidate.optional_triton)]

    marker = "sys_platform == '{}' and platform_machine == '{}'".format(*MARKERS[system.platform])
    settings: dict[str, object] = {"environments": [marker], "required-environments": [marker]}
    # Only a lock can tell which of the tested versions a profile has to move.
    exact = versions or ({} if candidate.profiles else candidate.tested.get(python, {}))
    if pins := [f"{name}=={exact[name]}" for name in sorted(exact.keys() - {"torch", *own})]:
        settings["constraint-dependencies"] = pins
    if extras and candidate.torchvision and not versions:
        # AMD's torchvision pins no torch, so uv would take the newest. An override can add the device
        # extras, and installs nothing unless a package asks for torchvision.
        paired = f"{candidate.torchvision[0]}+{candidate.label}"
        settings["override-dependencies"] = [f"torchvision[{extras}]=={paired}"]
    excluded = candidate.left_out
    if system.os == "windows" and candidate.backend == "rocm":
        # uv reads one wheel's metadata for all platforms, and AMD's Linux torch asks for Triton unmarked.
        excluded.append("triton")
    if excluded:
        settings["exclude-dependencies"] = excluded
    if "+" in torch or not candidate.on_default_index:
        bound = [name for name in needs if name in ("torch", *siblings) or _is_own(name, candidate)]
        settings |= _vendor(candidate, bound, all_named=bool(versions) or not candidate.own_packages)

    excluded_pythons = [f"!={bad}" for bad in candidate.bad_pythons if bad.startswith(f"{python}.")]
    table = {
        "name": "training",
        "version": "0",
        "requires-python": ",".join([f"=={python}.*", *excluded_pythons]),
        "dependencies": list(needs.values()),
    }
    return tomli_w.dumps({"project": table, "tool": {"uv": settings}})


def _vendor(candidate: Candidate, bound: list[str], *, all_named: bool) -> dict[str, object]:
    """Returns uv's settings that take the `bound` packages from the vendor's index."""
    index = {"name": INDEX, "url": candidate.index}
    sources = {name: {"index": INDEX} for name in bound}
    if all_named:
        return {"sources": sources, "index": [index | {"explicit": True}]}
    # Only torch's metadata names the vendor's other packages, and the default index has placeholders of
    # them. So the vendor is asked first for everything, and passed over for what it lacks or has too old.
    return {
        "index-strategy": "unsafe-first-match",
        "sources": sources,
        "index": [index | {"ignore-error-codes": [403]}],
    }


def _is_own(name: str, candidate: Candidate) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in candidate.own_packages)


def _name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()
