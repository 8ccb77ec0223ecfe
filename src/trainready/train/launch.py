"""Chooses the environment, the number of processes and the command line for a run."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from trainready.core.errors import BadInput, Command, TrainreadyError
from trainready.core.home import Home
from trainready.env import variables
from trainready.env.runtime_wheel import runtime_command
from trainready.env.store import named, state
from trainready.env.store.evidence import Evidence
from trainready.env.store.generation import Generation, Record
from trainready.hardware.machine import BACKEND_OF, Gpu, Machine
from trainready.hardware.manifests import Manifests
from trainready.resolve.request import Request
from trainready.train.conflicts import address
from trainready_runtime.core.host_limits import read_host_limits
from trainready_runtime.core.protocol import PYTHON_FLAGS, VLLM, Device
from trainready_runtime.core.settings import Settings


class Environment(Struct, frozen=True):
    """A verified generation, with the variables that its processes run with."""

    generation: Generation
    record: Record
    evidence: Evidence
    env: dict[str, str]


def verified_environment(home: Home) -> Environment:
    """Returns the active environment, or raises if it has not passed verification."""
    generation = state.active_generation(home)
    record, evidence = generation.record(), generation.evidence()
    name = f"environment {generation.number}"
    generation.require_python()
    if not evidence or not evidence.passed:
        raise TrainreadyError(f"{name} has not passed verification", hint=Command("verify"))
    # With TRITON_INTERPRET left set, a GPU's kernels would never be compiled.
    changes = variables.changes(generation, record, os.environ) | {"TRITON_INTERPRET": None}
    changes[VLLM] = _vllm_worker(home, record.candidate.backend, changes)
    return Environment(generation, record, evidence, variables.applied(os.environ, changes))


def _vllm_worker(home: Home, backend: str, trainer_variables: variables.Changes) -> str | None:
    """Returns, as JSON, how to start a vLLM that has passed its check in any environment.

    Its variables are derived from the user's, so those set for the trainer are undone.
    """
    for generation in filter(None, map(named.newest, (home, *named.homes(home)))):
        record, evidence = generation.readable_record(), generation.evidence()
        passed = evidence and any(check.name == "vllm" and check.passed for check in evidence.profiles)
        if passed and record and record.candidate.backend == backend:
            vllm_variables = {name: os.environ.get(name) for name in trainer_variables}
            vllm_variables |= variables.changes(generation, record, os.environ) | {"TRITON_INTERPRET": None}
            command = runtime_command(generation, "trainready_runtime.profiles.vllm_worker")
            return json.dumps({"command": command, "variables": vllm_variables})
    return None


def gpus_of(environment: Environment, home: Home) -> list[Gpu]:
    """Returns the GPUs that the environment can train on now."""
    if environment.record.candidate.backend in ("cpu", "mps"):
        return []
    machine, _ = _this_machine(home)
    return usable_gpus(machine, environment.record, environment.env)


def _this_machine(home: Home) -> tuple[Machine, Manifests]:
    from trainready.hardware.detect import detect
    from trainready.hardware.manifests import load_manifests
    from trainready.hardware.probe import take_snapshot

    manifests = load_manifests(home.manifests)
    return detect(take_snapshot(), manifests), manifests


def idle_gpu_refusal(record: Record, home: Home) -> TrainreadyError | None:
    """Returns an error if the environment was made without a GPU, and this machine has one."""
    if record.candidate.backend != "cpu" or record.request.backend == "cpu":
        return None
    gpu = trainable_gpu(*_this_machine(home))
    if not gpu:
        return None
    return TrainreadyError(
        f"this machine has a GPU, {gpu.title}, but the environment's torch is a CPU build and cannot use it",
        hint=(
            "run ",
            Command("install"),
            " here; or, to train on the CPU, ",
            Command("install", "--backend", "cpu"),
        ),
    )


def generation_refusal(evidence: Evidence, settings: Settings) -> TrainreadyError | None:
    """Returns an error for GRPO if generation failed its check, unless vLLM generates instead."""
    failed = next((check for check in evidence.failed_checks if check.name == "generation"), None)
    if not failed or settings.method != "grpo" or settings.vllm:
        return None
    return TrainreadyError(
        f"GRPO trains on generated completions, and the check `generation` failed here: {failed.detail}",
        hint=(
            Command("verify"),
            " repeats the check; if it still fails, run ",
            Command("doctor", "--deep", "--fix"),
        ),
    )


def trainable_gpu(machine: Machine, manifests: Manifests) -> Gpu | None:
    """Returns a GPU that a new install on this machine would train on."""
    # On a Mac the CPU build and the GPU's are the same wheel.
    reachable = [gpu for gpu in machine.gpus if gpu.offered and not gpu.fault and gpu.vendor != "apple"]
    if not reachable:
        return None
    from trainready.resolve.resolver import resolve

    plan = resolve(machine, Request(), manifests)
    if any(finding.severity == "error" for finding in plan.findings):
        return None
    return next((gpu for gpu in plan.gpus if gpu in reachable), None)


def usable_gpus(machine: Machine, record: Record, env: Mapping[str, str]) -> list[Gpu]:
    """Returns the GPUs that the environment supports, and that neither the user nor the plan has hidden."""
    gpus = [
        gpu
        for gpu in machine.gpus
        if BACKEND_OF[gpu.vendor] == record.candidate.backend and gpu.offered and not gpu.fault
        if gpu.arch in record.archs or not record.archs
    ]
    for name, mask in variables.masks_in(record.candidate.env).items():
        if env.get(name) == mask:
            gpus = gpus[: len(mask.split(","))]
    return gpus


def process_count(settings: Settings, device: Device, gpus: int, system: str) -> tuple[int, str]:
    """Returns the number of processes on this machine, and a notice for the user, which may be empty."""
    if system == "windows":  # torch has no NCCL there
        if settings.nodes > 1:
            raise BadInput("Windows cannot train on several machines", hint="use WSL, or leave `--nodes` out")
        if (settings.processes or gpus) <= 1:
            return 1, ""
        return 1, f"on Windows one {'process' if device == 'cpu' else 'GPU'} is used; WSL can use more"
    gpus = max(gpus, 1)  # if none is visible, the runtime explains why
    if settings.processes is None:
        count = min(gpus, settings.batch_size // settings.nodes)
        if count == gpus:
            return count, ""
        notice = f"a batch of {settings.batch_size} keeps only {count} of the {gpus} GPUs busy"
        return count, f"{notice}; `--batch-size {gpus * settings.nodes}` uses all"
    if settings.processes > gpus and device != "cpu":
        message = f"`--processes {settings.processes}` needs a GPU for each, and this environment sees {gpus}"
        raise BadInput(message, hint=("leave `--processes` out; ", Command("detect"), " lists the GPUs"))
    return settings.processes, ""


def train_command(
    generation: Generation, job_file: Path, settings: Settings, processes: int
) -> Sequence[str]:
    """Returns the command that starts the runtime, through torchrun if there are several processes."""
    worker = (*runtime_command(generation), "train", str(job_file))
    if processes * settings.nodes == 1:
        return worker
    if settings.nodes > 1 and (rendezvous := address(settings.rendezvous or "")):
        torchrun: Sequence[str] = (
            str(generation.python),
            *PYTHON_FLAGS,
            "-m",
            "torch.distributed.run",
            f"--master-addr={rendezvous[0]}",
            f"--master-port={rendezvous[1]}",
        )
    else:
        torchrun = runtime_command(generation, "trainready_runtime.jobs.local_torchrun")
    return (
        *torchrun,
        f"--nproc-per-node={processes}",
        f"--nnodes={settings.nodes}",
        f"--node-rank={settings.node_rank}",
        "--rdzv-backend=static",
        "--max-restarts=0",
        f"--log-dir={job_file.parent / 'torchrun'}",
        "--no-python",  # torchrun's own way to start Python has no `-I`
        *worker,
    )


def thread_variables(device: Device, processes: int) -> dict[str, str]:
    """Divides the cores among CPU processes. By default torchrun gives each a single thread."""
    if device != "cpu" or processes == 1:
        return {}
    cores = read_host_limits().usable_cores
    return {"OMP_NUM_THREADS": str(max(cores // processes, 1))}
