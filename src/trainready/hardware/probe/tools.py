"""Runs vendors' tools and libraries in child processes, under one deadline, since they may hang or crash."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TypeVar

import msgspec
from msgspec.structs import replace

from trainready.core import process
from trainready.hardware.snapshot import CPU_FLAGS, AmdSmi, Command, DisplayAdapter, Nvml, Snapshot

DEADLINE_SECONDS = 4.0
MAX_OUTPUT_BYTES = 2**20
AMD_COMMANDS = ("rocminfo", "hipInfo", "hipconfig --version")
ADAPTERS_SCRIPT = Path(__file__).with_name("adapters.ps1")

Answer = TypeVar("Answer", Nvml, AmdSmi)


def with_tools(
    snapshot: Snapshot,
    *,
    amd: bool,
    nvidia: bool,
    adapters: bool = False,
    nvml_suffices: bool = False,
    cpu_flags: bool = False,
) -> Snapshot:
    """Returns the snapshot with the output of the selected tools added.

    With `nvml_suffices`, it stops waiting for PowerShell, which takes a second or two, once NVML lists a GPU.
    """
    libraries = [sys.executable, "-I", str(Path(__file__).with_name("libraries.py"))]
    argvs: dict[str, list[str]] = {}
    if nvidia:
        argvs["nvml"] = [*libraries, "nvml", *filter(None, [find_program("nvidia-smi")])]
    if amd and snapshot.platform.system != "Windows":
        argvs["amdsmi"] = [*libraries, "amdsmi"]
    if cpu_flags:
        argvs["cpuinfo"] = [*libraries, "cpuinfo"]
    commands = list(AMD_COMMANDS) if amd else []
    if nvidia:
        commands.append("nvcc --version")
    for line in commands:
        name, *arguments = line.split()
        if program := find_program(name):
            argvs[line] = [program, *arguments]
    if adapters and (powershell := find_program("powershell.exe")):
        script = ADAPTERS_SCRIPT.read_text(encoding="utf-8")
        argvs["adapters"] = [powershell, "-NoProfile", "-NonInteractive", "-Command", script]

    def can_skip(key: str, results: dict[str, Command]) -> bool:
        nvml = _answer(results.get("nvml"), Nvml) if nvml_suffices and key == "adapters" else None
        return bool(nvml and nvml.gpus)

    results = run_together(argvs, can_skip)
    if cpu_flags:
        snapshot = _with_cpu_flags(snapshot, results.pop("cpuinfo"))
    listing = results.pop("adapters", None)
    if adapters and not can_skip("adapters", results):
        snapshot = _with_adapters(snapshot, listing)
    nvml, amdsmi = _answer(results.pop("nvml", None), Nvml), _answer(results.pop("amdsmi", None), AmdSmi)
    return replace(snapshot, nvml=nvml, amdsmi=amdsmi, commands=results)


def _with_cpu_flags(snapshot: Snapshot, result: Command) -> Snapshot:
    """Adds the CPU features that py-cpuinfo found, if it answered in time."""
    try:
        flags = json.loads(result.stdout.splitlines()[-1])["flags"]
    except (IndexError, KeyError, ValueError):
        return snapshot
    return replace(snapshot, cpu=replace(snapshot.cpu, flags=tuple(filter(CPU_FLAGS.fullmatch, flags))))


def _with_adapters(snapshot: Snapshot, listing: Command | None) -> Snapshot:
    if listing is None:
        return replace(snapshot, adapters_error="powershell.exe was not found")
    if listing.timeout:
        return replace(snapshot, adapters_error=f"PowerShell gave no answer within {DEADLINE_SECONDS:.0f} s")
    failed = replace(snapshot, adapters_error=f"PowerShell gave no list (exit status {listing.exit})")
    try:
        found = msgspec.json.decode(listing.stdout.lstrip("\ufeff"), type=tuple[DisplayAdapter, ...])
    except (ValueError, msgspec.MsgspecError):
        return failed
    return failed if listing.exit and not found else replace(snapshot, display_adapters=found)


def find_program(name: str) -> str | None:
    """Looks for a program on PATH, and then where ROCm, Windows and WSL keep theirs."""
    homes = [os.environ.get("ROCM_PATH"), os.environ.get("HIP_PATH"), "/opt/rocm"]
    folders = [os.environ.get("PATH", ""), *(str(Path(home, "bin")) for home in homes if home)]
    system = Path(os.environ.get("SYSTEMROOT", "/mnt/c/Windows"), "System32")
    # For a PATH that leaves out the system's own folders, as WSL's can.
    folders += [str(system), str(system / "WindowsPowerShell/v1.0"), "/usr/lib/wsl/lib", "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(folders))


def _answer(result: Command | None, kind: type[Answer]) -> Answer | None:
    """Parses the JSON that `libraries.py` printed, or describes its failure."""
    if result is None:
        return None
    if result.timeout:
        return kind(error=f"no answer within {DEADLINE_SECONDS:.0f} s")
    try:
        return msgspec.convert(json.loads(result.stdout.splitlines()[-1]), kind)
    except (IndexError, ValueError, msgspec.ValidationError):
        return kind(error=f"the library crashed (exit status {result.exit})")


def run_together(
    argvs: dict[str, list[str]], can_skip: Callable[[str, dict[str, Command]], bool] = lambda *_: False
) -> dict[str, Command]:
    """Runs the commands in parallel until all have ended or the deadline has passed.

    `can_skip` tells from the results so far that a command is no longer worth waiting for.
    """
    deadline = time.monotonic() + DEADLINE_SECONDS
    results = {}
    with ExitStack() as stack:
        running = {}
        for key, argv in argvs.items():
            # Files, not pipes: a grandchild that outlives the tool would hold a pipe open.
            out, err = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            try:
                child = process.spawn(argv, stdout=out, stderr=err)
            except OSError as error:
                results[key] = Command(exit=126, stderr=str(error))
                continue
            stack.callback(child.kill)  # without waiting, since a hung driver makes the process unkillable
            running[key] = child, out, err
        while time.monotonic() < deadline and not all(can_skip(key, results) for key in running):
            time.sleep(0.004)
            for key, (child, out, err) in list(running.items()):
                if (status := child.poll()) is not None:
                    results[key] = Command(status, _text(out), _text(err))
                    del running[key]
                elif any(os.fstat(output.fileno()).st_size > MAX_OUTPUT_BYTES for output in (out, err)):
                    child.kill()
    return {key: results.get(key, Command(timeout=True)) for key in argvs}


def _text(output: IO[bytes]) -> str:
    output.seek(0)
    return output.read(MAX_OUTPUT_BYTES).decode("utf-8", errors="replace")
