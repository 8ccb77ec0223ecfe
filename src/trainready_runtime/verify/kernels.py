"""Compares our Triton kernels with their references, on sizes that are not powers of two."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from trainready_kernels import HeadNorm, Operations, Residual, reference_operations, triton_operations
from trainready_kernels.chunked_loss import IGNORED_LABEL
from trainready_runtime.core import compilers
from trainready_runtime.core.errors import Failure, as_failure
from trainready_runtime.core.variables import users_own
from trainready_runtime.models.blocks.head_norms import HeadSource, normalized_heads
from trainready_runtime.verify.compare import Operation, compare, poisoned_memory
from trainready_runtime.verify.grading import Deviation

Case = tuple[Callable[[Operations], Operation], dict[str, Tensor], list[Tensor]]
"""How to call the operation, the inputs that get a gradient, and those that do not."""


def _rms_norm(rows: int) -> Case:
    """The norm runs alone, and then fused with a residual connection as in Gemma."""

    def run(ops: Operations, x: Tensor, weight: Tensor, hidden: Tensor) -> Tensor:
        alone, added = ops.rms_norm(x, weight, 1e-2), torch.empty_like(hidden)
        ops.passes.norm_and_add(x.detach(), weight.detach(), 1e-2, added, Residual(hidden, 1.5, 0.5))
        return torch.stack([alone, added])

    # The inputs are small, so that a kernel that ignores eps fails.
    inputs = {"x": torch.randn(rows, 208) / 8, "weight": 1 + torch.randn(208) / 2}
    return lambda ops: partial(run, ops), inputs, [torch.randn(rows, 208)]


def _rope(rows: int) -> Case:
    q, k = (torch.randn(2, rows, heads, 48).transpose(1, 2) for heads in (6, 2))
    angles = (torch.rand(1, rows, 24) * 2 * torch.pi).repeat(1, 1, 2)
    return lambda ops: ops.rope, {"q": q, "k": k}, [angles.cos(), angles.sin()]


def _head_norm(rows: int) -> Case:
    """As in Gemma 4: one source is normalised twice, with a weight and RoPE, and without."""

    def run(ops: Operations, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        norms = HeadNorm(48, 1e-2, weight, (cos, sin)), HeadNorm(48, 1e-2)
        return normalized_heads(x, x.detach(), [HeadSource(slice(None), norm) for norm in norms], ops.passes)

    angles = (torch.rand(1, rows, 24) * 2 * torch.pi).repeat(1, 1, 2)
    constants = [1 + torch.randn(48) / 2, angles.cos(), angles.sin()]
    return lambda ops: partial(run, ops), {"x": torch.randn(rows, 3 * 48) / 8}, constants


def _swiglu(rows: int) -> Case:
    return lambda ops: ops.swiglu, {"gate": 2 * torch.randn(rows, 336), "up": torch.randn(rows, 336)}, []


def _linear_cross_entropy(rows: int) -> Case:
    """The loss is summed once as it is, and once with capped logits as in Gemma."""

    def run(ops: Operations, *arguments: Tensor) -> Tensor:
        loss = partial(ops.linear_cross_entropy, *arguments, chunk_rows=rows // 2 + 1)
        return loss() + loss(softcap=3.0)

    labels = torch.randint(1003, (rows,))
    labels[::4] = IGNORED_LABEL
    inputs = {"hidden": torch.randn(rows, 80), "weight": torch.randn(1003, 80) / 8}
    return lambda ops: partial(run, ops), inputs, [labels]


CASES = {
    "rms_norm": _rms_norm,
    "rope": _rope,
    "head_norm": _head_norm,
    "swiglu": _swiglu,
    "linear_cross_entropy": _linear_cross_entropy,
}


def check_kernel(name: str, device: torch.device, dtype: torch.dtype) -> Deviation:
    # The interpreter takes milliseconds a row; a GPU needs many rows to have its blocks run side by side.
    select, inputs, constants = CASES[name](11 if device.type == "cpu" else 523)
    try:
        tested, reference = select(triton_operations()), select(reference_operations())
        with poisoned_memory():
            return compare(tested, reference, inputs, constants, device=device, dtype=dtype)
    except Exception as error:
        failure = as_failure(error)
        if failure.blame in ("machine", "input"):
            raise
        raise Failure(f"Triton cannot run `{name}`: {_missing_tool(error) or failure.cause}") from error


def _missing_tool(error: Exception) -> str | None:
    """Names the build tool that Triton lacks, if any.

    Triton compiles a C module on first use, and its own error shows only the compiler's command line.
    """
    if sys.platform == "win32":
        return windows_compiler_fault(error, Path(sysconfig.get_path("platlib")), os.environ)
    if sys.platform != "linux":
        return None
    if "C compiler" in str(error) and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "there is no C compiler (install gcc)"
    headers = Path(sysconfig.get_path("include"))
    if isinstance(error, subprocess.CalledProcessError) and not (headers / "Python.h").exists():
        return f"`Python.h` is not in {headers} (install this Python's development package)"
    return None


def windows_compiler_fault(error: Exception, site: Path, env: Mapping[str, str]) -> str | None:
    failed = isinstance(error, subprocess.CalledProcessError)
    if not (failed or isinstance(error, FileNotFoundError) or "compiler" in str(error).lower()):
        return None
    if remedy := compilers.remedy(site, env):
        return f"it has no usable C compiler ({remedy})"
    if not failed:
        return None
    if (site / compilers.INTEL_BACKEND).exists():
        return f"its C++ compiler failed ({compilers.FOR_INTEL})"
    advice = f"install {compilers.BUILD_TOOLS}"
    if users_own(env).get("CC"):
        advice = f"unset CC, which is `{env['CC']}`"
    return f"its C compiler failed ({advice})"
