"""The C compiler that Triton needs on Windows, where it builds a small module on first use.

triton-windows brings TinyCC. But beside ROCm's wheels it takes their clang-cl, which has no C library of its
own and needs the headers of MSVC and the Windows SDK. Intel's Triton brings no compiler at all.
"""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

ROCM_CLANG = "_rocm_sdk_core/lib/llvm/bin/clang-cl.exe"
TINY_CC = "triton/runtime/tcc/tcc.exe"
INTEL_BACKEND = "triton/backends/intel"
BUILD_TOOLS = "Visual Studio's C++ build tools with the Windows SDK"
FOR_INTEL = (
    f"install {BUILD_TOOLS} or Intel's oneAPI, and the Level Zero SDK; then work in their developer prompt"
)


def has_msvc(env: Mapping[str, str]) -> bool:
    """Returns whether the headers of MSVC and of the Windows SDK are in INCLUDE or in their usual folders."""
    included = [Path(folder) for folder in env.get("INCLUDE", "").split(";") if folder]
    roots = [Path(env[name]) for name in ("PROGRAMFILES(X86)", "PROGRAMW6432") if name in env]
    usual_folders = {
        "vcruntime.h": "Microsoft Visual Studio/*/*/VC/Tools/MSVC/*/include",
        "stdlib.h": "Windows Kits/10/Include/*/ucrt",
    }
    for header, usual in usual_folders.items():
        in_include = any((folder / header).exists() for folder in included)
        if not in_include and not any(any(root.glob(f"{usual}/{header}")) for root in roots):
            return False
    return True


def triton_variables(site: Path, env: Mapping[str, str]) -> dict[str, str]:
    """Returns a value for CC if Triton would otherwise choose a compiler that cannot work."""
    if (site / ROCM_CLANG).exists() and (site / TINY_CC).exists() and not has_msvc(env):
        return {"CC": str(site / TINY_CC)}
    return {}


def remedy(site: Path, env: Mapping[str, str]) -> str | None:
    """Returns what to do if Triton on Windows has no usable compiler, or else None."""
    path = env.get("PATH", "")
    if (site / INTEL_BACKEND).exists():
        compilers = filter(None, ("icpx", "cl", env.get("CXX")))
        return None if any(shutil.which(each, path=path) for each in compilers) else FOR_INTEL
    if compiler := env.get("CC"):
        found = Path(compiler).is_file() or shutil.which(compiler, path=path)
        return None if found else f"correct or unset CC, since `{compiler}` is not a program"
    if triton_variables(site, env):
        return f"set CC to {site / TINY_CC}, or install {BUILD_TOOLS}"
    return None if has_msvc(env) or (site / TINY_CC).exists() else f"install {BUILD_TOOLS}"
