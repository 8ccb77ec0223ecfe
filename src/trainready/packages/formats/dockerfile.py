"""Writes a plan as a Dockerfile. It embeds the plan's uv project, so it needs no other file."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterator, Mapping

from trainready.core.errors import BadInput
from trainready.hardware.machine import MASKS
from trainready.packages.formats.notes import about, comments
from trainready.packages.formats.project import project
from trainready.resolve.plan import Plan

FOLDER = "/opt/training"
HOST_MASKS = {name for names in MASKS.values() for name in names}
DEVICE_FLAGS = {"rocm": "--device /dev/kfd --device /dev/dri", "xpu": "--device /dev/dri"}
WSL_FLAGS = "--device /dev/dxg -v /usr/lib/wsl:/usr/lib/wsl -e LD_LIBRARY_PATH=/usr/lib/wsl/lib"
JETSON_FLAGS = "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility"

BODY = """\
FROM python:{python}-slim-trixie

# Triton compiles a small module when it first runs a kernel.
RUN apt-get update \\
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev \\
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir 'uv>=0.13.15'

WORKDIR {folder}
COPY <<"PROJECT" pyproject.toml
{project}PROJECT
RUN uv sync --no-cache --no-python-downloads
{links}
ENV VIRTUAL_ENV={folder}/.venv PATH={folder}/.venv/bin:$PATH
{variables}WORKDIR /workspace
CMD ["bash"]
"""


def dockerfile(plan: Plan, python: str, versions: Mapping[str, str]) -> str:
    _require_linux_image(plan)
    candidate = plan.candidates[0]
    site = f".venv/lib/python{python}/site-packages"
    links = (shlex.join(["ln", "-s", target, f"{site}/{link}"]) for link, target in candidate.links.items())
    variables = (
        f"{name}={json.dumps(value)}".replace("$", r"\$")
        for name, value in candidate.env.items()
        if name not in HOST_MASKS
    )
    body = BODY.format(
        python=python,
        folder=FOLDER,
        project=project(candidate, plan.machine.system, python, versions),
        links="".join(f"RUN {line}\n" for line in links),
        variables="".join(f"ENV {line}\n" for line in variables),
    )
    return f"{comments([*about(plan, locked=bool(versions)), *_usage(plan)])}\n{body}"


def _require_linux_image(plan: Plan) -> None:
    system, candidate = plan.machine.system, plan.candidates[0]
    hint = "trainready plan --format pyproject"
    if system.os == "windows":
        raise BadInput(
            "this plan is for Windows, and an image holds Linux",
            hint=f"{hint}, or run `trainready plan --format dockerfile` inside WSL",
        )
    if system.os == "macos":
        raise BadInput("this plan is for macOS, and an image holds Linux", hint=hint)
    # Labelled builds bring their own CUDA.
    if system.jetson and candidate.backend == "cuda" and not candidate.label:
        raise BadInput(f"{candidate.title} uses JetPack's CUDA, which a plain Python image lacks", hint=hint)


def _usage(plan: Plan) -> Iterator[str]:
    """Yields the comment lines that say how to build and run the image."""
    candidate = plan.candidates[0]
    masks = sorted(HOST_MASKS & candidate.env.keys())
    chosen = _by_uuid(plan) if masks else None
    platform = "linux/arm64" if plan.machine.system.arch == "aarch64" else "linux/amd64"
    run = ["docker run --rm -it", chosen or _gpu_flags(plan), '-v "$PWD:/workspace" training']
    yield ""
    yield f"  docker build --platform {platform} -t training - < Dockerfile"
    yield f"  {' '.join(filter(None, run))}"
    if masks and not chosen:
        yield ""
        yield f"The plan leaves out some of this machine's GPUs. Hide them with -e {masks[0]}=...,"
        yield "by the numbers that the container gives them."
    if candidate.backend == "xpu":
        yield ""
        yield "Not included: Intel's compute runtime and Level Zero, which torch needs to see the GPU."


def _gpu_flags(plan: Plan) -> str:
    system, backend = plan.machine.system, plan.candidates[0].backend
    if backend == "cuda":
        return JETSON_FLAGS if system.jetson else "--gpus all"
    if backend not in DEVICE_FLAGS:
        return ""
    return WSL_FLAGS if system.os == "wsl" else DEVICE_FLAGS[backend]


def _by_uuid(plan: Plan) -> str | None:
    """Returns the flag that passes only the selected GPUs. Only NVIDIA's runtime has one, and not on WSL."""
    if plan.candidates[0].backend != "cuda" or plan.machine.system.os != "linux":
        return None
    uuids = [(gpu.mask_value if "MIG-" in (gpu.mask_value or "") else gpu.uuid) or "" for gpu in plan.gpus]
    if not all(re.fullmatch(r"(GPU|MIG)-[0-9a-f-]+", uuid) for uuid in uuids):
        return None
    return f"""--gpus '"device={",".join(uuids)}"'"""
