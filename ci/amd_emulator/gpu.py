"""Makes Triton compile each launch for an AMD target, and hands the result to the emulator."""

from __future__ import annotations

import ast
import importlib
import pkgutil
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import triton

from .launch import Kernel

_COMPILE = triton.JITFunction.run


class EmulatedGpu:
    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()  # by the kernel's qualified name
        self.fault: Callable[[str], str] | None = None  # a test may have the assembly rewritten
        self._kernels: dict[str, Kernel] = {}

    @property
    def binary_count(self) -> int:
        return len(self._kernels)

    def run(self, function: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        """Takes the place of `JITFunction.run`."""
        binary = _COMPILE(function, *arguments, grid=grid, warmup=True, **options)
        if warmup:
            return binary
        if self.fault:
            kernel = Kernel(self.fault(binary.asm["amdgcn"]))
        else:
            if binary.hash not in self._kernels:
                self._kernels[binary.hash] = Kernel(binary.asm["amdgcn"])
            kernel = self._kernels[binary.hash]
            self.launches[qualified_name(function)] += 1

        defaults = {each.name: each.default for each in function.params if each.has_default}
        given = defaults | dict(zip(function.arg_names, arguments, strict=False)) | options
        passed = [given[name] for name, kind in binary.src.signature.items() if kind != "constexpr"]
        groups = grid(given) if callable(grid) else grid
        kernel.launch(groups, binary.metadata.num_warps, binary.metadata.shared, passed)
        return binary


def qualified_name(function: Any) -> str:
    return f"{function.fn.__module__}.{function.fn.__name__}"


def find_kernels(package: ModuleType) -> set[str]:
    """Imports the whole package, and names its Triton functions, except those that another one uses."""
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    functions = {}
    for module in package, *(importlib.import_module(each.name) for each in modules):
        for value in vars(module).values():
            function = _unwrapped(value)
            if function and function.fn.__module__ == module.__name__:
                functions[qualified_name(function)] = function

    helpers = set()
    for function in functions.values():
        names = (node.id for node in ast.walk(ast.parse(function.src)) if isinstance(node, ast.Name))
        used = (_unwrapped(function.fn.__globals__.get(name)) for name in names)
        helpers |= {qualified_name(each) for each in used if each}
    return functions.keys() - helpers


def _unwrapped(value: Any) -> Any:
    """The Triton function, also behind an autotuner or heuristics. None for anything else."""
    while isinstance(value, triton.KernelInterface) and not isinstance(value, triton.JITFunction):
        value = value.fn
    return value if isinstance(value, triton.JITFunction) else None
