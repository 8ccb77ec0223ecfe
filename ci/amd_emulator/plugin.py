"""A pytest plugin that runs the kernels' tests on an emulated GPU. `ci/emulate_planned.py` starts it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["TRITON_INTERPRET"] = "0"  # Triton settles its mode when it is imported

import pytest
import triton
from compile_kernels import AbsentGpu

import trainready_kernels
from trainready.env.runtime_wheel import kernels_hash
from trainready_kernels import launch

from .gpu import EmulatedGpu, find_kernels

TARGET = os.environ["EMULATED_GPU"]
GPU = EmulatedGpu()
# This also imports them, before the tests' set-up can choose Triton's interpreter.
KERNELS = find_kernels(trainready_kernels)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path, help="require that every kernel ran, and write the evidence here")
    parser.addoption("--all-dtypes", action="store_true", help="also the fp16 and fp32 twins of bf16 tests")


@pytest.fixture(autouse=True)
def emulated_gpu(monkeypatch: pytest.MonkeyPatch) -> Iterator[EmulatedGpu]:
    def run(function: object, *arguments: object, **options: Any) -> object:
        return GPU.run(function, *arguments, **options)

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(launch, "_refuse_cpu", lambda device: None)
    yield GPU
    GPU.fault = None


def pytest_configure(config: pytest.Config) -> None:
    triton.runtime.driver.set_active(AbsentGpu(TARGET))


def pytest_sessionfinish(session: pytest.Session) -> None:
    record: Path | None = session.config.getoption("record")
    if record is None:
        return
    if _never_launched() and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
    document = {
        "format": 1,
        "emulator": "amd_emulator",
        "kernels": kernels_hash(),
        "triton": triton.__version__,
        "target": TARGET,
        "passed": session.exitstatus == pytest.ExitCode.OK,
        "launches": dict(sorted(GPU.launches.items())),
    }
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(document, indent=2), encoding="utf-8")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    counts = f"{len(GPU.launches)} of {len(KERNELS)} kernels, as {GPU.binary_count} binaries"
    terminalreporter.write_line(f"{TARGET}, Triton {triton.__version__}: executed {counts}")
    if config.getoption("record"):
        for name in _never_launched():
            terminalreporter.write_line(f"FAILED: no test in tests/kernels launched {name}", red=True)


def _never_launched() -> list[str]:
    return sorted(KERNELS - GPU.launches.keys())
